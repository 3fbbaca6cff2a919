// Which number types a kernel may have worked in, and rounding to them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#include "qdelta/check/report.hpp"

namespace qdelta::detail::checker {

/// Significant bits: rounding moves a number by at most 2^-bits of itself.
constexpr int bits_of(DType type) {
  constexpr int kBits[] = {53, 24, 11, 8};
  return kBits[static_cast<int>(type)];
}

constexpr DType coarser(DType a, DType b) { return bits_of(a) < bits_of(b) ? a : b; }

/// Beyond this a type overflows, or for the wide ones a product on the way may.
constexpr double largest_of(DType type) {
  return type == DType::f64 ? 1e290 : (type == DType::f16 ? 6e4 : 1e30);
}

/// Below this a type may flush to zero. For f64 it is where squares do.
constexpr double smallest_of(DType type) {
  return type == DType::f64 ? 1e-150 : (type == DType::f16 ? 0x1p-24 : 1e-36);
}

/// To nearest, ties to even, in fewer than 53 bits. The range stays that of double.
inline double round_to_bits(double value, int bits) {
  const int dropped = 53 - bits;
  const auto wide = bits_as<std::uint64_t>(value);
  const std::uint64_t half = std::uint64_t{1} << (dropped - 1);
  const std::uint64_t rounded = wide + half - 1 + ((wide >> dropped) & 1U);
  return std::isfinite(value) ? bits_as<double>(rounded >> dropped << dropped) : value;
}

/// What a correct kernel may round to.
struct Arithmetic {
  DType type;        ///< of the factors of its products
  int operand_bits;  ///< kept of those factors
  int sum_bits;      ///< kept of sums, gates and the state, which are f32 or better
  double floor;      ///< the relative noise granted however benign the input

  // The checker itself computes in double, so it takes f64 to be a little coarser than that.
  // In f32 and f64 the rounding of a factor also has to stand for that of the sum it came from.
  static Arithmetic of(DType type) {
    if (type == DType::f64) return {type, 48, 51, 0x1p-47};
    if (type == DType::f32) return {type, 21, 24, 0x1p-20};
    return {type, bits_of(type), 24, std::ldexp(0.75, -bits_of(type))};
  }
};

/// Every value has at most `bits` significant bits.
inline bool fits_bits(const Tensor& tensor, int bits) {
  const Tensor wide(tensor, DType::f64);
  return std::ranges::all_of(wide.elements<double>(), [&](double value) {
    return std::isnan(value) || round_to_bits(value, bits) == value;
  });
}

/// NumPy has no bf16, so it saves such tensors as f32. Small whole numbers do not count.
inline bool is_widened_bf16(const Recording& r) {
  constexpr int kBits = bits_of(DType::bf16);
  const Case& c = r.inputs;
  for (const Tensor* tensor : {&c.q, &c.k, &c.v, &r.results.out}) {
    if (*tensor && !fits_bits(*tensor, kBits)) return false;
  }
  return c.v.size() >= 32 && !fits_bits(c.v, kBits - 1);
}

/// The coarsest type of the vectors and the output. A coarse gate or state does not allow coarse
/// products, but any tensor that is not f64 allows f32.
inline DType declared_type(const Recording& r) {
  const Case& c = r.inputs;
  const Tensor& result = r.results.out ? r.results.out : r.results.final_state;
  DType type = DType::f64;
  for (const Tensor* tensor : {&c.q, &c.k, &c.v, &c.x, &result}) {
    if (*tensor) type = coarser(type, tensor->dtype());
  }
  for (const Tensor* tensor :
       {&c.log_decay, &c.beta, &c.lambda, &c.initial_state, &r.results.final_state}) {
    if (*tensor && tensor->dtype() != DType::f64) type = coarser(type, DType::f32);
  }
  return type;
}

}  // namespace qdelta::detail::checker
