// How far one tensor is from another.
#pragma once

#include <cmath>
#include <limits>

#include "qdelta/core/tensor.hpp"

namespace qdelta {

/// ‖got − want‖ / ‖want‖ in the Frobenius norm, or ‖got‖ if `want` is zero.
/// Infinite if the shapes differ or a value is not finite.
inline double relative_error(const View& got, const View& want) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (got.shape != want.shape) return kInfinity;
  detail::require_host("got", got);
  detail::require_host("want", want);
  if (got.size() == 0) return 0;
  const auto for_each_pair = [&](auto&& visit) {
    detail::for_each_offset(got.shape, got.strides, want.strides, [&](Index at_got, Index at_want) {
      visit(detail::load<double>(got.data, got.dtype, at_got),
            detail::load<double>(want.data, want.dtype, at_want));
    });
  };
  // In units of the largest value, so that squares neither overflow nor vanish.
  double largest = 0;
  for_each_pair([&](double, double w) { largest = std::abs(w) > largest ? std::abs(w) : largest; });
  const double unit = largest > 0 ? largest : 1.0;
  double difference = 0;
  double norm = 0;
  for_each_pair([&](double g, double w) {
    difference += ((g - w) / unit) * ((g - w) / unit);
    norm += (w / unit) * (w / unit);
  });
  const double error = std::sqrt(difference / (norm > 0 ? norm : 1.0));
  if (!std::isfinite(error)) return kInfinity;
  return error;
}

}  // namespace qdelta
