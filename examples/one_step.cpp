// One token of Q-Delta by hand, and then by the library.
#include <qdelta/reference/executor.hpp>

#include "lesson.hpp"

namespace qd = qdelta;

int main() {
  // K = 2 and V = 1, so the state is a column and a value is a number.
  const Eigen::Vector2d before{1, 2};
  const Eigen::Vector2d k{1, 0};
  const Eigen::Vector2d q{0, 1};
  const double v = 3;
  const double beta = 0.5;
  const double lambda = 0.5;

  const Eigen::Vector2d x = k + lambda * q;  // predict along x,
  const double error = v - before.dot(x);
  const Eigen::Vector2d after = before + beta * error * k;  // write along k,
  const double out = after.dot(q);                          // and read along q

  lesson::show("S", before.transpose());
  lesson::show("x", x.transpose());
  std::printf("the state predicts %g for v = %g, an error of %g\n", before.dot(x), v, error);
  lesson::show("S after", after.transpose());
  std::printf("now the error is %g, and the output %g\n", v - after.dot(x), out);
  lesson::claim(v - after.dot(x) == (1 - beta * k.dot(x)) * error,
                "the write multiplied the error by 1 - beta k.x");

  // The library takes [batch, token, head, dimension], and a state for each sequence and head.
  const qd::Inputs in{.q = qd::view(q, {1, 1, 1, 2}),
                      .k = qd::view(k, {1, 1, 1, 2}),
                      .v = qd::view(&v, {1, 1, 1, 1}),
                      .beta = qd::view(&beta, {1, 1, 1}),
                      .lambda = qd::view(&lambda, {1, 1, 1}),
                      .scale = 1};
  Eigen::Vector2d state = before;
  const qd::MutableView in_place = qd::view(state, {1, 1, 2, 1});
  double result = 0;
  qd::q_delta(qd::Reference{}, in, {.initial = in_place, .final = in_place},
              qd::view(&result, {1, 1, 1, 1}));
  lesson::claim(state == after && result == out, "the library gets the same");
}
