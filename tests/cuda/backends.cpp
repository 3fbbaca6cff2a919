// The property tests run on the token loop, and on the tensor cores.
#include "cuda/gpu.hpp"
#include "properties/backend.hpp"
#include "qdelta/core/forward.hpp"
#include "qdelta/core/overlap.hpp"

namespace qdelta::test {
namespace {

void forward_as_given(const Inputs& in, const States& states, const MutableView& out,
                      const Options& options) {
  forward(gpu(), in, states, out, options);
}

/// The properties ask for outputs in f32, which keeps a call off the tensor cores. This asks for
/// them in the type of the vectors, with the same strides, and widens them afterwards.
void forward_rounded(const Inputs& in, const States& states, const MutableView& out,
                     const Options& options) {
  const DType type = in.v.dtype;
  if (size_of(type) != 2 || in.q.dtype != type || out.size() == 0) {
    return forward_as_given(in, states, out, options);
  }
  const detail::ByteRange range = detail::byte_range(out);
  const Index origin =
      (reinterpret_cast<std::intptr_t>(out.data) - range.first) / size_of(out.dtype);
  Tensor buffer({range.length / size_of(out.dtype)}, type);
  const MutableView rounded{buffer.view().slice(0, origin, origin + 1).data, type, out.shape,
                            out.strides};
  copy(out, rounded);
  forward(gpu(), in, states, rounded, options);
  copy(rounded, out);
}

}  // namespace

std::vector<Backend>& backends() {
  gpu();
  static std::vector<Backend> all{
      {.name = "CUDA", .forward = forward_as_given, .tuned_sizes = {64, 96, 128, 256}, .cases = 30},
      {.name = "CUDA with rounded outputs",
       .forward = forward_rounded,
       .tuned_sizes = {8, 40, 64, 96, 128, 128, 192, 256},
       .rounds_operands = true}};
  return all;
}

}  // namespace qdelta::test
