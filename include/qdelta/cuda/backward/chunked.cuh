// Which backward passes the tensor cores take, their workspace, and the order of their kernels.
#pragma once

#include <optional>

#include "qdelta/cuda/backward/dump.cuh"
#include "qdelta/cuda/backward/fold.cuh"
#include "qdelta/cuda/backward/sweeps.cuh"

namespace qdelta::detail::gpu {

inline bool can_chunk(const Gpu& gpu, const BackwardProblem& b) {
  const Problem& p = b.forward;
  const InputGradients& w = b.wanted;
  const bool wide = is_f64(b.given.final_state) || is_f64(w.initial_state);
  return suits_tensor_cores(gpu, p, {b.given.out, w.q, w.k, w.v, w.x}) && !wide &&
         p.shape.tokens > 0 && p.query_group_size() == 1;
}

/// Everything in it is known before the first launch.
struct BackwardPlan {
  Sweeps sweeps{};
  MutableView d_q, d_k;  ///< with aligned rows, and absent if the products are spread
  GateShares gates;
  std::optional<Spread<float>> spread;

  BackwardPlan(const Queue& queue, const BackwardProblem& b, Arena& arena) {
    const Shape& s = b.forward.shape;
    const DType type = b.forward.v.dtype;
    // The kernels always read dO and write dq, dk and dv, whether or not the caller has them.
    const auto room = [&]<class Void>(const BasicView<Void>& given, const Dims& shape) {
      return given ? aligned(given, arena) : BasicView<Void>(take_tensor(arena, shape, type));
    };
    auto& [replay, reverse] = sweeps;
    replay.p = with_aligned_rows(b.forward, arena);
    replay.p.out = take_tensor(arena, s.output(), type);
    replay.plan = make_plan(queue, replay.p, arena, 0, 2);
    const Index records = replay.plan.chunks.count * s.value_heads;
    replay.plan.factors = arena.take<Factors>(records);
    replay.plan.keeps_states = true;

    reverse = replay;
    reverse.p.v = room(b.given.out, s.output());
    reverse.p.out = room(b.wanted.v, s.output());
    reverse.p.initial = b.given.final_state;
    reverse.p.final = b.wanted.initial_state;
    reverse.plan.maps = take_maps(arena, s, reverse.plan);
    for (Plan* plan : {&replay.plan, &reverse.plan}) {
      plan->checkpoints =
          arena.take<std::byte>(records * plan->value_panels * plan->key_panels * kPanelBytes);
    }

    if (!can_fold(queue.gpu, b.forward)) {
      spread.emplace(b, replay.plan.chunks, arena);
      return;
    }
    d_q = room(b.wanted.q, b.forward.q.shape);
    d_k = room(b.wanted.k, b.forward.k.shape);
    gates = GateShares::take(arena, s, slabs(), DType::f32);
  }

  [[nodiscard]] Index slabs() const { return ceil_div(sweeps.replay.p.shape.key_dim, kSlabKeys); }

  [[nodiscard]] Tape tape(const Queue& queue) const {
    const auto& [replay, reverse] = sweeps;
    const Shape& s = replay.p.shape;
    const Index groups = spread ? s.value_heads : s.key_heads;
    return {.d_out = mapped(queue, replay.p, reverse.p.v),
            .d_v = mapped(queue, replay.p, View(reverse.p.out)),
            .u = mapped(queue, replay.p, View(replay.p.out)),
            .replay = replay.plan,
            .reverse = reverse.plan,
            .groups = static_cast<unsigned>(groups),
            .members = static_cast<unsigned>(s.value_heads / groups),
            .slabs = static_cast<unsigned>(slabs())};
  }

 private:
  static bool can_fold(const Gpu& gpu, const Problem& p) {
    return p.decay != Decay::per_key && !p.x && p.shape.query_heads == p.shape.key_heads &&
           products_ring(gpu, sizeof(Bench)).stages > 0;
  }
};

template <class T>
void launch_backward(const Queue& queue, const BackwardProblem& b, const BackwardPlan& plan) {
  const auto& [replay, reverse] = plan.sweeps;
  const Problem& p = replay.p;
  launch_alignment(queue, b.forward, p);
  launch_repack(queue, b.given.out, reverse.p.v);
  if (!b.given.out) clear(writable(reverse.p.v), queue.stream);
  launch_list(queue, p, 0, replay.plan.chunks, replay.plan.segments);
  launch_first_pass<T>(queue, p, replay.plan);
  launch_sweeps<T>(queue, plan.sweeps);
  launch_repack(queue, reverse.p.out, b.wanted.v);
  if (plan.spread) {
    launch_products<T, Dump>(queue, p, plan.tape(queue), plan.spread->products);
    return launch_spread(queue, b, *plan.spread);
  }
  const Folded folded{mapped(queue, p, p.q),
                      mapped(queue, p, p.k),
                      mapped(queue, p, plan.d_q),
                      mapped(queue, p, plan.d_k),
                      plan.gates,
                      p.l2norm && plan.slabs() == 1};
  launch_products<T, Fold<T>>(queue, p, plan.tape(queue), folded);
  launch_gather<float>(queue, p, plan.d_q, b.wanted.q, folded.projects ? View{} : p.q);
  launch_gather<float>(queue, p, plan.d_k, b.wanted.k, folded.projects ? View{} : p.k);
  launch_gather_gates<float>(queue, b, folded.gates);
}

}  // namespace qdelta::detail::gpu
