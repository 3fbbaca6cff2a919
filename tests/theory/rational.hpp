// Exact fractions, as a scalar for Eigen. An overflow throws, so a result is never wrong.
#pragma once

#include <Eigen/Core>
#include <stdexcept>
#include <utility>

namespace qdelta::test {

class Rational {
 public:
  using Integer = __int128_t;

  Rational(Integer numerator = 0, Integer denominator = 1) {
    if (denominator == 0) throw std::domain_error("a fraction over 0");
    const Integer common = gcd(numerator, denominator) * (denominator < 0 ? -1 : 1);
    top_ = numerator / common;
    bottom_ = denominator / common;
  }

  bool operator==(const Rational&) const = default;
  Rational operator-() const { return {-top_, bottom_}; }

  friend Rational operator+(const Rational& a, const Rational& b) {
    const Integer common = gcd(a.bottom_, b.bottom_);
    Integer top = 0;
    if (__builtin_add_overflow(times(a.top_, b.bottom_ / common), times(b.top_, a.bottom_ / common),
                               &top)) {
      throw std::overflow_error("a fraction past 127 bits");
    }
    return {top, times(a.bottom_, b.bottom_ / common)};
  }
  friend Rational operator*(const Rational& a, const Rational& b) {
    const Rational left(a.top_, b.bottom_);
    const Rational right(b.top_, a.bottom_);
    return {times(left.top_, right.top_), times(left.bottom_, right.bottom_)};
  }
  friend Rational operator-(const Rational& a, const Rational& b) { return a + -b; }
  friend Rational operator/(const Rational& a, const Rational& b) {
    return a * Rational(b.bottom_, b.top_);
  }
  Rational& operator+=(const Rational& other) { return *this = *this + other; }
  Rational& operator-=(const Rational& other) { return *this = *this - other; }
  Rational& operator*=(const Rational& other) { return *this = *this * other; }

 private:
  static Integer gcd(Integer a, Integer b) {
    while (b != 0) a = std::exchange(b, a % b);
    return a < 0 ? -a : a;
  }

  /// By division, because clang's check for a 128-bit product needs a library that GCC lacks.
  static Integer times(Integer a, Integer b) {
    constexpr Integer kLimit = Integer{1} << 126;
    if (b != 0 && (a < 0 ? -a : a) > kLimit / (b < 0 ? -b : b)) {
      throw std::overflow_error("a fraction past 127 bits");
    }
    return a * b;
  }

  Integer top_;
  Integer bottom_;
};

}  // namespace qdelta::test

template <>
struct Eigen::NumTraits<qdelta::test::Rational> : Eigen::GenericNumTraits<qdelta::test::Rational> {
  enum { IsInteger = 0, IsSigned = 1, RequireInitialization = 1 };
};
