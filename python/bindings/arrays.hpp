// Between Python's arrays and views.
#pragma once

#include <vector>

#include "module.hpp"
#include "qdelta/core/tensor.hpp"

namespace qdelta::python {

/// Views of NumPy arrays or torch tensors. They are good while this object lives, with or without
/// the GIL. None gives an absent view.
class Arrays {
 public:
  Arrays();

  /// Copies nothing, but for a tensor that torch negates lazily.
  View read(const char* name, nb::handle array);
  MutableView write(const char* name, nb::handle array);
  /// The same, for an array that was just made.
  MutableView view_of(const char* name, nb::handle array);

  /// The CUDA device that the tensors are on, or -1.
  [[nodiscard]] int cuda_device() const { return cuda_device_; }

 private:
  MutableView view_of_numpy(const char* name, nb::handle array, bool writable);
  MutableView view_of_torch(const char* name, nb::handle tensor);

  std::vector<nb::object> owners_;
  int cuda_device_ = -1;
};

bool is_numpy(nb::handle array);
bool is_torch(nb::handle array);

/// A NumPy array that owns the tensor, or None if that is absent. bf16 comes as its uint16 bits.
nb::object to_numpy(Tensor tensor);

}  // namespace qdelta::python
