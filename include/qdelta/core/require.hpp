// Checks on single arguments. They allocate only to throw.
#pragma once

#include <bitset>
#include <cstdint>
#include <span>
#include <string>

#include "qdelta/core/overlap.hpp"
#include "qdelta/core/view.hpp"

namespace qdelta::detail {

/// An argument under the name that errors give it.
struct Named {
  const char* name;
  View tensor;
};

inline std::string describe(const View& tensor) {
  return tensor ? to_string(tensor.shape) : "none";
}

inline void require_shape(const Named& argument, const char* symbols, const Dims& expected) {
  if (argument.tensor.shape == expected) return;
  throw Error(argument.name, symbols + (" = " + to_string(expected)), describe(argument.tensor));
}

inline void require_absent(const Named& argument, const char* reason) {
  if (!argument.tensor) return;
  throw Error(argument.name, std::string("none, because ") + reason, describe(argument.tensor));
}

/// Every offset in bytes has to fit an Index, with room to add an address.
inline void require_addressable(const Named& argument) {
  const View& tensor = argument.tensor;
  constexpr double kLimit = 0x1p56;
  double elements = 1;
  double reach = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] < 0) throw Error(argument.name, "no negative size", describe(tensor));
    const auto size = static_cast<double>(max_of(tensor.shape[axis], 1));
    const auto stride = static_cast<double>(tensor.strides[axis]);
    elements *= size;
    reach += size * (stride < 0 ? -stride : stride);
  }
  if (tensor.strides.rank() != tensor.rank() || elements > kLimit || reach > kLimit) {
    throw Error(argument.name, "a shape and strides that fit in memory",
                describe(tensor) + " with strides " + to_string(tensor.strides));
  }
}

/// The view can be used at all: right kind of type, right device, and a sound pointer.
inline void require_usable(const Named& argument, Device device, bool floating = true) {
  const View& tensor = argument.tensor;
  if (!tensor) return;
  if (is_floating(tensor.dtype) != floating) {
    throw Error(argument.name, floating ? "f64, f32, f16 or bf16" : "i32 or i64",
                name_of(tensor.dtype));
  }
  if (tensor.device != device) {
    const auto memory = [](Device where) {
      return where == Device::cpu ? "host memory" : "CUDA memory";
    };
    throw Error(argument.name, memory(device), memory(tensor.device));
  }
  require_addressable(argument);
  if (tensor.data == nullptr && tensor.size() > 0) {
    throw Error(argument.name, "memory for " + describe(tensor), "a null pointer");
  }
  const Index excess = byte_range(tensor).first & (size_of(tensor.dtype) - 1);
  if (excess != 0) {
    throw Error(argument.name, std::string("a pointer aligned for ") + name_of(tensor.dtype),
                "one that is " + std::to_string(excess) + " bytes off");
  }
}

inline void require_apart(const Named& written, const Named& other) {
  if (!may_overlap(written.tensor, other.tensor)) return;
  throw Error(written.name, "memory of its own", std::string("memory that overlaps ") + other.name);
}

/// No element is written twice, and none of `read` is written.
inline void require_writable(std::span<const Named> written, std::span<const Named> read) {
  for (const Named& target : written) {
    if (!target.tensor) continue;
    if (may_overlap_itself(target.tensor)) {
      throw Error(target.name, "a separate address for each element",
                  describe(target.tensor) + " with strides " + to_string(target.tensor.strides));
    }
    for (const Named& source : read) require_apart(target, source);
    for (const Named* earlier = written.data(); earlier != &target; ++earlier) {
      require_apart(target, *earlier);
    }
  }
}

inline std::string entry(const View& indices, Index at) {
  return std::to_string(indices.get<Index>(at)) + " at index " + std::to_string(at);
}

/// Bounds in host memory run from 0 to `tokens` and never fall.
inline void require_bounds(const View& cu_seqlens, Index tokens) {
  const Index last = cu_seqlens.shape[0] - 1;
  if (cu_seqlens.get<Index>(0) != 0) throw Error("cu_seqlens", "0 first", entry(cu_seqlens, 0));
  for (Index n = 1; n <= last; ++n) {
    if (cu_seqlens.get<Index>(n) < cu_seqlens.get<Index>(n - 1)) {
      throw Error("cu_seqlens", "bounds that never decrease",
                  entry(cu_seqlens, n) + " after " + entry(cu_seqlens, n - 1));
    }
  }
  if (cu_seqlens.get<Index>(last) != tokens) {
    throw Error("cu_seqlens", "T = " + std::to_string(tokens) + " last", entry(cu_seqlens, last));
  }
}

/// Slots in host memory lie in the pool, and none is named twice.
inline void require_slots(const View& slots, Index pool_size) {
  // One window of the pool at a time, so that the marks fit on the stack.
  constexpr Index kWindow = 16384;
  for (Index low = 0, next = 0; low < pool_size || low == 0; low = next) {
    std::bitset<kWindow> taken;
    next = max_of(pool_size, 1);
    for (Index n = 0; n < slots.shape[0]; ++n) {
      const auto slot = slots.get<Index>(n);
      if (slot >= pool_size) {
        throw Error("slots", "entries below the pool's size, " + std::to_string(pool_size),
                    entry(slots, n));
      }
      if (slot >= low + kWindow) next = min_of(next, slot);
      if (slot < low || slot >= low + kWindow) continue;
      const auto mark = static_cast<std::size_t>(slot - low);
      if (taken[mark]) throw Error("slots", "each slot at most once", "again " + entry(slots, n));
      taken[mark] = true;
    }
  }
}

}  // namespace qdelta::detail
