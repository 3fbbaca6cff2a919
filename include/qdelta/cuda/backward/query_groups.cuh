// Where several query heads read one state, a backward pass on tensor cores gives each of them a
// copy of that state and of what is written to it. The copies' gradients are then added up.
#pragma once

#include "qdelta/cuda/backward/reduce_heads.cuh"
#include "qdelta/cuda/common/heads.cuh"

namespace qdelta::detail::gpu {

/// Gives each head of `to` the head of `from` that serves it. With `once`, only the first query
/// head of a state gets that, and the others get zeros.
template <int kThreads, int kLanes>
__global__ void __launch_bounds__(kThreads, 4)
    repeat_heads_kernel(const __grid_constant__ Problem p, View from, MutableView to, bool once) {
  ptx::wait_for_previous_grid();
  const Index number = (Index{blockIdx.x} * kThreads + threadIdx.x) / kLanes;
  if (number >= to.shape[0] * to.shape[1] * to.shape[2]) return;
  const Row row(to.shape, number);
  const int head = shared_head(p, static_cast<int>(row.head), to.shape[2], from.shape[2]);
  const bool copies = !once || row.head == output_head(p, head, 0);
  constexpr int kEach = 8;  // elements of a lane at a time
#pragma unroll 1
  for (Index first = threadIdx.x % kLanes * kEach; first < to.shape[3]; first += kEach * kLanes) {
    const auto count = static_cast<int>(min_of(to.shape[3] - first, kEach));
    float values[kEach];
    Strided{from.offset(row.batch, row.token, head, first), from.strides[3], copies ? count : 0}
        .load(from, values);
    Strided{row.in(to) + first * to.strides[3], to.strides[3], count}.store(to, values);
  }
}

class QueryGroups {
 public:
  /// The call with one state for each query head, and the copies in the workspace.
  BackwardProblem separate;

  QueryGroups(const BackwardProblem& b, Arena& arena) : separate(b), given_(b) {
    const Index heads = b.forward.shape.query_heads;
    separate.forward.shape.key_heads = separate.forward.shape.value_heads = heads;
    // The gradients of the gates and the states are added up in f32.
    const auto place = [&](const auto& own, auto& copy, Kind kind, bool summed) {
      if (!own) return;
      Dims shape = own.shape;
      shape[kind == Kind::states ? 1 : 2] = heads;
      copy = take_tensor(arena, shape, summed && kind != Kind::vectors ? DType::f32 : own.dtype);
    };
    for_each_input(separate,
                   [&](const View& own, View& copy, Kind kind) { place(own, copy, kind, false); });
    for_each_gradient(separate, [&](const View& own, MutableView& copy, Kind kind) {
      place(own, copy, kind, true);
    });
  }

  template <int kThreads = kReduceThreads>
  void launch_copies(const Queue& queue) const {
    for_each_input(separate, [&](const View& own, const View& copy, Kind kind) {
      if (own.size() == 0) return;
      const MutableView to = by_heads(writable(copy), kind);
      const bool scalars = to.shape[3] == 1;
      const Index threads =
          to.shape[0] * to.shape[1] * to.shape[2] * (scalars ? 1 : kLanesPerVector);
      launch(queue,
             scalars ? repeat_heads_kernel<kThreads, 1>
                     : repeat_heads_kernel<kThreads, kLanesPerVector>,
             {ceil_div(threads, kThreads), kThreads}, given_.forward, by_heads(own, kind), to,
             &own == &given_.given.final_state);
    });
  }

  template <class Real = float>
  void launch_sums(const Queue& queue) const {
    for_each_gradient(separate, [&](const MutableView& own, const MutableView& copy, Kind kind) {
      launch_reduce_heads<Real>(queue, given_.forward, by_heads(copy, kind), by_heads(own, kind));
    });
  }

 private:
  enum class Kind : std::uint8_t { vectors, gates, states };

  /// With four axes, of which the third has the heads.
  template <class Void>
  static BasicView<Void> by_heads(const BasicView<Void>& tensor, Kind kind) {
    if (tensor.rank() != 3) return kind == Kind::states ? tensor.transposed(1, 2) : tensor;
    const Dims &s = tensor.shape, &steps = tensor.strides;
    return {tensor.data,
            tensor.dtype,
            {s[0], s[1], s[2], 1},
            {steps[0], steps[1], steps[2], 1},
            tensor.device};
  }

  /// Calls `visit(the caller's tensor, its place in copies, kind)`.
  template <class Copies, class Visit>
  void for_each_input(Copies& copies, Visit visit) const {
    for (const auto field : {&Problem::k, &Problem::v, &Problem::x}) {
      visit(given_.forward.*field, copies.forward.*field, Kind::vectors);
    }
    for (const auto field : {&Problem::log_decay, &Problem::beta, &Problem::lambda}) {
      visit((given_.forward.*field).values, (copies.forward.*field).values, Kind::gates);
    }
    visit(given_.forward.initial, copies.forward.initial, Kind::states);
    visit(given_.given.final_state, copies.given.final_state, Kind::states);
  }
  template <class Copies, class Visit>
  void for_each_gradient(Copies& copies, Visit visit) const {
    using Wanted = InputGradients;
    for (const auto field : {&Wanted::k, &Wanted::v, &Wanted::x}) {
      visit(given_.wanted.*field, copies.wanted.*field, Kind::vectors);
    }
    // `launch_reduce_gates` adds up those of the gates that have one number for a head.
    if (given_.forward.decay == Decay::per_key)
      visit(given_.wanted.log_decay, copies.wanted.log_decay, Kind::gates);
    visit(given_.wanted.initial_state, copies.wanted.initial_state, Kind::states);
  }

  const BackwardProblem& given_;
};

}  // namespace qdelta::detail::gpu
