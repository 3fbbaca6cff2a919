// The property tests run on every instruction set that this processor has.
#include <memory>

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
  return all;
}

}  // namespace

std::vector<Backend>& backends() {
  static std::vector<Backend> all = cpu_backends();
  return all;
}

}  // namespace qdelta::test
