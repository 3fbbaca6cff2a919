// The C library gives what the C++ calls give, bit for bit, and a status for every fault.
#include <cstring>
#include <thread>

#include "c/describe.hpp"
#include "qdelta/check/distance.hpp"
#include "qdelta/check/generate.hpp"
#include "runtime/runtime.hpp"
#include "support/test.hpp"

namespace qdelta::test {
namespace {

Case random_case(Random& random) {
  const Rule rule = random.pick({Rule::linear, Rule::deltanet, Rule::gdn, Rule::qdelta});
  Case c =
      generate({.rule = rule,
                .decay = random.pick({Decay::none, Decay::per_head, Decay::per_key}),
                .tokens = random.integer(1, 40),
                .lengths = random.chance() ? std::vector<Index>{3, 0, 20} : std::vector<Index>{},
                .value_heads = 4,
                .x_heads = random.pick<Index>({0, 0, 2, 4}),
                .initial_state = random.chance(0.8),
                .l2norm = random.chance(),
                .head_map = random.pick({HeadMap::interleaved, HeadMap::tiled}),
                .state_layout = random.pick({StateLayout::kv, StateLayout::vk}),
                .dtype = random.pick({DType::f64, DType::f32, DType::f16, DType::bf16}),
                .seed = random.bits()});
  c.scale = random.pick<std::optional<double>>({std::nullopt, 0.0, 0.3});
  return c;
}

Options random_options(Random& random) {
  return {random.pick({Method::automatic, Method::recurrent, Method::chunked}),
          random.pick<Index>({0, 5}),
          random.pick({Precision::automatic, Precision::f32, Precision::f64}), random.chance()};
}

/// A call whose arguments a test can change before it is made.
struct Call {
  Case c = generate({.tokens = 5, .seed = seed()});
  Results results = c.blank_results(DType::f64, DType::f64);
  qdelta_inputs inputs = describe(c.inputs());
  qdelta_states states = describe(c.states(results.final_state));
  qdelta_tensor out = describe(results.out);
  qdelta_options options = describe(Options{});
  CExecutor cpu = c_cpu();

