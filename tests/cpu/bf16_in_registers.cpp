// The bf16 kernel on AVX-512 BF16, which the library itself passes over on Intel's processors.
// This unit is built for AVX-512, so it holds nothing else.
#include "cpu/bf16_in_registers.hpp"

#include "qdelta/cpu/launch.hpp"

namespace qdelta::test {
namespace {

using S = detail::Simd<float, detail::NativeIsa>;
using Products = detail::RegisterProducts<S, detail::Avx512Bf16<S>>;

}  // namespace

bool has_avx512_bf16() { return Products::available(); }

Index forward_on_avx512_bf16(const detail::Problem& problem, const detail::cpu::Task& task,
                             std::byte* scratch) {
  return detail::cpu::launch_in_bf16<S, Products>(problem, task, scratch);
}

}  // namespace qdelta::test
