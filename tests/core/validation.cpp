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
  CHECK(with({0, 4}) == "accepted");
  CHECK(with({0, 6}) == "cu_seqlens: expected at most T = 5 last, got 6 at index 1");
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

/// Three sequences of 4, 0 and 1 tokens, on a pool that is updated in place.
struct PoolCall : Call {
  using List = std::vector<int>;
  List bounds{0, 4, 4, 5};
  Tensor pool{{9, 4, 3, 6}};

  PoolCall() { in.cu_seqlens = view(bounds); }

  std::string with(const List& slots, const List& initial = {}, const List& commit = {},
                   const List& snapshots = {}) {
    const auto given = [](const List& list) { return list.empty() ? View{} : View(view(list)); };
    states = {.initial = pool,
              .final = final,
              .slots = given(slots),
              .snapshot_every = 2,
              .initial_slots = given(initial),
              .snapshot_slots = given(snapshots).reshaped({3, std::ssize(snapshots) / 3}),
              .commit = given(commit),
              .padding_slot = padding_slot};
    return result();
  }
  MutableView final = pool;
  std::optional<Index> padding_slot;
};

TEST_CASE_METHOD(PoolCall, "an engine's indices are in range") {
  CHECK(with({1, 2, 3}, {0, 9, 0}) ==
        "initial_slots: expected entries below the pool's size, 9, got 9 at index 1");
  CHECK(with({1, 2, 3}, {0, 0}) == "initial_slots: expected [N] = [3], got [2]");
  CHECK(with({1, 2, 3}, {}, {5, 0, 1}) ==
        "commit: expected 0 to the sequence's length, 4, got 5 at index 0");
  CHECK_THAT(with({1, 2, 3}, {}, {4, 0, -1}), contains("got -1 at index 2"));
  CHECK(with({1, 2, 3}, {}, {}, {4, 9, -1, -1, -1, -1}) ==
        "snapshot_slots: expected entries below the pool's size, 9, got 9 at index [0, 1]");
  CHECK(with({1, 2, 3}, {}, {}, {4, 5, 6}) ==
        "snapshot_slots: expected [N, M] = [3, 2], got [3, 1]");
  CHECK_THAT(with({}, {0, 0, 0}), contains("final_state: expected [N, Hv, K, V] = [3, 4, 3, 6]"));
  // No kernel looks at the entries of padding, or at snapshots past the end of a sequence.
  CHECK(with({1, 2, -1}, {0, 0, 99}, {4, 0, 99}, {4, 5, 99, 4, 99, 99}) == "accepted");
  padding_slot = 99;
  CHECK(with({1, 99, 99}, {99, 0, 0}, {}, {99, 99, 0, 0, 0, 0}) == "accepted");
  CHECK(with({}) == "padding_slot: expected none, because slots is not given, got 99");
}

TEST_CASE_METHOD(PoolCall, "conflicts between slots") {
  CHECK(with({1, 2, 3}, {0, 0, 3}) == "accepted");
  CHECK(with({1, 2, 3}, {0, 0, 1}) ==
        "initial_slots: expected to read no slot that another sequence writes, got 1 at index 2");
  CHECK(with({1, 2, 3}, {}, {}, {4, 3, -1, -1, -1, -1}) ==
        "snapshot_slots: expected a slot that nothing else writes, got 3 at index [0, 1]");
  CHECK(with({1, 2, 3}, {}, {}, {4, 4, -1, -1, -1, -1}) ==
        "snapshot_slots: expected a slot that nothing else writes, got 4 at index [0, 1]");
  CHECK_THAT(with({1, 2, 3}, {0, 0, 4}, {}, {4, 5, -1, -1, -1, -1}), contains("another sequence"));
  SECTION("a sequence may overwrite the row that it starts from") {
    CHECK(with({1, 2, 3}, {4, 0, 0}, {}, {4, 5, -1, -1, -1, -1}) == "accepted");
  }
  SECTION("a slot is only read if nothing is committed") {
    CHECK(with({1, 1, 1}, {}, {0, 0, 0}) == "accepted");
    CHECK(with({1, 2, 3}, {}, {0, 0, 1}, {1, 4, -1, -1, -1, -1}) == "accepted");
    CHECK(with({1, 2, 1}, {}, {0, 0, 1}) ==
          "slots: expected to read no slot that another sequence writes, got 1 at index 0");
  }
  SECTION("reads cannot conflict with writes to another pool") {
    Tensor other({4, 4, 3, 6});
    final = other;
    CHECK(with({1, 2, 3}, {3, 1, 8}) == "accepted");
  }
}

