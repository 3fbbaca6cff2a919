// Computes the results of a case by a method and on a device that the user names.
#pragma once

#include <optional>
#include <string>

#include "cli/command.hpp"
#include "qdelta/core/explain.hpp"

namespace qdelta::cli {

struct Job {
  std::string method = "auto";  ///< auto, reference, recurrent or chunked
  std::string device = "cpu";   ///< cpu or cuda
  Index chunk = 0;
  Index threads = 0;
  Index repeat = 1;

  /// --method and --chunk.
  void declare_method(Arguments& arguments);
  /// --device and --threads.
  void declare_hardware(Arguments& arguments);
};

struct Timing {
  std::string executor{};  ///< such as "avx2, 4 threads"
  double forward = 0;      ///< seconds, of the fastest run
  double backward = 0;
};

/// Replaces the file's results, and its gradients: with new ones if it has incoming gradients.
Timing compute(const Job& job, casefile::CaseFile& file);

struct Choices {
  std::string executor{};
  KernelChoice forward{};
  std::optional<KernelChoice> backward{};  ///< if the file has incoming gradients
};

/// The kernels that `compute` would use. The file's results stay as they are.
Choices choose_kernels(const Job& job, casefile::CaseFile& file);

}  // namespace qdelta::cli
