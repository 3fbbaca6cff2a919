#include "runtime/runtime.hpp"

#include <cstdlib>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace qdelta::runtime {
namespace {

struct Choice {
  std::string_view name;
  const KernelTable* kernels;
};

#ifdef __x86_64__
bool has_f16c() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

// Unlike xsimd 8, the compiler's test also asks whether the operating system saves the registers.
std::vector<Choice> detect() {
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  [[maybe_unused]] const bool avx512 =
      avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512cd") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl");
  std::vector<Choice> choices;
#ifdef QDELTA_WITH_AVX512
  if (avx512) choices.push_back({"avx512", &avx512_kernels});
#endif
#ifdef QDELTA_WITH_AVX2
  if (avx2) choices.push_back({"avx2", &avx2_kernels});
#endif
  choices.push_back({"sse2", &sse2_kernels});
  return choices;
}
#else
std::vector<Choice> detect() { return {{"neon", &neon_kernels}}; }
#endif

const std::vector<Choice>& choices() {
  static const std::vector<Choice> detected = detect();
  return detected;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Choice& choice : choices()) names.emplace_back(choice.name);
  return names;
}

const KernelTable& kernels(std::string_view instruction_set) {
  const char* argument = instruction_set.empty() ? "QDELTA_ISA" : "instruction_set";
  if (const char* forced = std::getenv("QDELTA_ISA"); instruction_set.empty() && forced) {
    instruction_set = forced;
  }
  std::string usable;
  for (const Choice& choice : choices()) {
    if (instruction_set.empty() || instruction_set == choice.name) return *choice.kernels;
    usable.append(usable.empty() ? "" : ", ").append(choice.name);
  }
  throw Error(argument, "one that this build has and this processor runs (" + usable + ")",
              std::string(instruction_set));
}

Cpu cpu(const CpuOptions& options, std::string_view instruction_set) {
  return {options, kernels(instruction_set)};
}

}  // namespace qdelta::runtime
