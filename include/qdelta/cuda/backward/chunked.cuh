// The backward pass on tensor cores: its workspace, and the order of its kernels.
#pragma once

#include <optional>

#include "qdelta/cuda/backward/fused_epilogue.cuh"
#include "qdelta/cuda/backward/per_key_epilogue.cuh"
#include "qdelta/cuda/backward/scans.cuh"
#include "qdelta/cuda/backward/store_products.cuh"

namespace qdelta::detail::gpu {

/// Everything in it is known before the first launch.
struct BackwardPlan {
  Scans scans{};
  EpilogueKind epilogue;
  Index groups;                    ///< of value heads, whose dq and dk an epilogue sums
  MutableView d_q, d_k, d_x, d_g;  ///< where a fused epilogue writes
  View g;                          ///< per-key decay, in f32 and with aligned rows
  GatePartials gates;
  std::optional<UnfusedPlan<float>> unfused;

  BackwardPlan(const Queue& queue, const BackwardProblem& b, EpilogueKind epilogue, Arena& arena)
      : epilogue(epilogue), groups(b.forward.shape.value_heads) {
    const Shape& s = b.forward.shape;
    const DType type = b.forward.v.dtype;
    // The kernels always read dO and write dq, dk and dv, whether or not the caller has them.
    const auto space = [&]<class Void>(const BasicView<Void>& given, const Dims& shape) {
      return given ? aligned(b.forward, given, arena)
                   : BasicView<Void>(take_tensor(arena, shape, type));
    };
    auto& [replay, reverse] = scans;
    replay.p = with_aligned_rows(b.forward, arena);
    // Unless the rule erases, U is V, and the replay writes nothing there.
    replay.p.out = replay.p.x_kind == XKind::none ? writable(replay.p.v)
                                                  : take_tensor(arena, s.output(), type);
    replay.plan = make_plan(queue, replay.p, arena, 0, 2);
    const Index chunk_heads = replay.plan.chunks.count * s.value_heads;
    replay.plan.scalars = arena.take<ChunkScalars>(chunk_heads);
    replay.plan.keeps_states = true;

    reverse = replay;
    reverse.p.v = space(b.given.out, s.output());
    reverse.p.out = space(b.wanted.v, s.output());
    reverse.p.initial = b.given.final_state;
    reverse.p.final = b.wanted.initial_state;
    reverse.plan.maps = take_maps(arena, s, reverse.plan);
    for (Plan* plan : {&replay.plan, &reverse.plan}) {
      plan->checkpoints =
          arena.take<std::byte>(chunk_heads * plan->value_panels * plan->key_panels * kPanelBytes);
    }

    if (epilogue == EpilogueKind::unfused) {
      unfused.emplace(b, replay.plan.chunks, arena);
      return;
    }
    if (epilogue == EpilogueKind::per_head) {
      const Index tasks = replay.plan.chunks.count * s.key_heads * key_tiles();
      const Index most = b.forward.options.batch_invariant ? 1 : queue.gpu.multiprocessors / tasks;
      groups = s.key_heads * plan_head_groups(s.value_heads / s.key_heads, most);
    }
    const Dims shape{s.batch, s.tokens, groups, s.key_dim};
    const auto of_each_group = [&](const MutableView& wanted) {
      return space(wanted.shape == shape ? wanted : MutableView{}, shape);
    };
    d_q = of_each_group(b.wanted.q);
    d_k = of_each_group(b.wanted.k);
    if (b.wanted.x) d_x = of_each_group(b.wanted.x);
    if (b.forward.decay == Decay::per_key) place_decay(b, arena);
    gates = GatePartials::take(arena, s, key_tiles(), DType::f32);
    gates.write_through(GatePartials::wanted_by(b));
  }

  /// g and its gradient stay where they are if the tile loader can move them. Else they share a
  /// copy.
  void place_decay(const BackwardProblem& b, Arena& arena) {
    const auto suits = [&](const View& tensor) {
      return !tensor ||
             (tensor.dtype == DType::f32 && !needs_repack(b.forward, as_16_bit_columns(tensor)));
    };
    g = b.forward.log_decay.values;
    d_g = b.wanted.log_decay;
    if (suits(g) && suits(d_g)) return;
    const MutableView copy = take_tensor(arena, g.shape, DType::f32);
    if (!suits(g)) g = copy;
    if (!suits(d_g)) d_g = copy;
  }

