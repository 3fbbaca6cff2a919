// The C++ code of the manual runs. A test gives its page the names that it assumes.
#include <functional>
#include <iostream>
#include <qdelta/check.hpp>
#include <qdelta/memory.hpp>
#include <qdelta/qdelta.hpp>
#include <qdelta/reference/transposed_gram.hpp>
#include <qdelta/theory.hpp>
#include <vector>

#include "support/test.hpp"

namespace qd = qdelta;

extern "C" void run_c_library_page(void* memory, float outputs[2]);

qd::Results my_kernel(const qd::Case& c) {
  return evaluate(qd::Cpu{{.threads = 1}}, c, qd::DType::bf16);
}

namespace {

using qd::test::Approx;

alignas(qd::Workspace::kAlignment) std::byte memory[1 << 20];

qd::Case small_case(qd::Index tokens) {
  return qd::generate({.tokens = tokens,
                       .query_heads = 2,
                       .key_heads = 2,
                       .value_heads = 2,
                       .key_dim = 4,
                       .value_dim = 4,
                       .initial_state = false});
}

/// The names that most pages assume.
struct Page {
  qd::Case c = small_case(30);
  qd::Inputs inputs = c.inputs();
  qd::Tensor initial{state_shape(c.shape())};
  qd::States states{.initial = initial};
  qd::State state{inputs};
  qd::Tensor out{c.shape().output()};
  qd::Cpu cpu;

  double error() { return relative_error(out, evaluate(qd::Reference{}, c).out); }

  /// For the gradient `out` of the output.
  double error_of_grad_v(const qd::View& got) {
    qd::Tensor expected(c.v.shape());
    backward(qd::Reference{}, inputs, {}, {.out = out}, {.v = expected});
    return relative_error(got, expected);
  }
};

TEST_CASE_METHOD(Page, "api.md: the two calls") {
  qd::Cpu executor;
  qd::Tensor d_v(c.v.shape());
  const qd::Options options;
  const qd::OutputGradients output_gradients{.out = out};
  const qd::InputGradients input_gradients{.v = d_v};
#include "blocks/api_1.inc"
  CHECK(error() < 1e-5);
  CHECK(error_of_grad_v(d_v) < 1e-5);
}

TEST_CASE("api.md: views") {
  const qd::Index B = 1, T = 2, H = 2, D = 2, K = 1;
  const std::vector<float> vector_or_span{0, 1, 2, 3, 4, 5, 6, 7};
  const float* pointer = vector_or_span.data();
  const qd::Dims strides{8, 1, 2, 4};
  const Eigen::MatrixXf eigen_matrix{{0, 1, 2, 3}, {4, 5, 6, 7}};
  const qd::View fused = qd::view(pointer, {B, T, H, D});
#include "blocks/api_2.inc"
  for (const qd::View& each : {row_major, checked, from_eigen, part})
    CHECK(each.get(0, 1, 0, 0) == 4);
  CHECK(strided.get(0, 1, 0, 0) == 1);
  CHECK(heads_first.get(0, 1, 0, 0) == 2);
}

TEST_CASE("api.md: pools") {
  const qd::Case c = small_case(522);
  qd::Inputs inputs = c.inputs();
  qd::Tensor pool({10, 2, 4, 4});
  qd::Tensor out(c.shape().output());
  qd::Cpu cpu;
#include "blocks/api_3.inc"
  for (int row = 0; row < 10; ++row) {
    CHECK((pool.view().get(row) != 0) == (row == 7 || row == 2 || row == 9));
  }
}

TEST_CASE_METHOD(Page, "api.md: a workspace, and gradients") {
#include "blocks/api_4.inc"
  CHECK(error() < 1e-5);

  cpu.set_workspace({});
  const qd::View d_out = out, d_final = initial;
  qd::Tensor d_q(c.q), d_k(c.k), d_v(c.v), d_g(c.log_decay), d_beta(c.beta), d_lambda(c.lambda);
#include "blocks/api_5.inc"
  CHECK(error_of_grad_v(d_v) < 1e-5);
}

TEST_CASE_METHOD(Page, "cpu.md: the host's threads") {
  struct Pool {
    static int size() { return 2; }
    static void for_each(int count, const std::function<void(int)>& body) {
      for (int i = 0; i < count; ++i) body(i);
    }
  } pool;
  const qd::Inputs& in = inputs;
  const int i = 0, n = 1;
#include "blocks/cpu_1.inc"
  CHECK(error() < 1e-5);
}

TEST_CASE_METHOD(Page, "errata.md: the variant is not Q-Delta") {
#include "blocks/errata_1.inc"
  CHECK(error() > 1e-3);
  CHECK(error() < 0.9);
}

TEST_CASE_METHOD(Page, "theory.md: a trace") {
#include "blocks/theory_1.inc"
  CHECK(all.contracting > 0);
}

TEST_CASE_METHOD(Page, "memory.md: an intervention") {
  const qd::Inputs donor_inputs = inputs;
#include "blocks/memory_1.inc"
  CHECK(error() > 1e-3);
  CHECK(relative_error(out.view().slice(1, 0, 4), evaluate(cpu, c).out.view().slice(1, 0, 4)) <
        1e-5);
}

TEST_CASE("tutorial.md: a prompt, and then single tokens") {
  const qd::Index kPrompt = 20, kTokens = 30;
  const qd::Case c = small_case(kTokens);
  const qd::Inputs all = c.inputs();
#include "blocks/tutorial_1.inc"
  CHECK(relative_error(out, evaluate(qd::Reference{}, c).out) < 1e-5);
}

TEST_CASE("c-library.md") {
  float outputs[2] = {};
  run_c_library_page(memory, outputs);
  CHECK(outputs[0] == Approx(1.5));
  CHECK(outputs[1] == Approx(2.25));
}

}  // namespace

// Outside the namespace, because the page declares `my_kernel`.
TEST_CASE("checker.md: a callable") {
#include "blocks/checker_1.inc"
  CHECK(report.ok);
}
