// A kernel's results, ready to be held against any hypothesis.
#pragma once

#include <optional>

#include "qdelta/check/detail/noise.hpp"

namespace qdelta::detail::checker {

/// How both results differ from one hypothesis. An absent result has no rows, and is ok.
struct Differences {
  Difference out{}, state{};

  [[nodiscard]] bool ok() const { return out.ok && state.ok; }
  [[nodiscard]] bool finite() const { return out.finite() && state.finite(); }
};

class Observed {
 public:
  /// Throws if a tensor does not fit the case. A final state in the shape of the other layout is
  /// let through, to be diagnosed.
  Observed(const Recording& recording, const CheckOptions& options)
      : recording(recording),
        options(options),
        problem(validate_inputs(recording.inputs.inputs(), recording.inputs.states())) {
    const auto& [out, state] = recording.results;
    for_each_stored(recording.inputs, recording.results, recording.incoming, recording.gradients,
                    [&](const char* name, const Tensor& tensor) {
                      if (&tensor != &recording.inputs.cu_seqlens)
                        require_usable({name, tensor}, Device::cpu);
                    });
    if (out) require_shape({"o", out}, "[B, T, max(Hq, Hv), V]", problem.shape.output());
    if (state.shape() != state_shape(problem.shape, StateLayout::kv) &&
        state.shape() != state_shape(problem.shape, StateLayout::vk)) {
      require_state({"final_state", state}, problem.shape, recording.inputs.state_layout);
    }
    const DType declared = declared_type(recording);
    widened = bits_of(declared) > bits_of(DType::f16) && is_widened_bf16(recording);
    arithmetic = Arithmetic::of(widened ? DType::bf16 : declared);
    got = {Tensor(out, DType::f64), Tensor(state, DType::f64)};
  }

  [[nodiscard]] Expectation expect(const Hypothesis& hypothesis) const {
    return checker::expect(hypothesis, recording.inputs, arithmetic, options);
  }

  [[nodiscard]] Differences against(const Expectation& e, std::optional<double> tolerance,
                                    double margin_factor = 1) const {
    Differences diffs;
    if (got.out) {
      diffs.out = measure(got.out, recording.results.out.dtype(), e.results.out, e.out,
                          problem.shape.tokens);
      judge(diffs.out, resolution_of(arithmetic.type), tolerance, margin_factor);
    }
    if (got.final_state) {
      diffs.state = measure(got.final_state, recording.results.final_state.dtype(),
                            e.results.final_state, e.state, 0);
      judge(diffs.state, resolution_of(arithmetic.type), tolerance, margin_factor);
    }
    return diffs;
  }

  const Recording& recording;
  const CheckOptions& options;
  Problem problem;
  Arithmetic arithmetic{};
  bool widened = false;  ///< the values are bf16, whatever the types say
  Results got;           ///< in f64
};

}  // namespace qdelta::detail::checker
