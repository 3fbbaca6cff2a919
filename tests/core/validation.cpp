// Bad arguments are refused by name, before any executor sees them.
#include <cmath>
#include <vector>

#include "qdelta/check/generate.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

/// Only executors write, so one that is never reached has written nothing.
struct Witness {
  static constexpr Device device = Device::cpu;
  detail::Problem seen{};
  int calls = 0;

  void run(const detail::Problem& problem) {
    seen = problem;
    ++calls;
  }
  void run(const detail::BackwardProblem& problem) { run(problem.forward); }
};

/// A sound Q-Delta call, B = 1, T = 5, Hk = 2, Hv = 4, K = 3, V = 6, for a test to spoil.
struct Call {
  Case c = generate({.tokens = 5, .value_heads = 4, .key_dim = 3, .value_dim = 6});
  Results results = c.blank_results(DType::f32, DType::f32);
  Inputs in = c.inputs();
  States states = c.states(results.final_state);
  MutableView out = results.out;
  Options options;
  Witness witness;

  template <class Run>
  std::string outcome(Run run) {
    const int before = witness.calls;
    try {
      run();
    } catch (const Error& error) {
      CHECK(witness.calls == before);
      return error.what();
    }
    return "accepted";
  }
  std::string result() {
    return outcome([&] { forward(witness, in, states, out, options); });
  }
};

TEST_CASE_METHOD(Call, "shapes that do not fit") {
  REQUIRE(result() == "accepted");
  const auto expect = [&](View& argument, const View& value, const std::string& message) {
    const View before = std::exchange(argument, value);
    CHECK(result() == message);
    argument = before;
  };
  expect(in.q, {}, "q: expected [B, T, Hq, K], got none");
  expect(in.v, in.v.select(0, 0), "v: expected [B, T, Hv, V], got [5, 4, 6]");
  expect(in.k, in.k.slice(3, 0, 2), "k: expected [B, T, Hk, K] = [1, 5, 2, 3], got [1, 5, 2, 2]");
  expect(in.v, in.v.slice(1, 0, 4), "v: expected [B, T, Hv, V] = [1, 5, 4, 6], got [1, 4, 4, 6]");
  expect(in.v, in.v.slice(2, 0, 3),
         "k: expected a number of heads that divides v's 3, got [1, 5, 2, 3]");
  expect(in.k, in.k.slice(2, 0, 0),
         "k: expected at least one head, of size 1 or more, got [1, 5, 0, 3]");
  expect(in.beta, in.beta.slice(2, 0, 2),
         "beta: expected [B, T, 1] or [B, T, Hv] = [1, 5, 4], got [1, 5, 2]");
  expect(in.log_decay, in.v, "log_decay: expected [B, T, Hv, K] = [1, 5, 4, 3], got [1, 5, 4, 6]");
  expect(states.initial, states.initial.transposed(2, 3),
         "initial_state: expected [N, Hv, K, V] = [1, 4, 3, 6], got [1, 4, 6, 3]");
  expect(in.x, in.k.slice(2, 0, 1),
         "x: expected [B, T, Hk or Hv, K] = [1, 5, 4, 3], got [1, 5, 1, 3]");
  out = out.slice(3, 0, 5);
  CHECK(result() == "out: expected [B, T, max(Hq, Hv), V] = [1, 5, 4, 6], got [1, 5, 4, 5]");
}

TEST_CASE_METHOD(Call, "views that cannot be used, and options out of range") {
  SECTION("integers") {
    in.beta.dtype = DType::i32;
    CHECK(result() == "beta: expected f64, f32, f16 or bf16, got i32");
  }
  SECTION("another device") {
    in.k = in.k.on(Device::cuda);
    CHECK(result() == "k: expected host memory, got CUDA memory");
  }
  SECTION("null") {
    out.data = nullptr;
    CHECK(result() == "out: expected memory for [1, 5, 4, 6], got a null pointer");
  }
  SECTION("misaligned") {
    in.q.data = static_cast<const char*>(in.q.data) + 2;
    CHECK(result() == "q: expected a pointer aligned for f32, got one that is 2 bytes off");
  }
  SECTION("strides that overflow") {
    in.q.strides[1] = Index{1} << 62;
    CHECK_THAT(result(), contains("q: expected a shape and strides that fit in memory"));
  }
  SECTION("scale") {
    in.scale = NAN;
    CHECK_THAT(result(), contains("scale: expected a finite number"));
  }
  SECTION("chunk") {
    options.chunk = -1;
    CHECK(result() == "chunk: expected 0 or more, got -1");
  }
}

