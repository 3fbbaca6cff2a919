// The main function of every test program.
#define CATCH_CONFIG_RUNNER
#include <cstdlib>
#include <iostream>

#include "support/test.hpp"

#if QDELTA_CATCH_VERSION >= 3
#include <catch2/catch_session.hpp>
#endif

std::uint64_t qdelta::test::seed() {
  const char* chosen = std::getenv("QDELTA_SEED");
  return chosen != nullptr && *chosen != '\0' ? std::strtoull(chosen, nullptr, 0) : 1;
}

void qdelta::test::skip_all(const std::string& reason) {
  std::cout << "Skipped: " << reason << std::endl;
  std::_Exit(77);
}

// For LeakSanitizer: LLVM's OpenMP keeps a record of each thread that has led a team.
extern "C" const char* __lsan_default_suppressions() { return "leak:libomp.so\n"; }

int main(int argc, char** argv) {
  if (Catch::Session().run(argc, argv) == 0) return 0;
  std::cout << "To repeat this run, set QDELTA_SEED=" << qdelta::test::seed() << '\n';
  return 1;
}
