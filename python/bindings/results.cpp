#include "results.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "gil.hpp"
#include "qdelta/core/overlap.hpp"

namespace qdelta::python {
namespace {

/// In the type of `like` if `dtype` is None.
template <class... Sizes>
nb::object new_tensor(nb::handle like, nb::handle dtype, Sizes... sizes) {
  static nb::handle type, new_empty;
  if (!new_empty.is_valid()) {
    new_empty = nb::getattr(imported(type, "torch", "Tensor"), "new_empty").release();
  }
  return sleeping_at_exit([&] {
    return dtype.is_none() ? new_empty(like, sizes...)
                           : new_empty(like, sizes..., nb::arg("dtype") = dtype);
  });
}

nb::object new_array(nb::handle like, nb::handle dtype, const Dims& s) {
  if (!is_numpy(like)) return new_tensor(like, dtype, s[0], s[1], s[2], s[3]);
  static nb::handle empty;
  return imported(empty, "numpy", "empty")(
      nb::make_tuple(s[0], s[1], s[2], s[3]),
      dtype.is_none() ? nb::getattr(like, "dtype") : nb::borrow(dtype));
}

[[noreturn]] void refuse_out_dtype(const Call& call) {
  throw Error("out_dtype",
              std::string("float64, float32, float16 or bfloat16, as a type of ") +
                  (is_numpy(call.v) ? "NumPy" : "torch"),
              nb::repr(call.out_dtype).c_str());
}

}  // namespace

nb::object new_output(Call& call) {
  const Dims shape = call.inputs.shape().output();
  nb::object array;
  try {
    array = new_array(call.v, call.out_dtype, shape);
    call.out = call.arrays.view_of("out", array);
  } catch (const nb::python_error& error) {
    if (call.out_dtype.is_none() || !error.matches(PyExc_TypeError)) throw;
    refuse_out_dtype(call);
  } catch (const Error&) {
    if (call.out_dtype.is_none()) throw;
    refuse_out_dtype(call);
  }
  if (!call.out_dtype.is_none() && !is_floating(call.out.dtype)) refuse_out_dtype(call);
  prefer_huge_pages(call.out);
  return array;
}

nb::object new_state(Call& call) {
  const bool wide = call.inputs.v.dtype == DType::f64 || call.states.initial.dtype == DType::f64;
  const bool numpy = is_numpy(call.v);
  static nb::handle types[2][2];
  const nb::handle dtype =
      call.inputs.v.dtype == (wide ? DType::f64 : DType::f32)
          ? Py_None
          : imported(types[numpy][wide], numpy ? "numpy" : "torch", wide ? "float64" : "float32");
  nb::object array = new_array(call.v, dtype, state_shape(call.inputs.shape(), call.states.layout));
  call.states.final = call.arrays.view_of("final_state", array);
  prefer_huge_pages(call.states.final);
  return array;
}

void* new_bytes(Call& call, Index count) {
  // Views have no type of one byte.
  static nb::handle word;
  const nb::object words =
      new_tensor(call.v, imported(word, "torch", "int64"), detail::round_up(count, 8) / 8);
  return call.arrays.view_of("workspace", words).data;
}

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

}  // namespace qdelta::python
