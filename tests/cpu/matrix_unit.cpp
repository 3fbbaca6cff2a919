// Products in bf16, on the units that this processor has, and on emulations of all.
#include "cpu/bf16_in_registers.hpp"
#include "cpu/emulated_products.hpp"
#include "cpu/executors.hpp"
#include "properties/cases.hpp"
#include "qdelta/cpu/launch.hpp"

namespace qdelta::test {
namespace {

#ifdef __x86_64__
const runtime::KernelTable& kBaseline = runtime::sse2_kernels;
#else
const runtime::KernelTable& kBaseline = runtime::neon_kernels;
#endif

using S = detail::Simd<float, detail::NativeIsa>;

template <bool kOnTiles>
Index forward_emulated(const detail::Problem& problem, const detail::cpu::Task& task,
                       std::byte* scratch) {
  EmulatedProducts<S>::on_tiles = kOnTiles;
  return detail::cpu::launch_in_bf16<S, EmulatedProducts<S>>(problem, task, scratch);
}

/// The baseline's kernels, and another for products in bf16.
template <auto kForward>
runtime::KernelTable with_products() {
  runtime::KernelTable kernels = kBaseline;
  kernels.has_matrix_unit = [] { return true; };
  kernels.forward = [](const detail::Problem& problem, const detail::cpu::Task& task,
                       std::byte* scratch) {
    const bool in_bf16 = task.kernel == detail::cpu::Kernel::chunked_bf16;
    return (in_bf16 ? kForward : kBaseline.forward)(problem, task, scratch);
  };
  return kernels;
}

constexpr Options kInBf16{.precision = Precision::bf16};

KernelChoice choice_in_bf16(auto&& cpu, const Case& c) {
  Tensor out(c.shape().output());
  return explain(cpu, c.inputs(), c.states(), out, kInBf16);
}

TEST_CASE("without a matrix unit, a call in bf16 runs in f32 and says so") {
  const Case c = generate({.seed = seed()});
  runtime::Cpu cpu({}, kBaseline);
  CHECK(choice_in_bf16(cpu, c).kernel == std::string("chunked"));
  CHECK_THAT(choice_in_bf16(cpu, c).obstacle, contains("the products are in f32"));
  CHECK(same_bits(evaluate(cpu, c, DType::f32, kInBf16).out, evaluate(cpu, c, DType::f32).out));
}

TEST_CASE("a head of few keys stays in f32") {
  const KernelChoice choice =
      choice_in_bf16(executor_named("emulated tiles", 1), generate({.key_dim = 15}));
  CHECK(choice.kernel == std::string("chunked"));
  CHECK_THAT(choice.reason, contains("K is too small"));
}

TEST_CASE("products in bf16 are within their bounds on every kind of input") {
  for (const std::string& name : matrix_units()) {
    for (const InputKind kind : kInputKinds) {
      for (const Decay decay : {Decay::per_head, Decay::per_key}) {
        const Case c = generate({.rule = decay == Decay::per_key ? Rule::gdn : Rule::qdelta,
                                 .decay = decay,
                                 .tokens = 300,
                                 .query_heads = 1,
                                 .key_heads = 1,
                                 .key_dim = 64,
                                 .value_dim = 40,
                                 .dtype = DType::bf16,
                                 .kind = kind,
                                 .seed = seed()});
        runtime::Cpu cpu = executor_named(name, 1);
        const Results want = expected(c);
        const Results got = evaluate(cpu, c, DType::f32, kInBf16);
        const double error = std::max(relative_error(got.out, want.out),
                                      relative_error(got.final_state, want.final_state));
        CAPTURE(name, name_of(kind), decay);
        CHECK(choice_in_bf16(cpu, c).kernel == std::string("chunked-bf16"));
        CHECK(error < 0x1p-8 * (kind == InputKind::reflecting_keys ? 40 : 2));
        if (kind == InputKind::ordinary) CHECK(error > 1e-4);  // so operands were rounded
        CHECK(relative_error(evaluate(cpu, c, DType::f32).out, want.out) < 2e-4);
      }
    }
  }
}

TEST_CASE("two chunks are joined or not by their decay, and are as accurate either way") {
  const double limit = detail::cpu::kStrongestJoinedLogDecay / detail::cpu::kMatrixChunk;
  for (const std::string& name : matrix_units()) {
    for (const double share : {0.0, 0.1, 0.99, 1.01}) {
      Case c = generate({.rule = Rule::qdelta,
                         .tokens = 64 + 41,
                         .key_dim = 40,
                         .value_dim = 40,
                         .dtype = DType::bf16,
                         .seed = seed()});
      c.v = Tensor(c.v, DType::f32);
      for (float& value : c.v.elements<float>()) value *= 0x1p70F;
      fill(c.log_decay.view(), share * limit);
      runtime::Cpu cpu = executor_named(name, 1);
      const Results want = expected(c);
      const Results got = evaluate(cpu, c, DType::f32, kInBf16);
      const Results apart =
          evaluate(cpu, c, DType::f32, {.precision = Precision::bf16, .batch_invariant = true});
      CAPTURE(name, share);
      CHECK(relative_error(got.out, want.out) < 0x1p-7);
      CHECK(relative_error(got.final_state, want.final_state) < 0x1p-7);
      CHECK(same_bits(got.out, apart.out) == (share > 1));
    }
  }
}

}  // namespace

std::vector<std::string> matrix_units() {
  std::vector<std::string> names{"emulated tiles", "emulated dot products"};
  if (*choice_in_bf16(runtime::cpu(), generate({})).obstacle == '\0') names.emplace_back("amx");
#ifdef QDELTA_WITH_AVX512
  if (runtime::instruction_sets()[0] == "avx512" && has_avx512_bf16())
    names.emplace_back("avx512-bf16");
#endif
  return names;
}

runtime::KernelTable kernels_named(const std::string& name) {
  if (name == "emulated tiles") return with_products<forward_emulated<true>>();
  if (name == "emulated dot products") return with_products<forward_emulated<false>>();
#ifdef QDELTA_WITH_AVX512
  if (name == "avx512-bf16") return with_products<forward_on_avx512_bf16>();
#endif
  return runtime::kernels(name == "amx" ? "" : name);
}

runtime::Cpu executor_named(const std::string& name, int threads) {
  return {{.threads = threads}, kernels_named(name)};
}

}  // namespace qdelta::test