TEST_CASE_METHOD(Call, "each rule takes its own gates") {
  const auto by_name = [&](auto rule) { return outcome([&] { rule(witness, in, states, out); }); };
  CHECK(by_name(gated_deltanet) == "rule: expected gdn, got qdelta");
  in.rule = Rule::automatic;
  CHECK(by_name(q_delta) == "accepted");
  CHECK(witness.seen.x_kind == detail::XKind::key_and_query);
  CHECK_THAT(by_name(gated_deltanet), contains("lambda: expected none, because only the rule"));
  in.x = in.k;
  CHECK(result() == "lambda: expected none, because x is given, got [1, 5, 4]");

  in.lambda = in.x = {};
  CHECK(by_name(q_delta) ==
        "lambda: expected [B, T, Hv] = [1, 5, 4] for the rule qdelta, got none");
  CHECK_THAT(by_name(deltanet), contains("log_decay: expected none, because deltanet has no"));
  CHECK(by_name(linear_attention) == "accepted");
  CHECK(witness.seen.x_kind == detail::XKind::none);
  CHECK(result() == "accepted");
  CHECK(witness.seen.x_kind == detail::XKind::key);

  in.log_decay = {};
  CHECK_THAT(by_name(gated_deltanet), contains("log_decay: expected [B, T, Hv]"));
  in.beta = {};
  CHECK_THAT(by_name(deltanet), contains("beta: expected [B, T, Hv]"));
}

TEST_CASE_METHOD(Call, "Q-Delta refuses several queries for one state") {
  const Tensor q({1, 5, 8, 3});
  in.q = q;
  CHECK_THAT(result(), contains("q: expected at most v's 4 heads, because the rule qdelta"));
}

TEST_CASE("a state for double inputs is kept in double") {
  CHECK(State(generate({.dtype = DType::f64}).inputs()).view().dtype == DType::f64);
  CHECK(State(generate({.dtype = DType::bf16}).inputs()).view().dtype == DType::f32);
}

TEST_CASE_METHOD(Call, "a gate comes in one form") {
  in.raw.a = in.log_decay;
  CHECK(result() == "raw.a: expected none beside log_decay, got [1, 5, 4]");
  in.log_decay = {};
  CHECK(result() == "raw.a_log: expected [Hv] = [4], got none");
  in.raw.a_log = in.beta.select(0, 0).select(0, 0);
  CHECK(result() == "accepted");
  in.raw.beta_max = 2;
  CHECK_THAT(result(), contains("raw.beta_max: expected 1 without raw.beta_logit"));
}

TEST_CASE_METHOD(Call, "bad cu_seqlens") {
  states = {};
  const auto with = [&](const std::vector<int>& bounds) {
    in.cu_seqlens = view(bounds);
    return result();
  };
  CHECK(with({0, 0, 5, 5}) == "accepted");
  CHECK(with({}) == "cu_seqlens: expected [N + 1], got [0]");
  CHECK(with({1, 5}) == "cu_seqlens: expected 0 first, got 1 at index 0");
  CHECK(with({0, 4}) == "cu_seqlens: expected T = 5 last, got 4 at index 1");
  CHECK(with({0, 9, 5}) ==
        "cu_seqlens: expected bounds that never decrease, got 5 at index 2 after 9 at index 1");
  in.cu_seqlens = in.beta.select(0, 0).select(0, 0);
  CHECK(result() == "cu_seqlens: expected i32 or i64, got f32");
  for (View* tensor : {&in.q, &in.k, &in.v, &in.log_decay, &in.beta, &in.lambda}) {
    tensor->shape[0] = 2;
  }
  CHECK(with({0, 5}) == "cu_seqlens: expected B = 1, got q of [2, 5, 2, 3]");
}

