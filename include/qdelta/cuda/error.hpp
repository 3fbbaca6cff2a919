// The exception for a GPU that is missing, too old or failing. It needs no CUDA header.
#pragma once

#include <stdexcept>
#include <string>

namespace qdelta {

/// Reads "CUDA: <what could not be done>: <why>". Bad arguments throw `Error` instead.
class CudaError : public std::runtime_error {
 public:
  CudaError(const std::string& action, const std::string& cause)
      : std::runtime_error("CUDA: cannot " + action + ": " + cause) {}
};

}  // namespace qdelta
