// qdelta run: computes a case, and saves it with its results.
#include <cstdio>

#include "cli/compute.hpp"

namespace qdelta::cli {
namespace {

class Run : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.required("CASE", input_, "A .safetensors file with q, k, v and the gates");
    arguments.required("-o,--output", output_, "Where to save the case with its results");
    job_.declare_method(arguments);
    job_.declare_hardware(arguments);
    arguments.option("--repeat", job_.repeat, 1, 1 << 30,
                     "Compute this many times, and print the fastest time");
    arguments.case_options(overrides_);
  }

  int run() override {
    casefile::CaseFile file = load_case(input_, overrides_);
    const Timing timing = compute(job_, file);
    const std::string how = "method " + job_.method + " on " + timing.executor;
    const bool gradients = file.has_incoming();
    file.rest.metadata["source"] = name_and_version() + ", " + how;
    casefile::save(output_, std::move(file));
    if (job_.repeat > 1) {
      std::printf("forward %.4g ms", 1e3 * timing.forward);
      if (gradients) std::printf(", backward %.4g ms", 1e3 * timing.backward);
      std::printf(" (fastest of %s, %s)\n", std::to_string(job_.repeat).c_str(), how.c_str());
    }
    return kSuccess;
  }

 private:
  std::string input_;
  std::string output_;
  Job job_;
  casefile::Metadata overrides_;
};

const Register<Run> kRun("run", "Compute a case, and save it with its results");

}  // namespace
}  // namespace qdelta::cli
