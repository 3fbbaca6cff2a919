// A Q-Delta kernel of your own, first with a common mistake and then without, under the checker.
#include <cmath>
#include <qdelta/check.hpp>

#include "lesson.hpp"

namespace qd = qdelta;
using qd::Index;

/// One token of one head. `scale_first` is the mistake: Gated DeltaNet kernels scale q as they
/// load it, which in Q-Delta puts the scale into x.
void my_step(const qd::Case& c, qd::Results& results, Index b, Index t, Index h, bool scale_first) {
  const qd::Shape shape = c.shape();
  const auto row = [&](const qd::Tensor& from, Index size) {
    return Eigen::Map<const Eigen::VectorXf>(
        from.elements<float>().data() + from.view().offset(b, t, h), size);
  };
  const auto q = row(c.q, shape.key_dim);
  const auto k = row(c.k, shape.key_dim);
  const float scale = 1 / std::sqrt(static_cast<float>(shape.key_dim));
  const float lambda = row(c.lambda, 1)(0) * (scale_first ? scale : 1);

  // Eigen's matrices are column-major, so the K × V state is seen as its transpose.
  Eigen::Map<Eigen::MatrixXf> state(
      results.final_state.elements<float>().data() + results.final_state.view().offset(b, h),
      shape.value_dim, shape.key_dim);
  state *= std::exp(row(c.log_decay, 1)(0));
  const Eigen::VectorXf error = row(c.v, shape.value_dim) - state * (k + lambda * q);
  state += row(c.beta, 1)(0) * error * k.transpose();
  const Eigen::VectorXf out = scale * (state * q);
  qd::copy(qd::view(out, {shape.value_dim}),
           results.out.view().select(0, b).select(0, t).select(0, h));
}

qd::Results my_kernel(const qd::Case& c, bool scale_first) {
  qd::Results results = c.blank_results(qd::DType::f32, qd::DType::f32);
  if (c.initial_state) qd::copy(c.initial_state, results.final_state);
  const qd::Shape shape = c.shape();
  for (Index b = 0; b < shape.batch; ++b) {
    for (Index t = 0; t < shape.tokens; ++t) {
      for (Index h = 0; h < shape.value_heads; ++h) my_step(c, results, b, t, h, scale_first);
    }
  }
  return results;
}

int main() {
  // By default the kernel is given Q-Delta in f32, with one decay per head. `supports` adds more.
  const qd::KernelOptions options{.cases = 24, .save_to = "my_kernel_failure.safetensors"};

  const qd::KernelReport first =
      qd::check([](const qd::Case& c) { return my_kernel(c, true); }, options);
  std::fputs(to_string(first).c_str(), stdout);
  lesson::claim(first.diagnosis == "scale-inside-x", "the checker names the mistake");

  const qd::KernelReport mended =
      qd::check([](const qd::Case& c) { return my_kernel(c, false); }, options);
  std::fputs(to_string(mended).c_str(), stdout);
  lesson::claim(mended.ok, "and passes the mended kernel");
}
