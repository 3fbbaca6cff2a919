// The paper's chunk formulas as printed, beside its recurrence.
#include <qdelta/check/random.hpp>
#include <qdelta/reference/paper.hpp>

#include "lesson.hpp"

namespace ref = qdelta::reference;
using Matrix = ref::Matrix<double>;
using Head = ref::Head<double>;

Head with_gates(const Matrix& q, const Matrix& k, const Matrix& v, double lambda, double alpha,
                double beta) {
  return {q,
          k,
          v,
          k + lambda * q,
          Matrix::Constant(k.rows(), k.cols(), alpha),
          Matrix::Constant(k.rows(), 1, beta)};
}

/// Prints the last output three ways.
void compare(const char* title, const Head& head, const Matrix& state, ref::Misprints misprint) {
  Matrix stepped = state;
  const Matrix right = ref::recurrent(head, stepped).bottomRows(1);
  const Matrix corrected = ref::paper_chunk(head, state).out.bottomRows(1);
  const Matrix printed = ref::paper_chunk(head, state, misprint).out.bottomRows(1);
  std::puts(title);
  lesson::show("recurrence", right);
  lesson::show("corrected", corrected);
  lesson::show("as printed", printed);
  lesson::claim(corrected == right && printed != right, "only the corrected form agrees\n");
}

/// The relative error of the outputs, with chunks of 64.
double error_of(const Head& head, ref::Misprints misprint) {
  Matrix stepped = Matrix::Zero(head.k.cols(), head.v.cols());
  Matrix chunked = stepped;
  const Matrix right = ref::recurrent(head, stepped);
  return (ref::paper_chunked(head, chunked, 64, misprint) - right).norm() / right.norm();
}

int main() {
  const Matrix keys{{1, 0}, {0, 1}};
  const Matrix ones = Matrix::Ones(2, 1);
  const Matrix zero = Matrix::Zero(2, 1);
  compare("Appendix D.2 has K X' for X K'",
          with_gates(Matrix{{0, 1}, {0, 1}}, keys, ones, 0.5, 1, 1), zero,
          {.transposed_gram = true});
  compare("Eq. 26 lacks the decay ratios",
          with_gates(Matrix{{1, 0}, {1, 0}}, keys, ones, 0, 0.5, 1), zero,
          {.missing_decay_ratios = true});
  compare("Eq. 26 lacks the transpose of the state",
          with_gates(Matrix{{1, 0}}, Matrix{{1, 0}}, Matrix{{0, 0}}, 0, 1, 0),
          Matrix{{0, 1}, {0, 0}}, {.untransposed_state = true});

  // 256 tokens of random unit vectors, with K = V = 64.
  qdelta::Random random(0);
  const auto unit_rows = [&] {
    Matrix rows(256, 64);
    for (double& value : rows.reshaped()) value = random.normal();
    return Matrix(rows.rowwise().normalized());
  };
  const Matrix q = unit_rows();
  const Matrix k = unit_rows();
  const Matrix v = unit_rows();
  std::puts("lambda corrected transposed_gram missing_ratios");
  for (int tenths = 0; tenths <= 10; ++tenths) {
    const Head head = with_gates(q, k, v, tenths / 10.0, 0.95, 0.5);
    std::printf("%6.1f %9.1e %15.2e %14.2e\n", tenths / 10.0, error_of(head, {}),
                error_of(head, {.transposed_gram = true}),
                error_of(head, {.missing_decay_ratios = true}));
  }
  lesson::claim(error_of(with_gates(q, k, v, 0, 0.95, 0.5), {.transposed_gram = true}) < 1e-14,
                "a test at lambda = 0 cannot see the first misprint");
}
