#include "results.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "qdelta/core/overlap.hpp"

namespace qdelta::python {
namespace {

/// Touching a new tensor in pages of 4 KiB takes a fifth as long as computing it. NumPy asks for
/// huge pages by itself, and torch does not. Only a hint.
void prefer_huge_pages([[maybe_unused]] const View& view) {
#ifdef MADV_HUGEPAGE
  constexpr Index kLargeBytes = 4 << 20;
  if (view.device != Device::cpu || view.size() * size_of(view.dtype) < kLargeBytes) return;
  const detail::ByteRange range = detail::byte_range(view);
  const Index first = detail::round_up(range.first, sysconf(_SC_PAGESIZE));
  const Index length = detail::max_of(range.first + range.length - first, 0);
  madvise(reinterpret_cast<void*>(first), static_cast<std::size_t>(length), MADV_HUGEPAGE);
#endif
}

/// `type` is that of v, f32 or f64.
Result new_result(Call& call, const char* name, const Dims& s, DType type) {
  const nb::handle v = call.v;
  const bool as_v = type == call.inputs.v.dtype;
  const char* type_name = type == DType::f64 ? "float64" : "float32";
  if (is_numpy(v)) {
    static nb::handle empty;
    const nb::object dtype = as_v ? nb::getattr(v, "dtype") : nb::str(type_name);
    const nb::object array =
        imported(empty, "numpy", "empty")(nb::make_tuple(s[0], s[1], s[2], s[3]), dtype);
    return {array, call.arrays.write(name, array)};
  }
  static nb::handle new_empty, single, wide;
  if (!new_empty.is_valid())
    new_empty = nb::getattr(nb::module_::import_("torch").attr("Tensor"), "new_empty").release();
  const nb::handle dtype = imported(type == DType::f64 ? wide : single, "torch", type_name);
  const nb::object tensor = as_v ? new_empty(v, s[0], s[1], s[2], s[3])
                                 : new_empty(v, s[0], s[1], s[2], s[3], nb::arg("dtype") = dtype);
  const MutableView view = call.arrays.write(name, tensor);
  prefer_huge_pages(view);
  return {tensor, view};
}

const Binding kPages([](nb::module_& module) {
  module.def("prefer_huge_pages",
             [](nb::handle tensor) { prefer_huge_pages(Arrays().read("tensor", tensor)); });
});

}  // namespace

Result new_output(Call& call) {
  return new_result(call, "out", call.inputs.shape().output(), call.inputs.v.dtype);
}

Result new_state(Call& call) {
  const bool wide = call.inputs.v.dtype == DType::f64 || call.states.initial.dtype == DType::f64;
  return new_result(call, "final_state", state_shape(call.inputs.shape(), call.states.layout),
                    wide ? DType::f64 : DType::f32);
}

}  // namespace qdelta::python
