// Seeded random numbers that are the same under every standard library.
#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <numbers>
#include <random>

#include "qdelta/core/tensor.hpp"

namespace qdelta {

/// The standard fixes the engine's output, but not that of its distributions.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t bits() { return engine_(); }

  /// In [low, high).
  double uniform(double low = 0, double high = 1) {
    return low + (high - low) * static_cast<double>(bits() >> 11) * 0x1p-53;
  }

  /// In [low, high].
  Index integer(Index low, Index high) {
    return low + static_cast<Index>(bits() % static_cast<std::uint64_t>(high - low + 1));
  }

  bool chance(double probability = 0.5) { return uniform() < probability; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[integer(0, static_cast<Index>(choices.size()) - 1)];
  }

  /// Standard normal, by the Box-Muller transform.
  double normal() {
    const double radius = std::sqrt(-2 * std::log(1 - uniform()));
    return radius * std::cos(2 * std::numbers::pi * uniform());
  }

  Tensor normal(const Dims& shape, DType type = DType::f64) {
    return filled(shape, type, [&] { return normal(); });
  }
  Tensor uniform(const Dims& shape, double low, double high, DType type = DType::f64) {
    return filled(shape, type, [&] { return uniform(low, high); });
  }

 private:
  template <class Draw>
  static Tensor filled(const Dims& shape, DType type, Draw draw) {
    Tensor tensor(shape, type);
    const MutableView all = tensor.view();
    for (Index i = 0, count = all.size(); i < count; ++i) detail::store(all.data, type, i, draw());
    return tensor;
  }

  std::mt19937_64 engine_;
};

}  // namespace qdelta
