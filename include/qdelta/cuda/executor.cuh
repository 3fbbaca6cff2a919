// The CUDA backend in one include.
#pragma once

#include <optional>

#include "qdelta/core/forward.hpp"
#include "qdelta/cuda/chunked.cuh"
#include "qdelta/cuda/decode.cuh"
#include "qdelta/cuda/general.cuh"
#include "qdelta/cuda/step.cuh"

namespace qdelta {
namespace detail::gpu {

/// Whether a call has anything to do with f64. The fast kernels know 16 and 32 bits alone.
inline bool involves_f64(const Problem& p) {
  bool wide = p.options.precision == Precision::f64;
  const auto admit = [&](const auto&... tensors) {
    wide = (wide || ... || (tensors && tensors.dtype == DType::f64));
  };
  admit(p.q, p.k, p.v, p.x, p.initial, p.final, p.snapshots, p.out);
  for (const Gate* gate : {&p.log_decay, &p.beta, &p.lambda}) {
    admit(gate->values, gate->a_log, gate->dt_bias);
  }
  return wide;
}

/// The kernels that a call takes, and their parts of the workspace.
class Schedule {
 public:
  Schedule(const Queue& queue, const Problem& given, Arena& arena)
      : queue_(queue), given_(given), general_(involves_f64(given) || !can_step(given)) {
    if (!involves_f64(given) && can_chunk(queue.gpu, given)) {
      const Problem aligned = with_aligned_rows(given, arena);
      chunked_ = {aligned, make_plan(queue, aligned, arena)};
    }
    if (general_) {
      scratch_ = arena.take<double>(general_blocks(queue.gpu, given.shape) * given.shape.key_dim);
    }
  }

  void launch() const {
    if (!chunked_) return launch_token_loop(given_, {});
    const auto& [p, plan] = *chunked_;
    launch_alignment(queue_, given_, p);
    const bool half = p.v.dtype == DType::f16;
    (half ? launch_chunked<__half> : launch_chunked<__nv_bfloat16>)(queue_, p, plan);
    launch_token_loop(p, plan.division);
    if (p.out.data != given_.out.data) launch_repack(queue_, p.out, given_.out);
  }

 private:
  struct Chunked {
    Problem aligned;
    Plan plan;
  };

  void launch_token_loop(const Problem& p, const Division& division) const {
    if (!general_ && can_decode(p)) {
      const bool half = p.v.dtype == DType::f16;
      return (half ? launch_decode<__half> : launch_decode<__nv_bfloat16>)(queue_, p, division);
    }
    if (!general_) return launch_step(queue_, p, division);
    const bool wide = p.options.precision == Precision::f64;
    (wide ? launch_general<double> : launch_general<float>)(queue_, p, division, scratch_);
  }

  const Queue& queue_;
  const Problem& given_;
  bool general_;
  std::optional<Chunked> chunked_;
  double* scratch_ = nullptr;
};

}  // namespace detail::gpu

/// Runs calls on views of device memory, in the order of a stream. A call queues kernels and
/// returns: it never waits, and allocates only if it needs more workspace than any before it.
/// Throws `CudaError` if there is no suitable GPU, or if CUDA reports a failure.
class Cuda {
 public:
  static constexpr Device device = Device::cuda;

  /// On the current GPU.
  explicit Cuda(cudaStream_t stream = nullptr) : Cuda(stream, detail::gpu::current_ordinal()) {}
  Cuda(cudaStream_t stream, int ordinal) : queue_(detail::gpu::open_queue(ordinal, stream)) {}

  /// Grows the workspace to what `forward` needs for these arguments. Nothing is read or written.
  void reserve(const Inputs& in, const States& states, const MutableView& out,
               const Options& options = {}) {
    reserve(detail::validate(in, states, out, options, device));
  }

  [[nodiscard]] std::size_t workspace_bytes() const {
    return static_cast<std::size_t>(workspace_.bytes());
  }

  void reserve(const detail::Problem& problem) {
    const detail::gpu::CurrentGpu current(queue_.gpu.ordinal);
    workspace_for(problem);
  }

  void run(const detail::Problem& problem) {
    const detail::gpu::CurrentGpu current(queue_.gpu.ordinal);
    detail::gpu::Arena arena(workspace_for(problem));
    detail::gpu::Schedule(queue_, problem, arena).launch();
  }

 private:
  std::byte* workspace_for(const detail::Problem& problem) {
    detail::gpu::Arena count;
    detail::gpu::Schedule(queue_, problem, count);
    return workspace_.reserve(count.used(), queue_.stream);
  }

  detail::gpu::Queue queue_;
  detail::gpu::Workspace workspace_;
};

}  // namespace qdelta
