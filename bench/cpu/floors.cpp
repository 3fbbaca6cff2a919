// These use the compiler's vector types, so that they share no code with what they judge.
#include "floors.hpp"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstring>

namespace qdelta::bench {
namespace {

constexpr long kSteps = 500'000;

using Floats4 = float __attribute__((vector_size(16)));
using Floats8 = float __attribute__((vector_size(32)));
using Floats16 = float __attribute__((vector_size(64)));

template <class Vector>
constexpr int kLanes = sizeof(Vector) / sizeof(float);

/// Returns the flops done. The chains are independent, and enough to hide the latency.
template <class Vector, int kChains>
inline __attribute__((always_inline)) double multiply_add() {
  volatile float opaque = 0.5F;
  const Vector factor = Vector{} + opaque;
  Vector chains[kChains];
  for (Vector& chain : chains) chain = Vector{} + opaque;
  for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 32
    for (Vector& chain : chains) chain = chain * factor + factor;
  }
  Vector total{};
  for (const Vector& chain : chains) total += chain;
  for (int lane = 0; lane < kLanes<Vector>; ++lane) opaque = total[lane];
  return 2.0 * kLanes<Vector> * kChains * kSteps;
}

template <class Vector>
inline __attribute__((always_inline)) void scale(float* values, std::size_t count, float factor) {
  std::size_t at = 0;
#pragma GCC unroll 4
  for (; at + kLanes<Vector> <= count; at += kLanes<Vector>) {
    Vector some;
    std::memcpy(&some, values + at, sizeof some);
    some *= factor;
    std::memcpy(values + at, &some, sizeof some);
  }
  for (; at < count; ++at) values[at] *= factor;
}

struct Probes {
  double (*multiply_add)();
  void (*scale)(float*, std::size_t, float);
};

#ifdef __x86_64__
__attribute__((target("avx512f"))) double multiply_add_avx512() {
  return multiply_add<Floats16, 24>();
}
__attribute__((target("avx2,fma"))) double multiply_add_avx2() {
  return multiply_add<Floats8, 14>();
}
__attribute__((target("avx512f"))) void scale_avx512(float* at, std::size_t count, float factor) {
  scale<Floats16>(at, count, factor);
}
__attribute__((target("avx2,fma"))) void scale_avx2(float* at, std::size_t count, float factor) {
  scale<Floats8>(at, count, factor);
}

Probes probes_for(std::string_view instruction_set) {
  if (instruction_set == "avx512") return {multiply_add_avx512, scale_avx512};
  if (instruction_set == "avx2") return {multiply_add_avx2, scale_avx2};
  return {multiply_add<Floats4, 14>, scale<Floats4>};
}
#else
Probes probes_for(std::string_view) { return {multiply_add<Floats4, 24>, scale<Floats4>}; }
#endif

template <class Work>
void on_threads(int threads, const Work& work) {
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(static, 1) if (threads > 1)
#endif
  for (int thread = 0; thread < threads; ++thread) work(thread);
}

}  // namespace

double fma_peak(std::string_view instruction_set, int threads) {
  const Probes probes = probes_for(instruction_set);
  double best = 0;
  for (int attempt = 0; attempt < 10; ++attempt) {
    double flops_each = 0;
    const auto start = std::chrono::steady_clock::now();
    on_threads(threads, [&](int thread) {
      const double flops = probes.multiply_add();
      if (thread == 0) flops_each = flops;
    });
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::max(best, threads * flops_each / took.count());
  }
  return best;
}

void scale_in_place(std::string_view instruction_set, int threads, std::span<float> values,
                    float factor) {
  const Probes probes = probes_for(instruction_set);
  const std::size_t share = (values.size() / threads / 16 + 1) * 16;  // whole cache lines
  on_threads(threads, [&](int thread) {
    const std::size_t begin = std::min(thread * share, values.size());
    probes.scale(values.data() + begin, std::min(share, values.size() - begin), factor);
  });
}

}  // namespace qdelta::bench
