// qdelta version: what this program is, and what it computes on.
#include <iostream>

#include "cli/command.hpp"
#include "runtime/runtime.hpp"

#ifdef QDELTA_WITH_CUDA
#include "cuda/backend.hpp"
#endif

namespace qdelta::cli {
namespace {

class Version : public Command {
 public:
  void declare(Arguments&) override {}

  int run() override {
    const runtime::Cpu cpu = runtime::cpu();
    std::cout << name_and_version() << "\ninstruction set: " << cpu.instruction_set()
              << "\navailable:";
    for (const std::string& name : runtime::instruction_sets()) std::cout << ' ' << name;
    std::cout << "\nthreads: " << cpu.threads() << "\ncuda: " << gpu() << '\n';
    return kSuccess;
  }

 private:
  static std::string gpu() {
#ifdef QDELTA_WITH_CUDA
    const std::string obstacle = runtime::cuda_obstacle();
    return obstacle.empty() ? runtime::StagedCuda().name() : "built in, but unusable: " + obstacle;
#else
    return "not built in";
#endif
  }
};

const Register<Version> kVersion("version", "Print the version, and the instruction set in use");

}  // namespace
}  // namespace qdelta::cli
