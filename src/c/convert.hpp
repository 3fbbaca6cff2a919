// From the structs of qdelta.h to those of the library. Nothing from the caller is trusted.
#pragma once

#include <stdexcept>

#include "qdelta.h"
#include "qdelta/core/gradients.hpp"
#include "qdelta/core/state.hpp"

namespace qdelta::c {

/// The request is sound, but this build or version cannot meet it.
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct BothGradients {
  OutputGradients given;
  InputGradients wanted;
};

MutableView to_output(const qdelta_tensor* out, Device device);
Inputs to_inputs(const qdelta_inputs* inputs, Device device);
States to_states(const qdelta_states* states, Device device);
Options to_options(const qdelta_options* options);
BothGradients to_gradients(const qdelta_gradients* gradients, Device device);

}  // namespace qdelta::c
