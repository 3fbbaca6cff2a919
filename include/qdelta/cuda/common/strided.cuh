// A thread's evenly spaced elements of a tensor whose type is known at run time.
#pragma once

#include "qdelta/cuda/tile/elements.cuh"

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
      Packed<T, kSize> stored;
      if (tensor && is_packed<kSize>(at)) {
        stored = *reinterpret_cast<const Packed<T, kSize>*>(at);
      } else {
#pragma unroll
        for (int i = 0; i < kSize; ++i, at += step) stored.at[i] = i < count && tensor ? *at : T{};
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = static_cast<Real>(stored.at[i]);
    });
  }

  template <class Real, int kSize>
  QDELTA_DEVICE void store(const MutableView& tensor, const Real (&values)[kSize]) const {
    if (!tensor) return;
    with_type(tensor.dtype, [&]<class T>(T /*number*/) {
      T* at = static_cast<T*>(tensor.data) + first;
      Packed<T, kSize> stored;
#pragma unroll
      for (int i = 0; i < kSize; ++i) stored.at[i] = static_cast<T>(values[i]);
      if (is_packed<kSize>(at)) {
        *reinterpret_cast<Packed<T, kSize>*>(at) = stored;
        return;
      }
#pragma unroll
      for (int i = 0; i < kSize; ++i, at += step) {
        if (i < count) *at = stored.at[i];
      }
    });
  }

 private:
  /// They move 16 bytes at a time.
  template <class T, int kSize>
  struct alignas(16) Packed {
    T at[kSize];
  };
  template <int kSize>
  [[nodiscard]] QDELTA_DEVICE bool is_packed(const void* at) const {
    static_assert(kSize % 8 == 0);
    return step == 1 && count >= kSize && reinterpret_cast<std::uintptr_t>(at) % 16 == 0;
  }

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
