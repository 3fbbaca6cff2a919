// A short test for unusual builds: the single header, standard C++ alone, and other systems. With
// no argument it holds the kernels to the reference. With "handler" or "default" it makes a bad
// call.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <qdelta.hpp>
#include <string_view>

namespace qd = qdelta;

namespace {

/// Numbers within `spread` of `centre`, in no simple pattern.
qd::Tensor numbers(const qd::Dims& shape, double centre, double spread) {
  static double count = 0;
  qd::Tensor tensor(shape);
  for (float& value : tensor.elements<float>()) {
    count += 1;
    value = static_cast<float>(centre + spread * std::sin(count * count));
  }
  return tensor;
}

bool agrees(const char* name, qd::Tensor& got, qd::Tensor& expected) {
  double error = 0;
  double size = 0;
  const float* next = got.elements<float>().data();
  for (const float value : expected.elements<float>()) {
    error = std::hypot(error, *next++ - value);
    size = std::hypot(size, value);
  }
  std::printf("%s: %.1e\n", name, error / size);
  return error < 2e-6 * size;
}

}  // namespace

int main(int count, char** arguments) {
  // No size is a whole number of vectors or chunks. The decay is per key, and partly slow.
  const qd::Tensor q = numbers({1, 37, 2, 10}, 0, 1);
  const qd::Tensor k = numbers({1, 37, 2, 10}, 0, 0.4);
  const qd::Tensor v = numbers({1, 37, 2, 13}, 0, 1);
  const qd::Tensor g = numbers({1, 37, 2, 10}, -0.05, 0.05);
  const qd::Tensor gate = numbers({1, 37, 2}, 0.4, 0.2);
  const qd::Inputs in{.q = q, .k = k, .v = v, .log_decay = g, .beta = gate, .lambda = gate};
  qd::Cpu cpu;
  qd::Tensor got(v.shape());
  qd::Tensor expected(v.shape());

  if (count > 1) {
    if (std::string_view(arguments[1]) == "handler") {
      qd::set_error_handler([](const qd::Error& error) {
        std::puts(error.what());
        std::exit(3);
      });
    }
    qd::forward(cpu, in, {}, got, {.chunk = -1});
    return 1;
  }

  std::printf("%s kernels\n", cpu.instruction_set());
  bool passed = true;
#ifdef QDELTA_PORTABLE
  passed = std::string_view(cpu.instruction_set()) == "portable";
#endif
  qd::forward(qd::Reference{}, in, {}, expected);
  for (const qd::Method method : {qd::Method::recurrent, qd::Method::chunked}) {
    qd::fill(got, 0.0);
    qd::forward(cpu, in, {}, got, {.method = method});
    passed = agrees(name_of(method), got, expected) && passed;
  }
  return passed ? 0 : 1;
}
