// An owning array in host memory, and copies between views.
#pragma once

#include <cstddef>
#include <cstring>
#include <new>
#include <vector>

#include "qdelta/core/view.hpp"

namespace qdelta {
namespace detail {

struct alignas(64) CacheLine {
  std::byte bytes[64];
};

/// Calls `visit(offset in a, offset in b)` for each index of `shape`, in row-major order.
template <class Visit>
void for_each_offset(const Dims& shape, const Dims& a, const Dims& b, Visit&& visit, int axis = 0,
                     Index at_a = 0, Index at_b = 0) {
  const bool innermost = axis + 1 >= shape.rank() || axis + 1 >= kMaxRank;
  for (Index i = 0; i < shape[axis]; ++i, at_a += a[axis], at_b += b[axis]) {
    if (innermost) {
      visit(at_a, at_b);
    } else {
      for_each_offset(shape, a, b, visit, axis + 1, at_a, at_b);
    }
  }
}

inline void require_host(const char* name, const View& tensor) {
  if (tensor.device != Device::cpu) QDELTA_FAIL(name, "host memory", "CUDA memory");
}

}  // namespace detail

/// Copies between host views of one shape that do not overlap, converting the type.
inline void copy(const View& from, const MutableView& to) {
  if (from.shape != to.shape) QDELTA_FAIL("to", to_string(from.shape), to_string(to.shape));
  detail::require_host("from", from);
  detail::require_host("to", to);
  if (from.size() == 0) return;
  const bool integers = !is_floating(from.dtype) && !is_floating(to.dtype);
  detail::for_each_offset(from.shape, from.strides, to.strides, [&](Index source, Index target) {
    if (integers) {
      detail::store(to.data, to.dtype, target, detail::load<Index>(from.data, from.dtype, source));
    } else {
      detail::store(to.data, to.dtype, target, detail::load<double>(from.data, from.dtype, source));
    }
  });
}

/// Sets every element of a host view.
inline void fill(const MutableView& to, double value) {
  copy(View{&value, DType::f64, to.shape, Dims{0, 0, 0, 0, 0}}, to);
}

/// A row-major array that owns its memory, and converts to a view wherever one is wanted.
/// A default-constructed one is absent.
class Tensor {
 public:
  Tensor() = default;

  /// Zeros.
  explicit Tensor(const Dims& shape, DType dtype = DType::f32)
      : shape_(shape),
        dtype_(dtype),
        lines_(static_cast<std::size_t>(
            detail::ceil_div(detail::element_count(shape) * size_of(dtype), 64))) {}

  /// A copy of a host view, in its own type or another.
  explicit Tensor(const View& source) : Tensor(source, source.dtype) {}
  Tensor(const View& source, DType dtype) : Tensor(source.shape, dtype) { copy(source, view()); }

  explicit operator bool() const { return shape_.rank() > 0; }
  [[nodiscard]] const Dims& shape() const { return shape_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] Index size() const { return view().size(); }

  [[nodiscard]] View view() const {
    return {lines_.data(), dtype_, shape_, detail::row_major_strides(shape_)};
  }
  [[nodiscard]] MutableView view() {
    return {lines_.data(), dtype_, shape_, detail::row_major_strides(shape_)};
  }
  operator View() const { return view(); }
  operator MutableView() & { return view(); }

  /// The elements, if they are of type T.
  template <Element T>
  [[nodiscard]] std::span<T> elements() {
    return {static_cast<T*>(view().data), count_of<T>()};
  }
  template <Element T>
  [[nodiscard]] std::span<const T> elements() const {
    return {static_cast<const T*>(view().data), count_of<T>()};
  }

 private:
  template <class T>
  [[nodiscard]] std::size_t count_of() const {
    if (dtype_of<T> != dtype_) QDELTA_FAIL("T", name_of(dtype_), name_of(dtype_of<T>));
    return static_cast<std::size_t>(size());
  }

  Dims shape_;
  DType dtype_ = DType::f32;
  std::vector<detail::CacheLine> lines_;
};

}  // namespace qdelta
