// Random calls, and the means to judge their results.
#pragma once

#include <functional>
#include <string>

#include "properties/backend.hpp"
#include "qdelta/check/distance.hpp"
#include "qdelta/check/generate.hpp"
#include "support/test.hpp"

namespace qdelta::test {

/// One case of a property. A test may change the recipe before it generates the inputs.
struct Trial {
  const Backend& backend;
  Random random;
  Recipe recipe;
  Options options;

  /// f64 for f64 inputs, else f32.
  [[nodiscard]] DType result_type() const;
  /// The relative error allowed for this kind of input.
  [[nodiscard]] double tolerance() const;
  [[nodiscard]] std::string describe() const;

  /// The backend's results, written over NaN so that a missed element shows.
  [[nodiscard]] Results run(const Case& c) const;
  [[nodiscard]] Results run(const Case& c, const Inputs& in) const;
  void check_close(const View& got, const View& want, double slack = 1) const;
  void check_close(const Results& got, const Results& want) const;

  /// Makes the recipe one of packed sequences, some of them empty or of one token.
  void pack_sequences();
};

/// Calls `property` for every backend, on `share` of its number of cases, each seeded by its index.
void for_each_trial(const std::function<void(Trial&)>& property, double share = 1);

/// The token loop in double.
Results expected(const Case& c);
Gradients expected_gradients(const Case& c, const OutputGradients& given);

bool same_bits(const View& a, const View& b);
Tensor poisoned(const Dims& shape, DType type);

/// The bounds of each sequence of a case.
std::vector<detail::Sequence> sequences_of(const Case& c);
/// The tokens of one sequence in a [B, T, …] view, still with both axes.
View tokens_of(const View& tensor, const detail::Sequence& sequence);
/// Sequence n as a case of its own, up to `length` tokens of it.
Case sequence_alone(const Case& c, Index n, Index length = -1);

/// A tensor's values in a larger buffer, with the axes in random order, gaps and reversals.
class Scattered {
 public:
  Scattered(const View& values, Random& random);
  Scattered(const Scattered&) = delete;
  Scattered& operator=(const Scattered&) = delete;

  [[nodiscard]] MutableView view() const { return view_; }
  /// Spoils the values.
  [[nodiscard]] bool gaps_untouched();

 private:
  Tensor buffer_;
  MutableView view_;
};

}  // namespace qdelta::test
