// Any arguments that describe the caller's own memory give a status, and touch nothing else.
#include <fuzzer/FuzzedDataProvider.h>

#include <cstdlib>
#include <cstring>
#include <new>
#include <vector>

#include "c/describe.hpp"

namespace {

using qdelta::Index;

/// Draws a call that is mostly valid, with a fault here and there.
class Draw {
 public:
  Draw(const std::uint8_t* bytes, std::size_t size) : data_(bytes, size) {}

  Index upto(Index highest) { return data_.ConsumeIntegralInRange<Index>(0, highest); }
  bool coin() { return data_.ConsumeBool(); }
  bool rarely() { return data_.ConsumeIntegral<std::uint8_t>() == 0xff; }
  Index wild() { return data_.ConsumeIntegral<Index>() >> upto(63); }
  int choice(int count) { return static_cast<int>(rarely() ? wild() : upto(count - 1)); }
  double number() { return rarely() ? qdelta::detail::bits_as<double>(wild()) : 0.0; }

  /// Exactly as much memory as the strides reach, so that the sanitizer sees any access past it.
  qdelta_tensor tensor(std::vector<Index> shape, bool integers = false) {
    if (rarely()) shape.resize(upto(QDELTA_MAX_RANK), 1);
    qdelta_tensor t{};
    t.dtype = static_cast<int>(integers != rarely() ? QDELTA_I32 + upto(1) : upto(3));
    t.rank = static_cast<int>(shape.size());
    t.strided = 1;
    Index step = 1;
    Index first = 0;
    const Index innermost = upto(4);
    for (int i = 0; i < t.rank; ++i) {
      const Index axis = (innermost + t.rank - 1 - i) % t.rank;
      t.shape[axis] = rarely() ? upto(3) : shape[axis];
      const Index reach = step * std::max<Index>(t.shape[axis] - 1, 0);
      t.strides[axis] = step * data_.PickValueInArray({1, 1, 1, 1, 1, 1, -1, 0});
      if (t.strides[axis] < 0) first += reach;
      step += reach + (i + 1 < t.rank ? upto(1) : 0);
    }
    constexpr Index kBytes[] = {4, 8, 2, 2, 4, 8};
    std::vector<char>& memory = memory_.emplace_back(step * kBytes[t.dtype], upto(255));
    t.data = memory.data() + first * kBytes[t.dtype];
    return t;
  }

  qdelta_tensor maybe(const std::vector<Index>& shape) {
    return coin() ? spoiled(tensor(shape)) : qdelta_tensor{};
  }

  /// Entries from −1 up: slots, or counts of tokens.
  qdelta_tensor maybe_indices(const std::vector<Index>& shape, Index highest) {
    if (!coin()) return {};
    const qdelta_tensor t = tensor(shape, true);
    if (t.dtype < QDELTA_I32 || t.rank < 1 || t.rank > 2) return t;
    const auto type = t.dtype == QDELTA_I32 ? qdelta::DType::i32 : qdelta::DType::i64;
    for (Index n = 0; n < t.shape[0]; ++n) {
      for (Index m = 0; m < (t.rank == 2 ? t.shape[1] : 1); ++m) {
        qdelta::detail::store(t.data, type, n * t.strides[0] + m * t.strides[1],
                              rarely() ? wild() : highest - upto(highest + 1));
      }
    }
    return t;
  }

  qdelta_tensor indices(const std::vector<Index>& values) {
    const qdelta_tensor t = tensor({std::ssize(values)}, true);
    if (t.rank != 1 || t.dtype < QDELTA_I32) return t;
    const auto type = t.dtype == QDELTA_I32 ? qdelta::DType::i32 : qdelta::DType::i64;
    for (Index i = 0; i < std::min(t.shape[0], std::ssize(values)); ++i) {
      qdelta::detail::store(t.data, type, i * t.strides[0], rarely() ? wild() : values[i]);
    }
    return t;
  }

