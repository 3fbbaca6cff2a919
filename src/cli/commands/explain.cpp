// qdelta explain: which kernel `run` would use for a case, and why.
#include <cstdio>

#include "cli/compute.hpp"

namespace qdelta::cli {
namespace {

class Explain : public Command {
 public:
  void declare(Arguments& arguments) override {
    arguments.required("CASE", input_, "A .safetensors file with q, k, v and the gates");
    job_.declare_method(arguments);
    job_.declare_hardware(arguments);
    arguments.case_options(overrides_);
  }

  int run() override {
    casefile::CaseFile file = load_case(input_, overrides_);
    const Choices choices = choose_kernels(job_, file);
    std::printf("executor: %s\n", choices.executor.c_str());
    print("forward", choices.forward);
    if (choices.backward) print("backward", *choices.backward);
    return kSuccess;
  }

 private:
  static void print(const char* pass, const KernelChoice& choice) {
    std::printf("%s: %s\n  reason: %s\n  workspace: %s bytes\n", pass, choice.kernel, choice.reason,
                std::to_string(choice.workspace_bytes).c_str());
    if (*choice.obstacle != '\0') std::printf("  kept off a faster kernel: %s\n", choice.obstacle);
  }

  std::string input_;
  Job job_;
  casefile::Metadata overrides_;
};

const Register<Explain> kExplain("explain", "Print which kernel a case runs on, and why");

}  // namespace
}  // namespace qdelta::cli
