// Call these only on a processor that has AVX-512.
#pragma once

#include "qdelta/cpu/task.hpp"

namespace qdelta::test {

bool has_avx512_bf16();
Index forward_on_avx512_bf16(const detail::Problem& problem, const detail::cpu::Task& task,
                             std::byte* scratch);

}  // namespace qdelta::test
