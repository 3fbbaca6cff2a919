// Checks on single arguments. They allocate only to throw.
#pragma once

#include <cstdint>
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
  QDELTA_FAIL(argument.name, symbols + (" = " + to_string(expected)), describe(argument.tensor));
}

inline void require_absent(const Named& argument, const char* reason) {
  if (!argument.tensor) return;
  QDELTA_FAIL(argument.name, std::string("none, because ") + reason, describe(argument.tensor));
}

/// For an argument that means nothing without another.
inline void require_beside(const Named& argument, const char* other_name, const View& other) {
  if (!argument.tensor || other) return;
  QDELTA_FAIL(argument.name, Phrase{"none, because ", other_name, " is not given"},
              Phrase{describe(argument.tensor)});
}

/// Every offset in bytes has to fit an Index, with room to add an address.
inline void require_addressable(const Named& argument) {
  const View& tensor = argument.tensor;
  constexpr double kLimit = 0x1p56;
  double elements = 1;
  double reach = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] < 0) QDELTA_FAIL(argument.name, "no negative size", describe(tensor));
    const auto size = static_cast<double>(max_of(tensor.shape[axis], 1));
    const auto stride = static_cast<double>(tensor.strides[axis]);
    elements *= size;
    reach += size * (stride < 0 ? -stride : stride);
  }
  if (tensor.strides.rank() != tensor.rank() || elements > kLimit || reach > kLimit) {
    QDELTA_FAIL(argument.name, "a shape and strides that fit in memory",
                describe(tensor) + " with strides " + to_string(tensor.strides));
  }
}

/// The view can be used at all: right kind of type, right device, and a sound pointer.
inline void require_usable(const Named& argument, Device device, bool floating = true) {
  const View& tensor = argument.tensor;
  if (!tensor) return;
  if (is_floating(tensor.dtype) != floating) {
    QDELTA_FAIL(argument.name, floating ? "f64, f32, f16 or bf16" : "i32 or i64",
                name_of(tensor.dtype));
  }
  if (tensor.device != device) {
    const auto memory = [](Device where) {
      return where == Device::cpu ? "host memory" : "CUDA memory";
    };
    QDELTA_FAIL(argument.name, memory(device), memory(tensor.device));
  }
  require_addressable(argument);
  if (tensor.data == nullptr && tensor.size() > 0) {
    QDELTA_FAIL(argument.name, "memory for " + describe(tensor), "a null pointer");
  }
  const Index excess = byte_range(tensor).first & (size_of(tensor.dtype) - 1);
  if (excess != 0) {
    QDELTA_FAIL(argument.name, std::string("a pointer aligned for ") + name_of(tensor.dtype),
                "one that is " + std::to_string(excess) + " bytes off");
  }
}

inline void require_distinct_elements(const Named& written) {
  const View& tensor = written.tensor;
  if (!may_overlap_itself(tensor)) return;
  QDELTA_FAIL(written.name, "a separate address for each element",
              describe(tensor) + " with strides " + to_string(tensor.strides));
}

inline void require_apart(const Named& written, const char* other_name, const View& other) {
  if (!may_overlap(written.tensor, other)) return;
  QDELTA_FAIL(written.name, Phrase{"memory of its own"},
              Phrase{"memory that overlaps ", other_name});
}

}  // namespace qdelta::detail
