// A node takes the prompt in chunks, up to the oldest state that is kept for a rollback. If more
// states are kept, a second node takes the tail token by token. ggml's barrier lies between them.
#include "gated_delta_net.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace {

void require(qdelta_status status) {
  if (status != QDELTA_OK) throw std::invalid_argument(qdelta_last_error());
}

qdelta_executor* new_cpu() {
  qdelta_executor* cpu = nullptr;
  require(qdelta_create_cpu(1, &cpu));
  return cpu;
}

/// ggml lists axes from the innermost, and has its strides in bytes.
qdelta_tensor describe(const ggml_tensor& tensor, void* data) {
  qdelta_tensor view{};
  view.data = data;
  view.rank = 4;
  for (int axis = 0; axis < 4; ++axis) {
    view.shape[3 - axis] = tensor.ne[axis];
    view.strides[3 - axis] = static_cast<std::int64_t>(tensor.nb[axis] / sizeof(float));
  }
  return view;
}

/// Tokens [begin, end) of a [B, T, …] tensor.
qdelta_tensor tokens_of(qdelta_tensor view, std::int64_t begin, std::int64_t end) {
  view.data = static_cast<float*>(view.data) + begin * view.strides[1];
  view.shape[1] = end - begin;
  return view;
}

/// The arguments of qdelta for one node.
struct Call {
  qdelta_inputs inputs{};
  qdelta_states states{};
  qdelta_tensor out{};

  /// `data_of(tensor)` is where a tensor's memory is.
  Call(const ggml_tensor& node, bool is_tail, const auto& data_of) {
    const ggml_tensor* const* sources = node.src + (is_tail ? 1 : 0);
    const auto source = [&](int index) {
      return describe(*sources[index], data_of(sources[index]));
    };
    const qdelta_tensor v = source(2);
    const std::int64_t batch = v.shape[0], tokens = v.shape[1], heads = v.shape[2];
    const std::int64_t size = v.shape[3];
    const std::int64_t slots = (node.ne[1] - batch * tokens) / (batch * size);
    const std::int64_t tail = std::min(tokens, slots) - 1;
    const std::int64_t begin = is_tail ? tokens - tail : 0;
    const std::int64_t end = is_tail ? tokens : tokens - tail;

    const auto input = [&](int index) {
      qdelta_tensor view = tokens_of(source(index), begin, end);
      if (index < 2 && view.shape[0] == 1) {  // one q or k for all sequences
        view.shape[0] = batch;
        view.strides[0] = 0;
      }
      if (index > 2 && view.shape[3] == 1) view.rank = 3;  // one gate for each head
      return view;
    };
    inputs.struct_size = sizeof inputs;
    inputs.q = input(0);
    inputs.k = input(1);
    inputs.v = input(2);
    inputs.log_decay = input(3);
    inputs.beta = input(4);
    inputs.head_map = QDELTA_HEADS_TILED;

    auto* result = static_cast<float*>(data_of(&node));
    const std::int64_t row = heads * size;
    out = tokens_of(
        {result, QDELTA_F32, 4, {batch, tokens, heads, size}, {tokens * row, row, size, 1}, 0},
        begin, end);
    const std::int64_t slot_size = batch * row * size;
    const auto slot = [&](std::int64_t s) {
      return qdelta_tensor{result + batch * tokens * row + s * slot_size,
                           QDELTA_F32,
                           4,
                           {batch, heads, size, size},
                           {},
                           0};
    };
    states.struct_size = sizeof states;
    states.layout = QDELTA_STATE_VK;
    if (is_tail) {
      states.initial = slot(tail);
      states.snapshots = {slot(tail - 1).data,
                          QDELTA_F32,
                          5,
                          {batch, tail, heads, size, size},
                          {row * size, -slot_size, size * size, size, 1},
                          0};  // towards slot 0
    } else {
      states.initial = source(5);
      states.final = slot(tail);
    }
  }
};

qdelta_options options_for(int thread, int threads) {
  qdelta_options options{};
  options.struct_size = sizeof options;
  options.thread_index = thread;
  options.thread_count = threads;
  return options;
}

}  // namespace

QdeltaForGgml::QdeltaForGgml(int most_threads)
    : most_threads_(most_threads), cpu_(new_cpu(), qdelta_destroy) {
  if (most_threads < 1) throw std::invalid_argument("most_threads: expected 1 or more");
}

template <bool kIsTail>
void QdeltaForGgml::compute(ggml_tensor* node, int thread, int threads, void* self) {
  auto& owner = *static_cast<QdeltaForGgml*>(self);
  if (thread >= owner.most_threads_) return;
  const Call call(*node, kIsTail, [](const ggml_tensor* tensor) { return tensor->data; });
  qdelta_options options = options_for(thread, std::min(threads, owner.most_threads_));
  options.workspace = owner.workspace_.data();
  options.workspace_bytes = static_cast<std::int64_t>(owner.workspace_.size() * sizeof(Block));
  if (qdelta_forward(owner.cpu_.get(), &call.inputs, &call.states, &call.out, &options) !=
      QDELTA_OK) {
    GGML_ABORT("qdelta: %s", qdelta_last_error());  // a node has no other way to fail
  }
}

/// Checks the node, and makes room for it on any number of threads.
template <bool kIsTail>
ggml_tensor* QdeltaForGgml::with_workspace(ggml_tensor* node) {
  // Tensors get their memory after the graph is built. The query reads none, so any addresses do
  // that lie apart.
  std::uintptr_t address = sizeof(Block);
  const Call call(*node, kIsTail, [&](const ggml_tensor* tensor) {
    return reinterpret_cast<void*>(std::exchange(address, address + ggml_nbytes(tensor)));
  });
  for (int threads = 1; threads <= most_threads_; ++threads) {
    const qdelta_options options = options_for(0, threads);
    qdelta_kernel_choice choice{};
    choice.struct_size = sizeof choice;
    require(qdelta_explain(cpu_.get(), &call.inputs, &call.states, &call.out, &options, &choice));
    const std::size_t blocks = static_cast<std::size_t>(choice.workspace_bytes) / sizeof(Block) + 1;
    if (blocks > workspace_.size()) workspace_.resize(blocks);
  }
  return node;
}

ggml_tensor* QdeltaForGgml::gated_delta_net(ggml_context* context, ggml_tensor* q, ggml_tensor* k,
                                            ggml_tensor* v, ggml_tensor* g, ggml_tensor* beta,
                                            ggml_tensor* state, std::int64_t slots) {
  ggml_tensor* sources[] = {q, k, v, g, beta, state};
  for (const ggml_tensor* source : sources) {
    if (source->type != GGML_TYPE_F32) throw std::invalid_argument("expected tensors of f32");
    if (ggml_is_empty(source)) throw std::invalid_argument("expected tensors that are not empty");
  }
  if (slots < 1) throw std::invalid_argument("slots: expected 1 or more");
  const auto [size, heads, tokens, batch] = v->ne;
  for (const ggml_tensor* source : {q, k, g, beta}) {
    if (source->ne[2] != tokens) throw std::invalid_argument("expected v's number of tokens");
  }
  ggml_tensor* prompt = with_workspace<false>(
      ggml_custom_4d(context, GGML_TYPE_F32, size * heads, (tokens + slots * size) * batch, 1, 1,
                     sources, 6, compute<false>, GGML_N_TASKS_MAX, this));
  if (std::min(tokens, slots) == 1) return prompt;
  return with_workspace<true>(
      ggml_custom_inplace(context, prompt, sources, 5, compute<true>, GGML_N_TASKS_MAX, this));
}
