// A child process works, whatever its parent did with OpenMP.
#include <sys/wait.h>
#include <unistd.h>

#include "properties/cases.hpp"
#include "runtime/runtime.hpp"

namespace qdelta::test {
namespace {

/// False also if the child hangs.
bool holds_in_child(const std::function<bool()>& claim) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(claim() ? 0 : 1);
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

TEST_CASE("a forked child computes on several threads") {
  const Case c = generate({.tokens = 256, .key_dim = 64, .value_dim = 64, .seed = seed()});
  runtime::Cpu inherited = runtime::cpu({.threads = 2});
  const Results want = evaluate(inherited, c, DType::f32);
  const auto computes = [&] {
    return same_bits(evaluate(inherited, c, DType::f32).out, want.out) &&
           same_bits(evaluate(runtime::cpu({.threads = 2}), c, DType::f32).out, want.out);
  };
  CHECK(holds_in_child([&] { return computes() && holds_in_child(computes); }));
  CHECK(computes());
}

}  // namespace
}  // namespace qdelta::test
