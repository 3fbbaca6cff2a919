// Which kernels take a call, and why. A function whose name ends in `obstacle` returns what keeps a
// call off one kernel, or null if nothing does.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <limits>

#include "qdelta/core/explain.hpp"
#include "qdelta/core/overlap.hpp"
#include "qdelta/cuda/backward/epilogue_producers.cuh"
#include "qdelta/cuda/backward/linear_stage.cuh"
#include "qdelta/cuda/backward/per_key_producer.cuh"
#include "qdelta/cuda/backward/query_groups.cuh"
#include "qdelta/cuda/chunk/passes.cuh"
#include "qdelta/cuda/chunk/precise_scan.cuh"
#include "qdelta/cuda/common/repack.cuh"
#include "qdelta/cuda/recurrent/decode_call.cuh"
#include "qdelta/cuda/recurrent/step.cuh"

namespace qdelta::detail::gpu {

struct Requirement {
  bool met;
  const char* otherwise;
};

inline const char* first_unmet(std::initializer_list<Requirement> requirements) {
  const auto* unmet = std::ranges::find(requirements, false, &Requirement::met);
  return unmet != requirements.end() ? unmet->otherwise : nullptr;
}

/// The tensor cores and the fast token loops know 16 and 32 bits alone.
template <class AnyProblem>
bool has_f64_tensor(const AnyProblem& problem) {
  bool wide = false;
  for_each_view(problem, [&](const View& tensor) { wide |= tensor && tensor.dtype == DType::f64; });
  return wide;
}
inline Requirement without_f64(const Problem& p) {
  return {p.options.precision != Precision::f64 && !has_f64_tensor(p), "the call is in f64"};
}

/// Whether v has 16 bits, and those of `others` that are given have its type.
inline bool have_16_bits(const Problem& p, std::initializer_list<View> others) {
  return size_of(p.v.dtype) == 2 && std::ranges::all_of(others, [&](const View& tensor) {
           return !tensor || tensor.dtype == p.v.dtype;
         });
}

/// What both chunked kernels need, where `stages()` of a pipeline fit.
template <class Stages>
const char* chunk_obstacle(const Problem& p, Stages stages) {
  const Shape& s = p.shape;
  return first_unmet({
      {s.key_dim <= kMaxKeys, "K is above 256"},
      {s.batch * s.tokens < (std::numeric_limits<int>::max)(), "the call has 2^31 tokens or more"},
      {s.key_dim > kMaxKeys || stages() > 0, "a chunk does not fit this GPU's shared memory"},
      {!p.snapshots || p.snapshot_every >= kShortestChunked,
       "snapshots are fewer than 16 tokens apart"},
  });
}

inline const char* precise_obstacle(const Gpu& gpu, const Problem& p) {
  const auto pipeline =
      p.options.precision == Precision::f64 ? precise_pipeline<double> : precise_pipeline<float>;
  return chunk_obstacle(p, [&] { return pipeline(gpu, p.shape).stages; });
}

/// Tensor cores round their operands to 16 bits, so they take only a call whose vectors and results
/// are rounded that far anyway.
inline const char* tensor_core_obstacle(const Gpu& gpu, const Problem& p) {
  const char* obstacle = first_unmet({
      without_f64(p),
      {have_16_bits(p, {p.q, p.k, p.x, p.out}),
       "q, k, v, x and the output are not all bf16 or all fp16"},
      {p.shape.key_dim % 8 == 0 && p.shape.value_dim % 8 == 0, "K or V is not a multiple of 8"},
  });
  return obstacle != nullptr ? obstacle
                             : chunk_obstacle(p, [&] { return scan_pipeline(gpu, p, 1).stages; });
}

inline const char* step_obstacle(const Problem& p) {
  const Shape& s = p.shape;
  return first_unmet({
      without_f64(p),
      {s.key_dim <= kMaxKeys, "K is above 256"},
      {s.key_dim % 4 == 0 && s.value_dim % 4 == 0, "K or V is not a multiple of 4"},
      {step_warps(p) < (std::numeric_limits<int>::max)(),
       "the call has 2^31 groups of columns or more"},
      {has_aligned_vectors(p.initial) && has_aligned_vectors(p.final) &&
           has_aligned_vectors(p.snapshots),
       "a state is not contiguous along K or V, and aligned to 4 elements"},
  });
}

inline const char* decode_obstacle(const Problem& p) {
  const Shape& s = p.shape;
  const auto compact = [](const View& v) {
    return v.size() == 0 || byte_range(v).length < Index{1} << 31;
  };
  const auto all = [](std::initializer_list<View> views, auto holds) {
    return std::ranges::all_of(views, holds);
  };
  const Gate& g = p.log_decay;
  return first_unmet({
      {have_16_bits(p, {p.q, p.k, p.out}), "q, k, v and the output are not all bf16 or all fp16"},
      {all({p.initial, p.final},
           [&](const View& v) { return !v || v.dtype == DType::f32 || v.dtype == p.v.dtype; }),
       "a state is neither f32 nor of the type of v"},
      {!p.initial || !p.final || p.initial.dtype == p.final.dtype,
       "the initial and the final state have different types"},
      {s.key_dim <= kMaxDecodeKeys, "K is above 128"},
      {s.value_dim % kWarpColumns == 0, "V is not a multiple of 16"},
      {s.query_heads == s.key_heads, "q and k have different numbers of heads"},
      {!p.x, "x is given"},
      {!p.snapshots, "the call takes snapshots"},
      {all({p.q, p.k, p.v, p.out},
           [](const View& v) { return v.strides[3] == 1 && has_aligned_vectors(v); }),
       "the rows of q, k, v or the output are not contiguous and aligned to 4 elements"},
      {p.decay != Decay::per_key || g.values.strides[3] == 1,
       "the decay is not contiguous along K"},
      {!p.initial || !p.final || keys_are_contiguous(p.initial) == keys_are_contiguous(p.final),
       "the initial and the final state are contiguous along different axes"},
      {s.value_heads < 1 << 15 && sequences_with_padding(p) < 1 << 16,
       "the call has 32,768 heads or 65,535 sequences, or more"},
      {all({p.q, p.k, p.v, p.out, g.values, g.a_log, g.dt_bias, p.beta.values, p.lambda.values},
           compact) &&
           all({p.initial, p.final},
               [&](const View& v) { return v.size() == 0 || compact(v.slice(0, 0, 1)); }) &&
           s.tokens < (std::numeric_limits<int>::max)(),
       "a tensor spans 2 GiB or more"},
  });
}

/// For a call that the decode kernel takes.
inline const char* decode_mma_obstacle(const Problem& p) {
  const auto aligned = [](const View& v) { return has_aligned_vectors(v, 16 / size_of(v.dtype)); };
  return first_unmet({
      {p.decay != Decay::per_key, "the decay is per key"},
      {p.shape.key_dim % 8 == 0, "K is not a multiple of 8"},
      {aligned(p.q) && aligned(p.k) && aligned(p.initial) && aligned(p.final),
       "q, k or a state is not aligned to 16 bytes"},
      {!p.options.batch_invariant, "batch_invariant is set"},
  });
}

/// From the slowest to the fastest.
enum class TokenLoop : std::uint8_t { general, step, decode, decode_mma };

struct TokenLoopChoice {
  TokenLoop loop;
  const char* obstacle;  ///< of the next faster one, if that would suit the call
};

/// With `several_tokens` in a sequence, reading the state for all of them at once pays.
inline TokenLoopChoice choose_token_loop(const Problem& p, bool several_tokens) {
  if (const char* obstacle = step_obstacle(p)) return {TokenLoop::general, obstacle};
  if (const char* obstacle = decode_obstacle(p)) return {TokenLoop::step, obstacle};
  if (!several_tokens) return {TokenLoop::decode, nullptr};
  const char* obstacle = decode_mma_obstacle(p);
  return {obstacle != nullptr ? TokenLoop::decode : TokenLoop::decode_mma, obstacle};
}

inline const char* or_empty(const char* text) { return text != nullptr ? text : ""; }

enum class ChunkKernel : std::uint8_t { none, precise, tensor_cores, linear_scans };

/// A chunked forward pass ends with a token loop too, for the sequences that it leaves.
struct ForwardChoice : KernelChoice {
  ChunkKernel chunks;
  Index shortest_chunked;
  TokenLoop loop;
};

inline ForwardChoice choose_kernel(const Queue& queue, const Problem& p) {
  const Shape& s = p.shape;
  const Method method = p.options.method;
  const Index shortest = method == Method::chunked ? 1 : kShortestChunked;
  // The host cannot see the lengths of packed sequences. With `commit`, the average has to do.
  const Index longest = p.commit && p.cu_seqlens ? s.tokens / max_of(s.sequences, 1) : s.tokens;
  const bool wanted = method != Method::recurrent && s.sequences > 0 &&
                      (method == Method::chunked ? s.tokens : longest) >= shortest;
  const char* obstacle = wanted ? tensor_core_obstacle(queue.gpu, p) : nullptr;
  const bool mixed = p.commit || (p.cu_seqlens && method != Method::chunked);
  if (wanted && obstacle == nullptr) {
    Arena count;
    const Problem read = with_aligned_rows(p, count, takes_fused_scan(queue, p));
    const bool pays = fusing_pays(queue, read);  // it may do so only once they are copied
    const char* unfused = pays ? fused_scan_obstacle(queue.gpu, read) : nullptr;
    const bool fused = pays && unfused == nullptr;
    const bool copies = count.used() > 0;
    return {{.kernel = fused                      ? "chunked-fused"
                       : queue.architecture.wgmma ? "chunked-wgmma"
                                                  : "chunked-mma",
             .method = mixed ? Method::automatic : Method::chunked,
             .reason = copies ? "16-bit vectors suit the tensor cores, once those whose rows are "
                                "not contiguous and aligned to 16 bytes are copied"
                              : "16-bit vectors suit the tensor cores",
             .obstacle = or_empty(unfused)},
            ChunkKernel::tensor_cores,
            shortest,
            choose_token_loop(read, false).loop};
  }
  const char* of_precise = wanted ? precise_obstacle(queue.gpu, p) : nullptr;
  if (wanted && of_precise == nullptr) {
    return {{.kernel = "chunked-precise",
             .method = mixed ? Method::automatic : Method::chunked,
             .reason = "chunks are computed with the precision of f32 or f64",
             .obstacle = obstacle},
            ChunkKernel::precise,
            shortest,
            choose_token_loop(p, false).loop};
  }
  const auto [loop, loop_obstacle] = choose_token_loop(p, s.batch * s.tokens > s.sequences);
  constexpr const char* kNames[] = {"general", "step", "decode", "decode-mma"};
  const char* reason = method == Method::recurrent ? "the method is recurrent"
                                                   : "sequences are shorter than 16 tokens";
  return {{.kernel = kNames[static_cast<int>(loop)],
           .method = Method::recurrent,
           .reason = wanted ? "the chunked kernels do not take this call" : reason,
           .obstacle = wanted ? of_precise : or_empty(loop_obstacle)},
          ChunkKernel::none,
          shortest,
          loop};
}

struct EpilogueChoice {
  EpilogueKind kind;
  const char* obstacle;  ///< of the fastest one
};

inline EpilogueChoice choose_epilogue(const Gpu& gpu, const Problem& p) {
  const auto fits = [&](int bytes) { return product_stages(gpu, bytes) > 0; };
  constexpr const char* kNoSpace = "the fused epilogue does not fit this GPU's shared memory";
  const char* obstacle = first_unmet({
      {p.decay != Decay::per_key, "the decay is per key"},
      {!p.x, "x is given"},
      {p.shape.query_heads == p.shape.key_heads, "q and k have different numbers of heads"},
      {fits(sizeof(EpilogueStorage)), kNoSpace},
  });
  if (obstacle == nullptr) return {EpilogueKind::per_head, nullptr};
  if (fits(PerKeyStorage::bytes(p))) return {EpilogueKind::per_key, obstacle};
  return {EpilogueKind::unfused, kNoSpace};
}

/// Whether a backward pass on tensor cores takes the kernel for linear attention. That has no
/// segments, so it needs enough states. Packed sequences may be very unequal, so only three count.
inline bool takes_linear_scans(const Queue& queue, const Problem& p) {
  const Shape& s = p.shape;
  const Index states = min_of(s.sequences, 3 * s.batch) * s.value_heads;
  const bool fills = states * kMultiprocessorsPerLinearState >= queue.gpu.multiprocessors;
  return queue.architecture.wgmma && p.x_kind == XKind::none && p.decay != Decay::per_key &&
         !p.beta && !p.l2norm && max_of(s.key_dim, s.value_dim) <= 2 * kPanel &&
         linear_pipeline(queue.gpu, s).stages > 0 && (fills || p.options.batch_invariant);
}

struct BackwardChoice : KernelChoice {
  ChunkKernel chunks;
  EpilogueKind epilogue = EpilogueKind::unfused;
  bool separates_queries = false;  ///< with `QueryGroups`
};

inline BackwardChoice choose_kernel(const Queue& queue, const BackwardProblem& b) {
  const Problem& p = b.forward;
  const InputGradients& w = b.wanted;
  const bool empty = p.shape.sequences == 0 || p.shape.tokens == 0;
  if (const bool recurrent = p.options.method == Method::recurrent; recurrent || empty) {
    const char* reason = recurrent ? "the method is recurrent" : "the call has no tokens";
    return {{.kernel = "general", .method = Method::recurrent, .reason = reason},
            ChunkKernel::none};
  }
  const char* forward_obstacle = tensor_core_obstacle(queue.gpu, p);
  const char* obstacle = first_unmet({
      {forward_obstacle == nullptr, forward_obstacle},
      {have_16_bits(p, {b.given.out, w.q, w.k, w.v, w.x}),
       "the gradients of q, k, v, x and the output do not all have the type of v"},
      {!has_f64_tensor(b), "a gradient is in f64"},
  });
  if (obstacle == nullptr && p.query_group_size() > 1) {
    Arena count;
    BackwardChoice choice = choose_kernel(queue, QueryGroups(b, count).separate);
    choice.reason =
        "16-bit vectors suit the tensor cores, once each query head has a copy of its state";
    choice.separates_queries = true;
    return choice;
  }
  if (obstacle == nullptr && takes_linear_scans(queue, p)) {
    return {{.kernel = "chunked-wgmma-linear",
             .method = Method::chunked,
             .reason = "16-bit vectors suit the tensor cores, and nothing is erased"},
            ChunkKernel::linear_scans};
  }
  if (obstacle == nullptr) {
    const auto [epilogue, of_epilogue] = choose_epilogue(queue.gpu, p);
    constexpr const char* kNames[2][3] = {
        {"chunked-mma-unfused", "chunked-mma-per-key", "chunked-mma"},
        {"chunked-wgmma-unfused", "chunked-wgmma-per-key", "chunked-wgmma"}};
    return {{.kernel = kNames[queue.architecture.wgmma][static_cast<int>(epilogue)],
             .method = Method::chunked,
             .reason = "16-bit vectors suit the tensor cores",
             .obstacle = or_empty(of_epilogue)},
            ChunkKernel::tensor_cores,
            epilogue};
  }
  // With so few keys, the terms of a chunk cancel by more than f32 can spare.
  const bool cancels = p.shape.key_dim < 8 && p.options.precision != Precision::f64;
  if (const char* of_precise = cancels ? "K is below 8" : precise_obstacle(queue.gpu, p)) {
    return {{.kernel = "general",
             .method = Method::recurrent,
             .reason = "the chunked kernels do not take this call",
             .obstacle = of_precise},
            ChunkKernel::none};
  }
  return {{.kernel = "chunked-precise",
           .method = Method::chunked,
           .reason = "chunks are computed with the precision of f32 or f64",
           .obstacle = obstacle},
          ChunkKernel::precise};
}

}  // namespace qdelta::detail::gpu
