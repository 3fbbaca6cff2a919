#include <algorithm>
#include <limits>

#include "cuda/backend.hpp"
#include "cuda/mirror.hpp"
#include "qdelta/cuda/arch/device.hpp"

namespace qdelta::runtime {
namespace {

using detail::gpu::check;

/// A point in time on the default stream.
class Event {
 public:
  Event() { check(cudaEventCreate(&event_), "create an event"); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  void record() { check(cudaEventRecord(event_), "record an event"); }

  [[nodiscard]] double seconds_since(const Event& start) const {
    float milliseconds = 0;
    check(cudaEventSynchronize(event_), "run the kernels");
    check(cudaEventElapsedTime(&milliseconds, start.event_, event_), "time the kernels");
    return 1e-3 * milliseconds;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

}  // namespace

std::string cuda_obstacle(int ordinal) {
  try {
    detail::gpu::describe_gpu(ordinal);
    return {};
  } catch (const CudaError& error) {
    return error.what();
  }
}

StagedCuda::StagedCuda(const Settings& settings)
    : settings_(settings), executor_(nullptr, settings.ordinal, settings.limits) {
  if (settings.repeat < 1) throw Error("repeat", "1 or more", std::to_string(settings.repeat));
}

template <class Problem>
void StagedCuda::run_mirrored(const Problem& problem) {
  const detail::gpu::CurrentGpu current(settings_.ordinal);
  Mirror mirror(problem);
  executor_.reserve(mirror.problem());
  Event start;
  Event stop;
  seconds_ = std::numeric_limits<double>::infinity();
  for (Index round = 0; round < settings_.repeat; ++round) {
    if (round > 0) mirror.upload();  // a state may have been updated in place
    start.record();
    executor_.run(mirror.problem());
    stop.record();
    seconds_ = std::min(seconds_, stop.seconds_since(start));
  }
  mirror.download_results();
}

void StagedCuda::run(const detail::Problem& problem) { run_mirrored(problem); }
void StagedCuda::run(const detail::BackwardProblem& problem) { run_mirrored(problem); }

std::string StagedCuda::name() const {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, settings_.ordinal), "query the GPU");
  return properties.name;
}

}  // namespace qdelta::runtime
