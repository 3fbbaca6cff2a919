// The property tests run on every instruction set that this processor has, and on its matrix
// unit and an emulation of one.
#include <memory>

#include "cpu/executors.hpp"
#include "properties/backend.hpp"
#include "runtime/runtime.hpp"

namespace qdelta::test {
namespace {

std::vector<Backend> cpu_backends() {
  std::vector<Backend> all;
  for (const std::string& name : runtime::instruction_sets()) {
    // One executor for all cases, so that what a call leaves in scratch memory meets the next.
    const auto cpu = std::make_shared<runtime::Cpu>(runtime::cpu({.threads = 2}, name));
    all.push_back({.name = name,
                   .forward = [cpu](const auto&... arguments) { forward(*cpu, arguments...); },
                   .backward = [cpu](const auto&... arguments) { backward(*cpu, arguments...); }});
  }
  for (const std::string& name : matrix_units()) {
    const auto cpu = std::make_shared<runtime::Cpu>(executor_named(name, 2));
    const auto in_bf16 = [cpu](const Inputs& in, const States& states, const MutableView& out,
                               Options options) {
      if (in.q.dtype == DType::bf16) options.precision = Precision::bf16;
      forward(*cpu, in, states, out, options);
    };
    const bool real = !name.starts_with("emulated");  // an emulation is slow
    all.push_back({.name = name,
                   .forward = in_bf16,
                   .tuned_sizes = {16, 32, 40, real ? 128 : 72},
                   .rounds_operands = true,
                   .cases = real ? 60 : 16});
  }
  return all;
}

}  // namespace

std::vector<Backend>& backends() {
  static std::vector<Backend> all = cpu_backends();
  return all;
}

}  // namespace qdelta::test
