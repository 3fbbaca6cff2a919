// The backward pass on tensor cores: its workspace, and the order of its kernels.
#pragma once

#include <optional>

#include "qdelta/cuda/backward/fused_epilogue.cuh"
#include "qdelta/cuda/backward/scans.cuh"
#include "qdelta/cuda/backward/store_products.cuh"

namespace qdelta::detail::gpu {

/// Everything in it is known before the first launch.
struct BackwardPlan {
  Scans scans{};
  MutableView d_q, d_k;  ///< with aligned rows; for the fused epilogue only
  GatePartials gates;
  std::optional<UnfusedPlan<float>> unfused;

  BackwardPlan(const Queue& queue, const BackwardProblem& b, bool fused, Arena& arena) {
    const Shape& s = b.forward.shape;
    const DType type = b.forward.v.dtype;
    // The kernels always read dO and write dq, dk and dv, whether or not the caller has them.
    const auto space = [&]<class Void>(const BasicView<Void>& given, const Dims& shape) {
      return given ? aligned(b.forward, given, arena)
                   : BasicView<Void>(take_tensor(arena, shape, type));
    };
    auto& [replay, reverse] = scans;
    replay.p = with_aligned_rows(b.forward, arena);
    replay.p.out = take_tensor(arena, s.output(), type);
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

    if (!fused) {
      unfused.emplace(b, replay.plan.chunks, arena);
      return;
    }
    d_q = space(b.wanted.q, b.forward.q.shape);
    d_k = space(b.wanted.k, b.forward.k.shape);
    gates = GatePartials::take(arena, s, key_tiles(), DType::f32);
  }

  [[nodiscard]] Index key_tiles() const { return ceil_div(scans.replay.p.shape.key_dim, kKeyTile); }

  [[nodiscard]] ScanResults scanned(const Queue& queue) const {
    const auto& [replay, reverse] = scans;
    const Shape& s = replay.p.shape;
    const Index groups = unfused ? s.value_heads : s.key_heads;
    return {.d_out = with_tensor_map(queue, replay.p, reverse.p.v),
            .d_v = with_tensor_map(queue, replay.p, View(reverse.p.out)),
            .u = with_tensor_map(queue, replay.p, View(replay.p.out)),
            .replay = replay.plan,
            .reverse = reverse.plan,
            .groups = static_cast<unsigned>(groups),
            .members = static_cast<unsigned>(s.value_heads / groups),
            .key_tiles = static_cast<unsigned>(key_tiles())};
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
  const FusedResults fused{with_tensor_map(queue, p, p.q),
                           with_tensor_map(queue, p, p.k),
                           with_tensor_map(queue, p, plan.d_q),
                           with_tensor_map(queue, p, plan.d_k),
                           plan.gates,
                           p.l2norm && plan.key_tiles() == 1};
  launch_products<T, FusedEpilogue<T>>(queue, p, plan.scanned(queue), fused);
  launch_reduce_heads<float>(queue, p, plan.d_q, b.wanted.q, fused.undoes_l2norm ? View{} : p.q);
  launch_reduce_heads<float>(queue, p, plan.d_k, b.wanted.k, fused.undoes_l2norm ? View{} : p.k);
  launch_reduce_gates<float>(queue, b, fused.gates);
}

}  // namespace qdelta::detail::gpu
