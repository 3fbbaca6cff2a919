// The bf16 kernel on AVX-512 BF16, which the library itself passes over on Intel's processors.
// This unit is built for AVX-512, so it holds nothing else.
#include "cpu/bf16_in_registers.hpp"

#include "qdelta/cpu/launch.hpp"

namespace qdelta::test {
namespace {

using S = detail::Simd<float, detail::NativeIsa>;

struct RegisterProducts : detail::Avx512Bf16<S> {
  static constexpr auto multiply = detail::multiply_in_registers<S, detail::Avx512Bf16<S>>;
};

}  // namespace

bool has_avx512_bf16() { return RegisterProducts::available(); }

Index forward_on_avx512_bf16(const detail::Problem& problem, const detail::cpu::Task& task,
                             std::byte* scratch) {
  return detail::cpu::launch_in_bf16<S, RegisterProducts>(problem, task, scratch);
}

}  // namespace qdelta::test