  qdelta_status forward() { return qdelta_forward(cpu.get(), &inputs, &states, &out, &options); }
};

TEST_CASE("forward and backward pass every argument on") {
  Random random(seed());
  for (int trial = 0; trial < 60; ++trial) {
    CAPTURE(trial);
    Call call{random_case(random)};
    const Case& c = call.c;
    const Options options = random_options(random);
    call.options = describe(options);
    REQUIRE(call.forward() == QDELTA_OK);
    const Results want = evaluate(runtime::cpu(), c, DType::f64, options);
    CHECK(relative_error(call.results.out, want.out) == 0);
    CHECK(relative_error(call.results.final_state, want.final_state) == 0);

    Gradients ours = c.blank_gradients(DType::f64);
    Gradients theirs = ours;
    const Results given{random.normal(c.shape().output()), want.final_state};
    backward(runtime::cpu({1}), c.inputs(), c.states(), {given.out, given.final_state},
             theirs.views(), options);
    const qdelta_gradients gradients = describe({given.out, given.final_state}, ours.views());
    call.states.final = {};
    REQUIRE(qdelta_backward(call.cpu.get(), &call.inputs, &call.states, &gradients,
                            &call.options) == QDELTA_OK);
    for (const auto field :
         {&Gradients::q, &Gradients::k, &Gradients::v, &Gradients::log_decay, &Gradients::beta,
          &Gradients::lambda, &Gradients::x, &Gradients::initial_state}) {
      CHECK(relative_error(ours.*field, theirs.*field) == 0);
    }
  }
}

TEST_CASE("raw gates, a pool and snapshots are passed on") {
  Random random(seed());
  const Case c = generate({.lengths = {6, 1, 4}, .seed = seed()});
  const Tensor a_log = random.normal(Dims{2});
  const Tensor dt_bias = random.normal(Dims{2});
  const std::vector<std::int64_t> slots{4, -1, 0};
  Inputs in{.q = c.q, .k = c.k, .v = c.v, .cu_seqlens = c.cu_seqlens};
  in.raw = {.beta_logit = c.beta, .lambda_logit = c.lambda, .beta_max = 2};
  if (GENERATE(true, false)) {
    in.raw.decay = c.beta;
  } else {
    std::tie(in.raw.a, in.raw.a_log, in.raw.dt_bias) = std::tie(c.log_decay, a_log, dt_bias);
  }
  struct Written {
    Tensor pool, snapshots, out;
    States states(const View& at) { return {pool, pool, StateLayout::kv, at, snapshots, 2}; }
  };
  Written ours{random.normal({5, 2, 16, 24}), Tensor({3, 3, 2, 16, 24}), Tensor(c.v.shape())};
  Written theirs = ours;
  forward(runtime::cpu(), in, theirs.states(view(slots)), theirs.out);

  const qdelta_inputs inputs = describe(in);
  const qdelta_states states = describe(ours.states(view(slots)));
  const qdelta_tensor out = describe(ours.out);
  REQUIRE(qdelta_forward(c_cpu(2).get(), &inputs, &states, &out, nullptr) == QDELTA_OK);
  for (const auto field : {&Written::pool, &Written::snapshots, &Written::out}) {
    CHECK(relative_error(ours.*field, theirs.*field) == 0);
  }
}

TEST_CASE("an engine's arguments and the bounded gate are passed on") {
  Random random(seed());
  const Case c = generate({.lengths = {6, 1, 4}, .seed = seed()});
  const std::vector<int> slots{4, 0, 1}, initial{2, 2, -1}, snapshots{3, 2, 0}, commit{5, 1, 2};
  Inputs in{.q = c.q, .k = c.k, .v = c.v, .beta = c.beta, .cu_seqlens = c.cu_seqlens};
  in.raw = {.a = c.log_decay, .lower_bound = -5};
  const auto states_of = [&](Results& written) {
    return States{.initial = written.final_state,
                  .final = written.final_state,
                  .slots = view(slots),
                  .snapshot_every = 4,
                  .initial_slots = view(initial),
                  .snapshot_slots = view(snapshots, {3, 1}),
                  .commit = view(commit),
                  .padding_slot = 0};
  };
  Results ours{Tensor(c.v.shape()), random.normal({5, 2, 16, 24})};
  Results theirs = ours;
  forward(runtime::cpu(), in, states_of(theirs), theirs.out);

  const qdelta_inputs inputs = describe(in);
  const qdelta_states states = describe(states_of(ours));
  const qdelta_tensor out = describe(ours.out);
  REQUIRE(qdelta_forward(c_cpu().get(), &inputs, &states, &out, nullptr) == QDELTA_OK);
  CHECK(relative_error(ours.out, theirs.out) == 0);
  CHECK(relative_error(ours.final_state, theirs.final_state) == 0);
}

TEST_CASE("zeros mean the defaults") {
  Call call;
  Case c = call.c;
  SECTION("row-major strides") {
    for (qdelta_tensor* tensor : {&call.inputs.q, &call.inputs.beta, &call.out}) {
      std::fill_n(tensor->strides, QDELTA_MAX_RANK, 0);
    }
    call.inputs.raw.beta_max = 0;
    call.states.snapshot_every = 0;
  }
  SECTION("unless the strides are meant") {
    std::fill_n(call.inputs.lambda.strides, QDELTA_MAX_RANK, 0);
    call.inputs.lambda.strided = 1;
    fill(c.lambda, c.lambda.view().get());
  }
  SECTION("a scale counts without has_scale") { c.scale = call.inputs.scale = 0.7; }
  REQUIRE(call.forward() == QDELTA_OK);
  CHECK(relative_error(call.results.out, evaluate(runtime::cpu(), c).out) == 0);
}

TEST_CASE("a bad argument gives a status and a message, and nothing is written") {
  const std::pair<const char*, void (*)(Call&)> faults[] = {
      {"inputs.struct_size", [](Call& c) { c.inputs.struct_size = 0; }},
      {"states.struct_size", [](Call& c) { c.states.struct_size = SIZE_MAX; }},
      {"options.struct_size", [](Call& c) { c.options.struct_size -= 4; }},
      {"states.reserved", [](Call& c) { c.states.reserved = 1; }},
      {"q", [](Call& c) { c.inputs.q.rank = 6; }},
      {"q", [](Call& c) { c.inputs.q.data = nullptr; }},
      {"q", [](Call& c) { c.inputs.q.strides[1] = INT64_MIN; }},
      {"k", [](Call& c) { c.inputs.k.dtype = -1; }},
      {"k", [](Call& c) { c.inputs.k.shape[3] = 15; }},
      {"v",
       [](Call& c) {
         c.inputs.v = {c.inputs.v.data, 0, 4, {INT64_MAX, 9, 9, 9}, {}, 0};
       }},
      {"lambda", [](Call& c) { c.inputs.lambda.rank = 0; }},
      {"beta", [](Call& c) { c.inputs.beta = {}; }},
      {"rule", [](Call& c) { c.inputs.rule = 5; }},
      {"head_map", [](Call& c) { c.inputs.head_map = 256; }},
      {"layout", [](Call& c) { c.states.layout = 2; }},
      {"method", [](Call& c) { c.options.method = 3; }},
      {"precision", [](Call& c) { c.options.precision = -7; }},
      {"chunk", [](Call& c) { c.options.chunk = -1; }},
      {"raw.lower_bound", [](Call& c) { c.inputs.lower_bound = -5; }},
      {"padding_slot", [](Call& c) { c.states.has_padding_slot = 1; }},
      {"commit", [](Call& c) { c.states.commit = c.inputs.beta; }},
      {"workspace", [](Call& c) { c.options.workspace_bytes = 1 << 30; }},
      {"workspace", [](Call& c) { c.options.thread_count = 2; }},
      {"workspace_bytes", [](Call& c) { c.options.workspace_bytes = -1; }},
      {"thread_count", [](Call& c) { c.options.thread_count = -1; }},
      {"thread_count", [](Call& c) { c.options.parallel_for = [](auto...) {}; }},
      {"thread_index", [](Call& c) { c.options.thread_index = 1; }},
      {"out", [](Call& c) { c.out = c.inputs.v; }},
      {"executor", [](Call& c) { c.cpu.reset(); }}};
  for (const auto& fault : faults) {
    CAPTURE(fault.first);
    Call call;
    const Results blank = call.results;
    fault.second(call);
    CHECK(call.forward() == QDELTA_INVALID_ARGUMENT);
    CHECK(std::string(qdelta_last_error()).starts_with(fault.first + std::string(": expected")));
    CHECK(relative_error(call.results.out, blank.out) == 0);
    CHECK(relative_error(call.results.final_state, blank.final_state) == 0);
  }
}

TEST_CASE("running out of memory gives a status, and the executor works on") {
  if (!kMemoryCanRunOut) return;
  Call call;
  // Keys that all share one element, and whose state no address space could hold.
  float element = 1;
  float result = 0;
  const qdelta_tensor one{&element, QDELTA_F32, 4, {1, 1, 1, 1}, {}, 1};
  qdelta_inputs inputs{};
  inputs.struct_size = sizeof inputs;
  inputs.q = inputs.k = inputs.v = one;
  inputs.q.shape[3] = inputs.k.shape[3] = std::int64_t{1} << 46;
  qdelta_tensor out = one;
  out.data = &result;
  CHECK(qdelta_forward(call.cpu.get(), &inputs, nullptr, &out, nullptr) == QDELTA_OUT_OF_MEMORY);
  CHECK(std::string(qdelta_last_error()) == "out of memory");
  CHECK(result == 0);
  CHECK(call.forward() == QDELTA_OK);
}

TEST_CASE("null pointers are refused where they are not optional") {
  Call c;
  qdelta_executor* cpu = c.cpu.get();
  CHECK(qdelta_forward(cpu, &c.inputs, nullptr, &c.out, nullptr) == QDELTA_OK);
  CHECK(qdelta_forward(cpu, nullptr, nullptr, &c.out, nullptr) == QDELTA_INVALID_ARGUMENT);
  CHECK(qdelta_forward(cpu, &c.inputs, nullptr, nullptr, nullptr) == QDELTA_INVALID_ARGUMENT);
  CHECK(qdelta_backward(cpu, &c.inputs, nullptr, nullptr, nullptr) == QDELTA_INVALID_ARGUMENT);
  CHECK(qdelta_create_cpu(1, nullptr) == QDELTA_INVALID_ARGUMENT);
  CHECK(qdelta_create_cpu(-1, &cpu) == QDELTA_INVALID_ARGUMENT);
  CHECK(cpu == nullptr);
  qdelta_destroy(nullptr);
}

/// The first bytes of a struct, followed by whatever else a program has in its memory.
template <class Struct>
void cut_to(Struct& whole, std::size_t size) {
  whole.struct_size = size;
  std::memset(reinterpret_cast<char*>(&whole) + size, 0xab, sizeof whole - size);
}

TEST_CASE("the structs of version 0.1 are taken, however they grow") {
  Call call;
  cut_to(call.inputs, 1496);
  cut_to(call.states, 440);
  cut_to(call.options, 24);
  CHECK(call.forward() == QDELTA_OK);
  const Results want = evaluate(runtime::cpu(), call.c);
  CHECK(relative_error(call.results.out, want.out) == 0);
  CHECK(relative_error(call.results.final_state, want.final_state) == 0);
  qdelta_gradients gradients{};
  gradients.struct_size = 1048;
  CHECK(qdelta_backward(call.cpu.get(), &call.inputs, nullptr, &gradients, nullptr) == QDELTA_OK);
}

TEST_CASE("a struct of a later version is taken while its new fields are zero") {
  Call call;
  struct {
    qdelta_options known;
    std::int64_t added;
  } later{call.options, 0};
  later.known.struct_size = sizeof later;
  const auto run = [&] {
    return qdelta_forward(call.cpu.get(), &call.inputs, nullptr, &call.out, &later.known);
  };
  CHECK(run() == QDELTA_OK);
  later.added = 1;
  CHECK(run() == QDELTA_UNSUPPORTED);
}

TEST_CASE("each thread has its own last error") {
  REQUIRE(qdelta_create_cpu(1, nullptr) != QDELTA_OK);
  std::string elsewhere = "unset";
  std::thread([&] { elsewhere = qdelta_last_error(); }).join();
  CHECK(elsewhere.empty());
  CHECK_THAT(qdelta_last_error(), contains("executor"));
}

TEST_CASE("a GPU that is not there gives a status") {
  qdelta_executor* gpu = nullptr;
  const qdelta_status status = qdelta_create_cuda(9999, nullptr, &gpu);
  CHECK((status == QDELTA_UNSUPPORTED || status == QDELTA_FAILED));
  CHECK(gpu == nullptr);
  CHECK_THAT(qdelta_last_error(), contains("CUDA"));
}

TEST_CASE("the library describes itself") {
  CHECK(std::string(qdelta_version()) == QDELTA_VERSION_STRING);
  CHECK(std::string(qdelta_instruction_set(c_cpu().get())) == runtime::cpu().instruction_set());
  CHECK(qdelta_threads(c_cpu(2).get()) == runtime::cpu({2}).threads());
  CHECK(std::string(qdelta_status_name(QDELTA_OUT_OF_MEMORY)) == "out of memory");
  CHECK(std::string(qdelta_status_name(-1)) == "unknown status");
}

}  // namespace
}  // namespace qdelta::test
