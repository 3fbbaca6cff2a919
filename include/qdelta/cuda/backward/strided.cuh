// A thread's evenly spaced elements of a tensor whose type is known at run time.
#pragma once

#include "qdelta/cuda/access.cuh"

namespace qdelta::detail::gpu {

/// The elements at first, first + step, …, of which `count` exist.
struct Strided {
  Index first, step;
  int count;

  /// Zeros for those that do not exist, and for an absent tensor.
  template <class Real, int kSize>
  QDELTA_DEVICE void load(const View& tensor, Real (&values)[kSize]) const {
    with_type(tensor.dtype, [&]<class T>(T /*number*/) {
      const T* at = static_cast<const T*>(tensor.data) + first;
      T stored[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i, at += step) stored[i] = i < count && tensor ? *at : T{};
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = static_cast<Real>(stored[i]);
    });
  }

  template <class Real, int kSize>
  QDELTA_DEVICE void store(const MutableView& tensor, const Real (&values)[kSize]) const {
    with_type(tensor.dtype, [&]<class T>(T /*number*/) {
      T* at = static_cast<T*>(tensor.data) + first;
#pragma unroll
      for (int i = 0; i < kSize; ++i, at += step) {
        if (i < count && tensor) *at = static_cast<T>(values[i]);
      }
    });
  }

 private:
  /// One branch for all elements, so that their loads are in flight together.
  template <class Work>
  QDELTA_DEVICE static void with_type(DType type, Work work) {
    switch (type) {
      case DType::f32: return work(float{});
      case DType::bf16: return work(__nv_bfloat16{});
      case DType::f16: return work(__half{});
      default: return work(double{});
    }
  }
};

}  // namespace qdelta::detail::gpu