TEST_CASE_METHOD(Call, "bad slots and snapshots") {
  const std::vector<int> bounds{0, 1, 1, 5};
  in.cu_seqlens = view(bounds);
  states.final = {};
  states.initial.shape[0] = 100000;
  states.initial.strides[0] = 0;
  const auto with = [&](const std::vector<Index>& slots) {
    states.slots = view(slots);
    return result();
  };
  CHECK(with({-1, -1, 99999}) == "accepted");
  CHECK(with({5, 16389, 32773}) == "accepted");
  CHECK(with({0, 1}) == "slots: expected [N] = [3], got [2]");
  CHECK(with({0, 100000, 1}) ==
        "slots: expected entries below the pool's size, 100000, got 100000 at index 1");
  CHECK(with({70000, 3, 70000}) ==
        "slots: expected each slot at most once, got again 70000 at index 2");

  Tensor snapshots({3, 1, 4, 3, 6});
  states = {.snapshots = snapshots, .snapshot_every = 2};
  CHECK(result() == "snapshots: expected [N, M, Hv, K, V] = [3, 2, 4, 3, 6], got [3, 1, 4, 3, 6]");
  states.snapshot_every = 0;
  CHECK(result() == "snapshot_every: expected 1 or more, got 0");
}

TEST_CASE_METHOD(Call, "results that overlap") {
  SECTION("an input") {
    out = c.v;
    CHECK(result() == "out: expected memory of its own, got memory that overlaps v");
  }
  SECTION("each other") {
    states.final = view(results.out.elements<float>().data() + 40, {1, 4, 3, 6});
    CHECK(result() == "final_state: expected memory of its own, got memory that overlaps out");
  }
  SECTION("themselves") {
    out.strides[2] = 0;
    CHECK_THAT(result(), contains("out: expected a separate address for each element"));
  }
  SECTION("the initial state, unless they are the same view") {
    states.final = c.initial_state;
    CHECK(result() == "accepted");
    states.final.strides = {72, 18, 1, 3};
    CHECK_THAT(result(), contains("final_state: expected memory of its own"));
  }
  SECTION("but slices of one fused buffer are fine") {
    Tensor fused({1, 5, 4, 12});
    in.v = fused.view().slice(3, 0, 6);
    out = fused.view().slice(3, 6, 12);
    CHECK(result() == "accepted");
    out = fused.view().slice(3, 5, 11);
    CHECK_THAT(result(), contains("overlaps v"));
  }
}

TEST_CASE_METHOD(Call, "bad arguments to backward") {
  Gradients gradients = c.blank_gradients(DType::f32);
  InputGradients wanted = gradients.views();
  OutputGradients given{results.out};
  const auto reversed = [&] {
    return outcome([&] { backward(witness, in, states, given, wanted); });
  };
  CHECK_THAT(reversed(), contains("final_state: expected none, because backward only reads"));
  states.final = {};
  REQUIRE(reversed() == "accepted");
  SECTION("shape") {
    std::swap(wanted.q, wanted.v);
    CHECK(reversed() == "grad_q: expected the shape of its input = [1, 5, 2, 3], got [1, 5, 4, 6]");
  }
  SECTION("no such input") {
    wanted.x = std::exchange(wanted.k, {});
    CHECK_THAT(reversed(), contains("grad_x: expected none, because that input is not given"));
  }
  SECTION("overlap") {
    wanted.v = results.out;
    CHECK(reversed() == "grad_v: expected memory of its own, got memory that overlaps grad_out");
  }
  SECTION("raw gates") {
    in.raw.beta_logit = std::exchange(in.beta, {});
    CHECK_THAT(reversed(), contains("raw.beta_logit: expected none, because backward takes"));
  }
}

}  // namespace
}  // namespace qdelta::test
