// The part of xsimd's interface that the kernels use, as loops in standard C++.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <functional>

namespace qdelta::detail::portable {

/// {lane(0), lane(1), …}
template <std::size_t kLanes, class Lane>
auto for_lanes(const Lane& lane) {
  std::array<decltype(lane(0)), kLanes> result{};
  for (std::size_t i = 0; i < kLanes; ++i) result[i] = lane(i);
  return result;
}

template <std::size_t kLanes>
struct Mask {
  std::array<bool, kLanes> lanes;

  friend Mask operator&(Mask a, Mask b) {
    return {for_lanes<kLanes>([&](std::size_t i) { return a.lanes[i] && b.lanes[i]; })};
  }
};

template <class Real, class Arch>
struct batch {
  static constexpr std::size_t size = Arch::kBytes / sizeof(Real);
  using register_type = std::array<Real, size>;

  register_type lanes;

  batch() = default;
  batch(Real value) { lanes.fill(value); }
  batch(const register_type& values) : lanes(values) {}
  operator register_type() const { return lanes; }

  static batch load_unaligned(const Real* from) {
    return for_lanes<size>([&](std::size_t i) { return from[i]; });
  }
  void store_unaligned(Real* to) const { std::copy_n(lanes.begin(), size, to); }

  /// `function` of each lane, and of the same lane of any others.
  template <class Function, class... Others>
  [[nodiscard]] auto map(const Function& function, const Others&... others) const {
    return for_lanes<size>([&](std::size_t i) { return function(lanes[i], others.lanes[i]...); });
  }

  friend batch operator-(batch a) { return a.map(std::negate{}); }
  friend batch operator+(batch a, batch b) { return a.map(std::plus{}, b); }
  friend batch operator-(batch a, batch b) { return a.map(std::minus{}, b); }
  friend batch operator*(batch a, batch b) { return a.map(std::multiplies{}, b); }
  friend batch operator/(batch a, batch b) { return a.map(std::divides{}, b); }
  friend Mask<size> operator<(batch a, batch b) { return {a.map(std::less{}, b)}; }
  friend Mask<size> operator>(batch a, batch b) { return b < a; }
  batch& operator+=(batch other) { return *this = *this + other; }
  batch& operator-=(batch other) { return *this = *this - other; }
  batch& operator*=(batch other) { return *this = *this * other; }
};

/// Not std::fma, which is a slow library call on a processor that lacks the instruction.
template <class Vec>
Vec fma(Vec a, Vec b, Vec c) {
  return a * b + c;
}
template <class Vec>
Vec abs(Vec a) {
  return a.map([](auto x) { return std::abs(x); });
}
template <class Vec>
Vec exp(Vec a) {
  return a.map([](auto x) { return std::exp(x); });
}
template <class Vec>
Vec log(Vec a) {
  return a.map([](auto x) { return std::log(x); });
}
template <class Vec>
Vec log1p(Vec a) {
  return a.map([](auto x) { return std::log1p(x); });
}
template <class Vec>
Vec select(Mask<Vec::size> mask, Vec a, Vec b) {
  return a.map([](auto x, auto y, bool first) { return first ? x : y; }, b, mask);
}
template <std::size_t kLanes>
bool any(Mask<kLanes> mask) {
  return std::any_of(mask.lanes.begin(), mask.lanes.end(), [](bool lane) { return lane; });
}

}  // namespace qdelta::detail::portable
