// The C library in the child of a program that has used OpenMP, whether it was loaded before the
// fork or after it. The argument is the library's path.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <vector>

#include "qdelta.h"

namespace {

#define FIND(library, name) reinterpret_cast<decltype(&(name))>(dlsym(library, #name))

/// Linear attention on ones, whose output at token t is scale · K · (t + 1).
bool computes(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  if (library == nullptr) return false;
  std::vector<float> ones(std::size_t{256} * 8 * 64, 1.0F);
  std::vector<float> result(ones.size());
  const qdelta_tensor tensor{.data = ones.data(), .rank = 4, .shape = {1, 256, 8, 64}};
  qdelta_tensor out = tensor;
  out.data = result.data();
  const qdelta_inputs in{.struct_size = sizeof in, .q = tensor, .k = tensor, .v = tensor};
  qdelta_executor* cpu = nullptr;
  FIND(library, qdelta_create_cpu)(2, &cpu);
  FIND(library, qdelta_forward)(cpu, &in, nullptr, &out, nullptr);
  FIND(library, qdelta_destroy)(cpu);
  return result.front() == 8 && result.back() == 8 * 256;
}

bool child_computes(const char* path, const char* when) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(computes(path) ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  std::printf("loaded %s the fork: status %d\n", when, status);
  return status == 0;
}

}  // namespace

int main(int argc, char** argv) {
  int team = 0;
#pragma omp parallel num_threads(2) reduction(+ : team)
  ++team;
  if (argc != 2 || team != 2) return 2;
  const char* path = argv[1];
  return child_computes(path, "after") && computes(path) && child_computes(path, "before") ? 0 : 1;
}
