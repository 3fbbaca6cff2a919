// The reduction over heads: from each head's part of a gradient to the caller's tensors, of any
// type and strides. Sums run in a fixed order, so they repeat bit for bit.
#pragma once

#include "qdelta/cuda/arch/launch.cuh"
#include "qdelta/cuda/common/sequences.cuh"
#include "qdelta/cuda/common/strided.cuh"

namespace qdelta::detail::gpu {

inline constexpr int kReduceThreads = 256;
inline constexpr int kLanesPerVector = 8;

/// A token and head of a [B, T, H, …] tensor, from its number.
struct Row {
  Index batch, token, head;

  QDELTA_DEVICE Row(const Dims& shape, Index number)
      : batch(number / shape[2] / shape[1]),
        token(number / shape[2] % shape[1]),
        head(number % shape[2]) {}

  [[nodiscard]] QDELTA_DEVICE Index in(const View& tensor) const {
    return tensor.offset(batch, token, head);
  }

  /// Calls `visit(offset)` for the same token in each head of `partials` that this head serves.
  template <class Visit>
  QDELTA_DEVICE void for_each_partial(const View& partials, Index heads, HeadMap map,
                                      Visit visit) const {
    const int members = static_cast<unsigned>(partials.shape[2]) / static_cast<unsigned>(heads);
    const bool tiled = map == HeadMap::tiled;
    Index at = partials.offset(batch, token, tiled ? head : head * members);
    for (int m = 0; m < members; ++m, at += (tiled ? heads : 1) * partials.strides[2]) visit(at);
  }
};

/// The gradients of a head's g, β and λ, as [B, T, H, parts], where the parts are still to be
/// added.
struct GatePartials {
  MutableView gates[3];

  static GatePartials take(Arena& arena, const Shape& s, Index parts, DType type) {
    GatePartials partials;
    for (MutableView& gate : partials.gates) {
      gate = take_tensor(arena, {s.batch, s.tokens, s.output_heads(), parts}, type);
    }
    return partials;
  }

  static GatePartials wanted_by(const BackwardProblem& b) {
    return {{b.forward.decay == Decay::per_head ? b.wanted.log_decay : MutableView{}, b.wanted.beta,
             b.wanted.lambda}};
  }

  /// Where there is nothing to add or convert, a caller's tensor takes the place of the parts.
  void write_through(const GatePartials& wanted) {
    for (int i = 0; i < 3; ++i) {
      const MutableView& to = wanted.gates[i];
      MutableView& parts = gates[i];
      if (parts.shape[3] == 1 && to.dtype == parts.dtype && to.shape == parts.shape.without(3) &&
          to.strides == parts.strides.without(3)) {
        parts.data = to.data;
      }
    }
  }

  template <class... Indices>
  [[nodiscard]] QDELTA_DEVICE Index offset(Indices... index) const {
    return gates[0].offset(index...);
  }