  [[nodiscard]] Index key_tiles() const { return ceil_div(scans.replay.p.shape.key_dim, kKeyTile); }

  [[nodiscard]] ScanResults scanned(const Queue& queue) const {
    const auto& [replay, reverse] = scans;
    const Shape& s = replay.p.shape;
    return {.d_out = with_tensor_map(queue, replay.p, reverse.p.v),
            .d_v = with_tensor_map(queue, replay.p, View(reverse.p.out)),
            .u = with_tensor_map(queue, replay.p, View(replay.p.out)),
            .replay = replay.plan,
            .reverse = reverse.plan,
            .groups = static_cast<unsigned>(groups),
            .members = static_cast<unsigned>(s.value_heads / groups),
            .key_tiles = static_cast<unsigned>(key_tiles()),
            .tasks = static_cast<unsigned>(replay.plan.chunks.count * groups * key_tiles())};
  }
};

template <class T>
void launch_backward(const Queue& queue, const BackwardProblem& b, const BackwardPlan& plan) {
  const auto& [replay, reverse] = plan.scans;
  const Problem& p = replay.p;
  launch_alignment(queue, b.forward, p);
  launch_repack(queue, b.given.out, reverse.p.v);
  if (!b.given.out) clear(writable(reverse.p.v), queue.stream);
  launch_chunk_indices(queue, p, 0, replay.plan.chunks, replay.plan.segments);
  launch_first_pass<T>(queue, p, replay.plan);
  launch_scans<T>(queue, plan.scans);
  launch_repack(queue, reverse.p.out, b.wanted.v);
  if (plan.unfused) {
    launch_products<T, StoreProducts>(queue, p, plan.scanned(queue), plan.unfused->products);
    return launch_unfused_epilogue(queue, b, *plan.unfused);
  }
  const bool erases = p.x_kind != XKind::none;
  const bool undoes_l2norm = p.l2norm && plan.key_tiles() == 1;
  if (plan.epilogue == EpilogueKind::per_head) {
    (erases ? launch_products<T, FusedEpilogue<T, true>>
            : launch_products<T, FusedEpilogue<T, false>>)(queue, p, plan.scanned(queue),
                                                           {with_tensor_map(queue, p, p.q),
                                                            with_tensor_map(queue, p, p.k),
                                                            with_tensor_map(queue, p, plan.d_q),
                                                            with_tensor_map(queue, p, plan.d_k),
                                                            plan.gates, undoes_l2norm});
  } else {
    if (plan.g) launch_reduce_heads<float>(queue, p, p.log_decay.values, writable(plan.g));
    const auto both = [&](const View& input, const MutableView& gradient) {
      return WithGradient{with_tensor_map(queue, p, input), with_tensor_map(queue, p, gradient)};
    };
    (erases
         ? launch_products<T, PerKeyEpilogue<T, true>>
         : launch_products<T, PerKeyEpilogue<T, false>>)(queue, p, plan.scanned(queue),
                                                         {both(p.q, plan.d_q), both(p.k, plan.d_k),
                                                          both(p.x, plan.d_x),
                                                          both(as_16_bit_columns(plan.g),
                                                               as_16_bit_columns(plan.d_g)),
                                                          plan.gates, undoes_l2norm});
  }
  launch_reduce_heads<float>(queue, p, plan.d_q, b.wanted.q, undoes_l2norm ? View{} : p.q);
  launch_reduce_heads<float>(queue, p, plan.d_k, b.wanted.k, undoes_l2norm ? View{} : p.k);
  launch_reduce_heads<float>(queue, p, plan.d_x, b.wanted.x);
  if (plan.d_g) launch_reduce_heads<float>(queue, p, plan.d_g, b.wanted.log_decay);
  launch_reduce_gates<float>(queue, b, plan.gates);
}

}  // namespace qdelta::detail::gpu
