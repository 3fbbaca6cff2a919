// From the structs of qdelta.h to those of the library. Nothing from the caller is trusted.
#pragma once

#include <stdexcept>

#include "qdelta.h"
#include "qdelta/core/explain.hpp"
#include "qdelta/core/workspace.hpp"
#include "qdelta/cpu/parallel_for.hpp"

namespace qdelta::c {

/// The request is sound, but this build or version cannot meet it.
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The memory and the threads that the caller lends to one call.
struct HostResources {
  Workspace workspace{};
  ParallelFor parallel_for{};
  int thread_count = 0;
  int thread_index = 0;
};

/// What forward and backward calls have in common.
struct Call {
  Inputs inputs{};
  States states{};
  Options options{};
  HostResources host{};
};

struct BothGradients {
  OutputGradients given;
  InputGradients wanted;
};

Call to_call(const qdelta_inputs* inputs, const qdelta_states* states,
             const qdelta_options* options, Device device);
MutableView to_output(const qdelta_tensor* out, Device device);
BothGradients to_gradients(const qdelta_gradients* gradients, Device device);

/// Fills the fields that the caller's struct and ours both have.
void write_choice(const KernelChoice& choice, qdelta_kernel_choice* to);

}  // namespace qdelta::c
