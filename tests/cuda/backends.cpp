// The property tests run on the token loop, and on the tensor cores.
#include "cuda/gpu.hpp"
#include "properties/backend.hpp"
#include "qdelta/core/overlap.hpp"
#include "qdelta/core/tensor.hpp"

namespace qdelta::test {
namespace {

void forward_as_given(const Inputs& in, const States& states, const MutableView& out,
                      const Options& options) {
  forward(gpu(), in, states, out, options);
}

void backward_as_given(const Inputs& in, const States& states, const OutputGradients& given,
                       const InputGradients& wanted, const Options& options) {
  backward(gpu(), in, states, given, wanted, options);
}

/// The properties ask for results in f32, which keeps a call off the tensor cores. This stands in
/// for such a tensor in the type of the vectors, with the same strides.
class Rounded {
 public:
  Rounded(const View& wide, const Inputs& in) {
    const DType type =
        size_of(in.v.dtype) == 2 && in.q.dtype == in.v.dtype ? in.v.dtype : wide.dtype;
    view_ = {nullptr, type, wide.shape, wide.strides};
    if (wide.size() == 0) return;
    const detail::ByteRange range = detail::byte_range(wide);
    const Index origin =
        (reinterpret_cast<std::intptr_t>(wide.data) - range.first) / size_of(wide.dtype);
    buffer_ = Tensor({range.length / size_of(wide.dtype)}, type);
    view_.data = buffer_.view().slice(0, origin, origin + 1).data;
    copy(wide, view_);
  }

  [[nodiscard]] MutableView view() const { return view_; }

 private:
  Tensor buffer_;
  MutableView view_;
};

template <runtime::StagedCuda& (*kGpu)()>
void forward_rounded(const Inputs& in, const States& states, const MutableView& out,
                     const Options& options) {
  const Rounded rounded(out, in);
  forward(kGpu(), in, states, rounded.view(), options);
  copy(rounded.view(), out);
}

void backward_rounded(const Inputs& in, const States& states, const OutputGradients& given,
                      const InputGradients& wanted, const Options& options) {
  const Rounded d_out(given.out, in);
  const Rounded vectors[] = {{wanted.q, in}, {wanted.k, in}, {wanted.v, in}, {wanted.x, in}};
  backward(gpu(), in, states, {d_out.view(), given.final_state},
           {vectors[0].view(), vectors[1].view(), vectors[2].view(), wanted.log_decay, wanted.beta,
            wanted.lambda, vectors[3].view(), wanted.initial_state},
           options);
  const Rounded* rounded = vectors;
  for (const MutableView& wide : {wanted.q, wanted.k, wanted.v, wanted.x}) {
    copy(rounded++->view(), wide);
  }
}

}  // namespace

std::vector<Backend>& backends() {
  gpu();
  static std::vector<Backend> all{{.name = "CUDA",
                                   .forward = forward_as_given,
                                   .backward = backward_as_given,
                                   .tuned_sizes = {64, 96, 128, 256},
                                   .cases = 30},
                                  {.name = "CUDA with rounded outputs, on few multiprocessors",
                                   .forward = forward_rounded<small_gpu>,
                                   .tuned_sizes = {8, 40, 64, 96, 128, 128},
                                   .rounds_operands = true,
                                   .cases = 30},
                                  {.name = "CUDA with rounded outputs",
                                   .forward = forward_rounded<gpu>,
                                   .backward = backward_rounded,
                                   .tuned_sizes = {8, 40, 64, 96, 128, 128, 192, 256},
                                   .rounds_operands = true}};
  return all;
}

}  // namespace qdelta::test
