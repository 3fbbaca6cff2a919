// The calls that are timed.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "qdelta/check/generate.hpp"
#include "qdelta/core/explain.hpp"

namespace qdelta::bench {

/// Whose threads run a call: ours, or a host's, through the hook or as thread i of n.
enum class Threads : std::uint8_t { own, host_hook, host_share };

struct Workload {
  std::string name{};  ///< such as "prefill/bf16/1x2048/16:32/128x128"
  Recipe recipe{};
  Options options{};
  bool time_innermost = false;  ///< q, k and v strided as transformers passes them
  bool denormal = false;        ///< v and the state hold denormal numbers
  bool backward = false;        ///< the backward pass follows the forward one
  DType state = DType::f32;
  bool busy_core = false;  ///< another thread spins meanwhile
  Threads threads = Threads::own;
};

std::vector<Workload> workloads();

/// The tensors of a workload.
class Prepared {
 public:
  explicit Prepared(const Workload& workload);
  Prepared(const Prepared&) = delete;
  Prepared& operator=(const Prepared&) = delete;

  /// Updates the states in place, as an engine does. Training keeps the initial ones.
  template <class Where>
  void run(Where& executor) {
    if (!grad_out_) {
      forward(executor, inputs_, case_.states(case_.initial_state), results_.out, options_);
      return;
    }
    run_forward_only(executor);
    backward(executor, inputs_, case_.states(), {grad_out_}, gradients_.views(), options_);
  }

  /// The forward pass of a training step.
  template <class Where>
  void run_forward_only(Where& executor) {
    forward(executor, inputs_, case_.states(results_.final_state), results_.out, options_);
  }

  /// 6·K·V for each token and value head, and twice that again for a backward pass.
  [[nodiscard]] double flops() const;
  /// The memory of the states, whatever their type.
  [[nodiscard]] std::span<float> states();

  template <class Where>
  [[nodiscard]] KernelChoice choice(Where&& executor) {
    return explain(executor, inputs_, case_.states(case_.initial_state), results_.out, options_);
  }

 private:
  Case case_;
  Inputs inputs_;
  Options options_;
  Results results_;
  Tensor grad_out_;
  Gradients gradients_;
};

}  // namespace qdelta::bench