TEST_CASE("indices that validation could not read stay in bounds") {
  const std::vector<int> bounds{-3, 9, 2}, slots{1, 7}, wild{1 << 30, -5}, snapshots{2, 3, 0, 0};
  Tensor pool({3, 1, 1, 1});
  const detail::Problem p{.shape = {.batch = 1, .tokens = 5, .sequences = 2},
                          .cu_seqlens = view(bounds),
                          .slots = view(slots),
                          .initial = pool,
                          .final = pool,
                          .initial_slots = view(wild),
                          .snapshot_slots = view(snapshots, {2, 2}),
                          .commit = view(wild)};
  CHECK((p.sequence(0).begin == 0 && p.sequence(0).end == 5 && p.sequence(1).length() == 0));
  CHECK((p.slot(1) == -1 && p.initial_slot(0) == -1 && p.trailing_padding().begin == 2));
  CHECK((p.committed(0) == 5 && p.final_slot(0) == 1 && p.final_slot(1) == -1));
  CHECK((p.snapshot_entry(0, 0) == 2 && p.snapshot_entry(0, 1) == -1));
  CHECK((p.snapshot_entry(0, 2) == -1 && p.snapshot_entry(1, 0) == -1));
}

TEST_CASE_METHOD(Call, "the bounded gate") {
  in.raw.lower_bound = -5;
  CHECK_THAT(result(), contains("raw.lower_bound: expected none, because raw.a is not given"));
  in.raw.a = std::exchange(in.log_decay, {});
  REQUIRE(result() == "accepted");
  CHECK(witness.seen.log_decay.at<double>(0, 1, 2) == -5 / (1 + std::exp(-in.raw.a.get(0, 1, 2))));
  in.raw.a_log = in.beta.slice(1, 0, 1).reshaped({1, 1, 4, 1});
  REQUIRE(result() == "accepted");
  CHECK(witness.seen.log_decay.a_log.get(3) == in.beta.get(0, 0, 3));
  in.raw.lower_bound = 5;
  CHECK_THAT(result(), contains("raw.lower_bound: expected a finite, negative number"));
}

TEST_CASE("an error names its arguments as a front end does") {
  using detail::Argument;
  const Error error("raw.decay", detail::Phrase{"none beside ", "log_decay"},
                    detail::Phrase{"'lambda'"});
  CHECK(std::string(error.what()) == "raw.decay: expected none beside log_decay, got 'lambda'");
  CHECK(message_in(&Argument::python, error) == "alpha: expected none beside g, got 'lambda'");
  static_assert(detail::name_in(&Argument::file, "grad_out") == "grad_o");
  static_assert(detail::name_in(&Argument::file, "slots") == "slots");
}

TEST_CASE("the table of arguments misses no view of a problem") {
  detail::BackwardProblem problem;
  std::size_t views = 0;
  detail::for_each_view(problem, [&](const auto&) { ++views; });
  constexpr std::size_t kUnused = 4;  // β and λ have no a_log or dt_bias
  // The shape, the options and the other numbers take less room than two views.
  const std::size_t other_bytes = sizeof problem - (views + kUnused) * sizeof(View);
  CHECK(other_bytes < 2 * sizeof(View));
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