  template <class Real>
  QDELTA_DEVICE void put(Index at, const Real (&values)[3]) const {
#pragma unroll
    for (int i = 0; i < 3; ++i) static_cast<Real*>(gates[i].data)[at] = values[i];
  }
};

template <class Real>
__global__ void __launch_bounds__(kReduceThreads)
    reduce_gates_kernel(const __grid_constant__ GatePartials from,
                        const __grid_constant__ GatePartials to, HeadMap map) {
  ptx::wait_for_previous_grid();
  const View partials = from.gates[blockIdx.y];
  const MutableView& gate = to.gates[blockIdx.y];
  const Index number = Index{blockIdx.x} * kReduceThreads + threadIdx.x;
  if (!gate || number >= gate.shape[0] * gate.shape[1] * gate.shape[2]) return;
  const Row row(gate.shape, number);
  Real sum = 0;
  row.for_each_partial(partials, gate.shape[2], map, [&](Index at) {
    for (int part = 0; part < partials.shape[3]; ++part) {
      sum += static_cast<const Real*>(partials.data)[at + part];
    }
  });
  gate.set(sum, row.batch, row.token, row.head);
}

template <class Real>
void launch_reduce_gates(const Queue& queue, const BackwardProblem& b,
                         const GatePartials& partials) {
  const Problem& p = b.forward;
  GatePartials wanted = GatePartials::wanted_by(b);
  for (int i = 0; i < 3; ++i) {
    if (wanted.gates[i].data == partials.gates[i].data) wanted.gates[i] = {};
  }
  if (!wanted.gates[0] && !wanted.gates[1] && !wanted.gates[2]) return;
  const Index most = p.shape.batch * p.shape.tokens * p.shape.value_heads;
  const Grid grid{.blocks = ceil_div(most, kReduceThreads), .threads = kReduceThreads, .rows = 3};
  launch(queue, reduce_gates_kernel<Real>, grid, partials, wanted, p.head_map);
}

/// If `normalised` is given, it is the vector a before L2 normalisation, and the sum loses its
/// radial part: da −= a (a·da) / (Σa² + ε). `to` may be `partials` itself.
template <class Real>
__global__ void __launch_bounds__(kReduceThreads, sizeof(Real) == 4 ? 3 : 1)
    reduce_heads_kernel(View partials, MutableView to, View normalised, HeadMap map) {
  ptx::wait_for_previous_grid();
  const Index number = (Index{blockIdx.x} * kReduceThreads + threadIdx.x) / kLanesPerVector;
  if (number >= to.shape[0] * to.shape[1] * to.shape[2]) return;
  const Row row(to.shape, number);
  constexpr int kEach = 16;  // elements of a lane at a time
  constexpr int kSpan = kEach * kLanesPerVector;
  const auto part = [&](const View& tensor, Index at, Index first) {
    const Index own = first + threadIdx.x % kLanesPerVector * kEach;
    return Strided{at + own * tensor.strides[3], tensor.strides[3],
                   static_cast<int>(min_of(to.shape[3] - own, kEach))};
  };
  Real sum[kEach], input[kEach];
  const auto load = [&](Index first) {
    part(normalised, row.in(normalised), first).load(normalised, input);
    for (Real& total : sum) total = 0;
    row.for_each_partial(partials, to.shape[2], map, [&](Index at) {
      Real partial[kEach];
      part(partials, at, first).load(partials, partial);
      for (int i = 0; i < kEach; ++i) sum[i] += partial[i];
    });
  };
  Real radial = 0;
  const Index last = (to.shape[3] - 1) / kSpan * kSpan;
  if (normalised) {
    Real squares = 0;
    for (Index first = 0; first <= last; first += kSpan) {
      load(first);
      for (int i = 0; i < kEach; ++i) radial += input[i] * sum[i], squares += input[i] * input[i];
    }
    radial =
        warp_sum<kLanesPerVector>(radial) / (warp_sum<kLanesPerVector>(squares) + Real(kL2Epsilon));
  }
  for (Index first = last; first >= 0; first -= kSpan) {
    if (first < last || !normalised) load(first);
    for (int i = 0; i < kEach; ++i) sum[i] -= radial * input[i];
    part(to, row.in(to), first).store(to, sum);
  }
}

/// Does nothing if `to` is not wanted, or is finished already.
template <class Real>
void launch_reduce_heads(const Queue& queue, const Problem& p, const View& partials,
                         const MutableView& to, const View& input = {}) {
  const View normalised = p.l2norm ? input : View{};
  if (to.size() == 0 || (partials.data == to.data && !normalised)) return;
  const Index threads = to.shape[0] * to.shape[1] * to.shape[2] * kLanesPerVector;
  launch(queue, reduce_heads_kernel<Real>, {ceil_div(threads, kReduceThreads), kReduceThreads},
         partials, to, normalised, p.head_map);
}

/// Tokens before the first packed sequence or after the last have no effect, so no gradient.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    clear_outside_kernel(const __grid_constant__ BackwardProblem b) {
  ptx::wait_for_previous_grid();
  const Problem& p = b.forward;
  const Index count = p.shape.sequences;
  const Index begin = count > 0 ? p.sequence(0).begin : 0;
  const Index end = count > 0 ? max_of(begin, p.sequence(count - 1).end) : 0;
  const InputGradients& w = b.wanted;
  for (Index outside = blockIdx.x; outside < p.shape.tokens - (end - begin); outside += gridDim.x) {
    const Index token = outside < begin ? outside : outside + end - begin;
    for (const MutableView* to : {&w.q, &w.k, &w.v, &w.log_decay, &w.beta, &w.lambda, &w.x}) {
      const Index width = to->rank() == 4 ? to->shape[3] : 1;
      for (Index i = threadIdx.x; *to && i < to->shape[2] * width; i += kThreads) {
        to->set(0.0F, 0, token, i / width, i % width);
      }
    }
  }
}

template <int kThreads = kReduceThreads>
void launch_clear_outside(const Queue& queue, const BackwardProblem& b) {
  if (!b.forward.cu_seqlens) return;
  launch(queue, clear_outside_kernel<kThreads>, {queue.gpu.multiprocessors, kThreads}, b);
}

}  // namespace qdelta::detail::gpu