  /// Faults that the library can see without reading memory.
  qdelta_tensor spoiled(qdelta_tensor t) {
    if (!rarely()) return t;
    switch (upto(4)) {
      case 0: t.data = nullptr; break;
      case 1: t.data = static_cast<char*>(t.data) + 1; break;
      case 2: t.shape[upto(4)] = wild() | INT64_MIN; break;
      case 3: t.strides[upto(4)] = coin() ? INT64_MIN : INT64_MAX; break;
      default: (coin() ? t.rank : t.dtype) = coin() ? -1 : 6;
    }
    return t;
  }

 private:
  FuzzedDataProvider data_;
  std::vector<std::vector<char>> memory_;
};

qdelta::Shape draw_shape(Draw& draw) {
  qdelta::Shape s{.batch = (1 + draw.upto(2)) % 3, .tokens = (1 + draw.upto(40)) % 41};
  s.key_heads = 1 + draw.upto(1);
  s.value_heads = s.key_heads * (1 + draw.upto(1));
  s.query_heads = s.key_heads << draw.upto(2);
  s.key_dim = 1 + draw.upto(34);
  s.value_dim = 1 + draw.upto(34);
  s.sequences = s.batch == 1 ? 1 + draw.upto(2) : s.batch;
  return s;
}

qdelta_inputs draw_inputs(Draw& draw, const qdelta::Shape& s) {
  const std::vector<Index> gate{s.batch, s.tokens, s.value_heads};
  const std::vector<Index> per_key{s.batch, s.tokens, s.value_heads, s.key_dim};
  qdelta_inputs in{};
  in.struct_size = sizeof in - draw.rarely();
  in.q = draw.spoiled(draw.tensor({s.batch, s.tokens, s.query_heads, s.key_dim}));
  in.k = draw.spoiled(draw.tensor({s.batch, s.tokens, s.key_heads, s.key_dim}));
  in.v = draw.spoiled(draw.tensor({s.batch, s.tokens, s.value_heads, s.value_dim}));
  qdelta_tensor* decays[] = {&in.log_decay, &in.raw.decay, &in.raw.a};
  *decays[draw.upto(2)] = draw.maybe(draw.coin() ? per_key : gate);
  if (in.raw.a.rank != 0) {
    in.raw.a_log = draw.maybe({s.value_heads});
    in.raw.dt_bias = draw.maybe({s.value_heads});
    in.lower_bound = draw.coin() ? -5 : draw.number();
  }
  (draw.coin() ? in.raw.beta_logit : in.beta) = draw.maybe(gate);
  (draw.coin() ? in.raw.lambda_logit : in.lambda) = draw.maybe(gate);
  in.x = draw.maybe(per_key);
  if (s.sequences != s.batch) {
    std::vector<Index> bounds{0};
    while (std::ssize(bounds) < s.sequences) {
      bounds.push_back(bounds.back() + draw.upto(s.tokens - bounds.back()));
    }
    bounds.push_back(s.tokens - draw.upto(s.tokens - bounds.back()));
    in.cu_seqlens = draw.indices(bounds);
  }
  in.raw.beta_max = draw.number();
  in.scale = draw.number();
  in.rule = draw.choice(5);
  in.l2norm = draw.choice(2);
  in.head_map = draw.choice(2);
  return in;
}

/// As the threads of a host, one after another, in a workspace of just the size that was asked for.
qdelta_status forward_in_shares(Draw& draw, qdelta_executor* executor, const qdelta_inputs& in,
                                const qdelta_states& states, const qdelta_tensor& out,
                                qdelta_options options) {
  options.thread_count = static_cast<int>(1 + draw.upto(3));
  qdelta_kernel_choice choice{};
  choice.struct_size = sizeof choice;
  qdelta_status status = qdelta_explain(executor, &in, &states, &out, &options, &choice);
  if (status != QDELTA_OK) return status;
  constexpr std::align_val_t kAlignment{QDELTA_WORKSPACE_ALIGNMENT};
  options.workspace_bytes = choice.workspace_bytes;
  options.workspace = ::operator new(choice.workspace_bytes, kAlignment);
  for (; status == QDELTA_OK && options.thread_index < options.thread_count;
       ++options.thread_index) {
    status = qdelta_forward(executor, &in, &states, &out, &options);
  }
  ::operator delete(options.workspace, kAlignment);
  return status;
}

qdelta_status call_forward(Draw& draw, qdelta_executor* executor, const qdelta_inputs& in,
                           qdelta_states states, std::vector<Index> state, const qdelta_tensor& out,
                           const qdelta_options& options) {
  constexpr Index kPool = 9;
  const Index sequences = state[0];
  std::vector<Index> pool = state;
  states.slots = draw.maybe_indices({sequences}, kPool - 1);
  if (states.slots.rank != 0) {
    pool[0] = kPool;
    states.initial = draw.maybe(pool);
    states.initial_slots = draw.maybe_indices({sequences}, kPool - 1);
    states.snapshot_slots = draw.maybe_indices({sequences, 5 - draw.upto(5)}, kPool - 1);
    states.has_padding_slot = draw.coin();
    states.padding_slot = draw.rarely() ? draw.wild() : 0;
  }
  states.final = draw.coin() ? states.initial : draw.maybe(pool);
  states.commit = draw.maybe_indices({sequences}, draw.upto(40));
  states.snapshot_every = draw.rarely() ? draw.wild() : 1 + draw.upto(16);
  state.insert(state.begin() + 1, draw.upto(5));
  states.snapshots = draw.maybe(state);
  if (draw.coin()) return forward_in_shares(draw, executor, in, states, out, options);
  return qdelta_forward(executor, &in, &states, &out, &options);
}

qdelta_status call_backward(Draw& draw, qdelta_executor* executor, const qdelta_inputs& in,
                            const qdelta_states& states, const std::vector<Index>& state,
                            const qdelta_tensor& out, const qdelta_options& options) {
  const auto like = [&](const qdelta_tensor& t) {
    const bool sound = t.rank > 0 && t.rank <= QDELTA_MAX_RANK &&
                       *std::min_element(t.shape, t.shape + QDELTA_MAX_RANK) >= 0;
    return sound ? draw.maybe({t.shape, t.shape + t.rank}) : qdelta_tensor{};
  };
  const qdelta_gradients gradients{sizeof gradients, out,        draw.maybe(state),  like(in.q),
                                   like(in.k),       like(in.v), like(in.log_decay), like(in.beta),
                                   like(in.lambda),  like(in.x), draw.maybe(state)};
  return qdelta_backward(executor, &in, &states, &gradients, &options);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  Draw draw(bytes, size);
  const bool backward = draw.coin();
  const qdelta::Shape s = draw_shape(draw);
  qdelta_options options{};
  options.struct_size = sizeof options;
  options.chunk = draw.rarely() ? draw.wild() : draw.upto(40);
  options.method = draw.choice(3);
  options.precision = draw.choice(3);
  const qdelta_inputs in = draw_inputs(draw, s);
  qdelta_states states{};
  states.struct_size = sizeof states;
  states.layout = draw.choice(2);
  std::vector<Index> state{s.sequences, s.value_heads, s.key_dim, s.value_dim};
  if (states.layout == QDELTA_STATE_VK) std::swap(state[2], state[3]);
  states.initial = draw.maybe(state);
  const qdelta_tensor out =
      draw.rarely() ? in.v : draw.tensor({s.batch, s.tokens, s.output_heads(), s.value_dim});

  // A new executor has scratch of just the size that this call asks for.
  const qdelta::test::CExecutor cpu = qdelta::test::c_cpu();
  const qdelta_status status = backward
                                   ? call_backward(draw, cpu.get(), in, states, state, out, options)
                                   : call_forward(draw, cpu.get(), in, states, state, out, options);
  if (status != QDELTA_OK && status != QDELTA_INVALID_ARGUMENT) std::abort();
  if (status != QDELTA_OK && std::strstr(qdelta_last_error(), ": expected ") == nullptr) {
    std::abort();
  }
  return 0;
}
