// Number types, views, and the test for shared memory.
#include <Eigen/Core>
#include <array>
#include <cmath>
#include <limits>
#include <set>
#include <vector>

#include "qdelta/check/distance.hpp"
#include "qdelta/check/random.hpp"
#include "qdelta/core/overlap.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

/// The value of a 16-bit pattern, from the definition of a binary floating-point format.
double defined_value(unsigned bits, int fraction_bits) {
  const unsigned top = (1U << (15 - fraction_bits)) - 1;
  const unsigned exponent = (bits >> fraction_bits) & top;
  const double fraction = std::ldexp(bits & ((1U << fraction_bits) - 1), -fraction_bits);
  const int bias = static_cast<int>(top / 2);
  double size = std::ldexp(exponent == 0 ? 2 * fraction : 1 + fraction, int(exponent) - bias);
  if (exponent == top) size = fraction == 0 ? HUGE_VAL : NAN;
  return bits >= 0x8000 ? -size : size;
}

template <class Half>
void check_format(int fraction_bits) {
  int wrong = 0;
  for (unsigned bits = 0; bits < 0x10000; ++bits) {
    const double value = defined_value(bits, fraction_bits);
    const auto widened = float(detail::bits_as<Half>(std::uint16_t(bits)));
    if (std::isnan(value)) {
      wrong += std::isnan(widened) && std::isnan(float(Half(widened))) ? 0 : 1;
      continue;
    }
    wrong += widened == value && Half(widened).bits == bits ? 0 : 1;
    const double next = defined_value(bits + 1, fraction_bits);
    if (!std::isfinite(value) || !std::isfinite(next)) continue;
    const auto tie = float((value + next) / 2);
    wrong += Half(tie).bits == bits + bits % 2 ? 0 : 1;
    wrong += Half(std::nextafter(tie, float(value))).bits == bits ? 0 : 1;
    wrong += Half(std::nextafter(tie, float(next))).bits == bits + 1 ? 0 : 1;
  }
  CHECK(wrong == 0);
}

TEST_CASE("16-bit types widen exactly, and round to nearest with ties to even") {
  check_format<bf16>(7);
  check_format<fp16>(10);
  CHECK(float(fp16(65519.F)) == 65504.F);
  CHECK(std::isinf(float(fp16(65520.F))));
  CHECK(std::isinf(float(bf16(std::numeric_limits<float>::max()))));
}

TEST_CASE("views come from pointers, containers and Eigen objects") {
  std::vector<float> values{0, 1, 2, 3, 4, 5};
  CHECK(view(values.data(), {2, 3}).get(1, 0) == 3);
  CHECK(view(values.data() + 5, {2, 3}, {-1, -2}).get(1, 2) == 0);
  CHECK(view(std::span<const float>(values), {3, 2}).get(2, 0) == 4);
  const std::array<Index, 2> indices{7, 8};
  CHECK(view(indices).dtype == DType::i64);
  static_assert(detail::Fleeting<std::vector<int>> && detail::Fleeting<Eigen::MatrixXd>);
  CHECK_THROWS_WITH(view(values, {4, 2}), "shape: expected 6 elements, got [4, 2]");

  // Three tokens of two heads of size two, stored column by column.
  Eigen::MatrixXd matrix(3, 4);
  matrix << 0, 1, 2, 3, 10, 11, 12, 13, 20, 21, 22, 23;
  const MutableView tokens = view(matrix, {1, 3, 2, 2});
  CHECK(tokens.get(0, 2, 1, 0) == 22);
  CHECK(view(matrix.bottomRightCorner(2, 2)).get(0, 1) == 13);
  CHECK(view(matrix.row(1), {4}).get(3) == 13);
  CHECK_THROWS_WITH(view(matrix, {12}), contains("strides [1, 3]"));
  tokens.set(-1.0, 0, 1, 0, 1);
  CHECK(matrix(1, 1) == -1);
}

TEST_CASE("slices and transposes name the right elements, or say what is out of range") {
  std::vector<double> values(24);
  for (std::size_t at = 0; at < values.size(); ++at) values[at] = double(at);
  const View all = view(values, {2, 3, 4});
  CHECK(all.slice(1, 1, 3).get(1, 0, 2) == 18);
  CHECK(all.select(2, 3).shape == Dims{2, 3});
  CHECK(all.transposed(0, 2).get(3, 1, 0) == 7);
  CHECK(all.slice(1, 3, 3).size() == 0);
  CHECK(!View{}.slice(1, 0, 5));
  CHECK_THROWS_WITH(all.slice(1, 2, 4), "slice: expected a range within [0, 3], got [2, 4]");
  CHECK_THROWS_WITH(all.select(3, 0), "axis: expected 0 to 2, got 3");
  CHECK_THROWS_WITH(Tensor({Index{1} << 40, Index{1} << 40}), contains("fewer than 2^60 elements"));
  CHECK_THROWS_WITH(Tensor({2, -1}), contains("no negative size"));
}

TEST_CASE("relative error") {
  const std::vector<double> want{3e200, 4e200}, got{3e200, 5e200}, spoiled{3e200, NAN}, zero{0, 0};
  CHECK(relative_error(view(got), view(want)) == Approx(0.2));
  CHECK(std::isinf(relative_error(view(spoiled), view(want))));
  CHECK(std::isinf(relative_error(view(want, {2, 1}), view(want))));
  CHECK(relative_error(view(zero), view(zero)) == 0);
}

std::multiset<Index> bytes_of(const View& tensor) {
  std::multiset<Index> bytes;
  const Index start = reinterpret_cast<std::intptr_t>(tensor.data);
  detail::for_each_offset(tensor.shape, tensor.strides, tensor.strides, [&](Index at, Index) {
    for (Index byte = 0; byte < size_of(tensor.dtype); ++byte) {
      bytes.insert(start + at * size_of(tensor.dtype) + byte);
    }
  });
  return bytes;
}

TEST_CASE("views that share a byte are never taken for separate") {
  Random random(seed());
  std::vector<float> buffer(512);
  const auto draw = [&] {
    const auto size = [&] { return random.integer(1, 3); };
    const auto stride = [&] { return random.pick<Index>({-12, -1, 0, 1, 1, 2, 3, 6, 12, 24}); };
    return View{buffer.data() + random.integer(200, 215),
                random.pick({DType::f32, DType::bf16}),
                {size(), size(), size()},
                {stride(), stride(), stride()}};
  };
  int missed = 0;
  for (int round = 0; round < 5000; ++round) {
    const View a = draw();
    const View b = draw();
    const auto of_a = bytes_of(a);
    const auto of_b = bytes_of(b);
    for (const Index byte : of_a) {
      missed += of_b.count(byte) > 0 && !detail::may_overlap(a, b) ? 1 : 0;
      missed += of_a.count(byte) > 1 && !detail::may_overlap_itself(a) ? 1 : 0;
    }
  }
  CHECK(missed == 0);
}

}  // namespace
}  // namespace qdelta::test
