// nb::ndarray is not used to read arrays: it has no type for NumPy's bfloat16, and torch's
// __dlpack__ method, which it calls, takes longer than a whole small call does here.
#include "arrays.hpp"

#include <dlpack/dlpack.h>
#include <nanobind/ndarray.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "gil.hpp"

namespace qdelta::python {
namespace {

/// What `__array_struct__` points to in NumPy's array interface protocol.
struct ArrayInterface {
  static constexpr int kNativeByteOrder = 0x200;
  static constexpr int kWritable = 0x400;

  int two;
  int rank;
  char kind;
  int item_size;
  int flags;
  const Py_intptr_t* shape;
  const Py_intptr_t* strides;
  void* data;
};

#if DLPACK_MAJOR_VERSION * 100 + DLPACK_MINOR_VERSION < 102
/// The table of C functions that an array type offers, which dlpack.h has from 1.2 on.
struct DLPackExchangeAPI {
  struct {
    struct {
      std::uint32_t major, minor;
    } version;
    const void* prev_api;
  } header;
  void (*unused[3])();
  int (*dltensor_from_py_object_no_sync)(void* array, DLTensor* description);
};
#endif
using Describe = decltype(DLPackExchangeAPI::dltensor_from_py_object_no_sync);

/// Unlike isinstance, it never calls into Python.
bool has_type(nb::handle object, nb::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
}

/// `tensor.name()`, which may release the GIL.
nb::object call_method(nb::handle tensor, nb::handle name) {
  return sleeping_at_exit([&] { return tensor.attr(name)(); });
}

/// Whether the tensor's memory holds its negative, as that of `z.conj().imag` does.
bool is_negated(nb::handle tensor) {
  static const nb::handle kIsNeg = PyUnicode_InternFromString("is_neg");
  return call_method(tensor, kIsNeg).is(Py_True);
}

std::string attribute_text(nb::handle object, const char* name) {
  const nb::object value = object.attr(name);
  return nb::str(nb::handle(value)).c_str();
}

std::optional<DType> number_type(bool floating, bool integer, int bytes) {
  for (const DType type : {DType::f32, DType::f64, DType::f16, DType::i64, DType::i32}) {
    if (size_of(type) == bytes && (is_floating(type) ? floating : integer)) return type;
  }
  return std::nullopt;
}

DType known_type(const char* name, nb::handle array, std::optional<DType> type) {
  if (type) return *type;
  throw Error(name, "float64, float32, float16, bfloat16, int64 or int32",
              attribute_text(array, "dtype"));
}

template <class Size>
Dims dims_of(const char* name, const Size* values, int rank) {
  if (rank < 1 || rank > kMaxRank) throw Error(name, "1 to 5 axes", std::to_string(rank));
  Index copied[kMaxRank] = {};
  for (int axis = 0; axis < rank; ++axis) copied[axis] = values[axis];
  return Dims(std::span<const Index>(copied, static_cast<std::size_t>(rank)));
}

template <class Content>
const Content& content_of(nb::handle capsule, const char* label) {
  const void* content = PyCapsule_GetPointer(capsule.ptr(), label);
  if (content == nullptr) throw nb::python_error();
  return *static_cast<const Content*>(content);
}

/// Null if torch has no such function. It takes a tenth as long as `to_dlpack`.
Describe find_torch_describe() {
  const nb::object capsule = nb::getattr(nb::module_::import_("torch").attr("Tensor"),
                                         "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* kLabel = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kLabel) == 0) return nullptr;
  const auto& api = content_of<DLPackExchangeAPI>(capsule, kLabel);
  return api.header.version.major == 1 ? api.dltensor_from_py_object_no_sync : nullptr;
}

/// Describes a torch tensor, and returns what keeps the description valid.
nb::object describe_torch(nb::handle tensor, DLTensor& description) {
  // Not set by a static's initialiser, whose lock could deadlock with the GIL.
  static std::optional<Describe> describe;
  if (!describe) describe = find_torch_describe();
  if (*describe != nullptr) {
    if ((*describe)(tensor.ptr(), &description) != 0) throw nb::python_error();
    return nb::borrow(tensor);
  }
  static nb::handle to_dlpack;
  nb::object capsule = imported(to_dlpack, "torch.utils.dlpack", "to_dlpack")(tensor);
  description = content_of<DLManagedTensor>(capsule, "dltensor").dl_tensor;
  return capsule;
}

}  // namespace

bool is_numpy(nb::handle array) {
  static nb::handle type;
  return has_type(array, imported(type, "numpy", "ndarray"));
}

bool is_torch(nb::handle array) {
  static nb::handle type;
  if (!type.is_valid()) {
    // Only a process that has imported torch can have its tensors.
    const nb::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (!torch.is_valid() || torch.is_none()) return false;
  }
  return has_type(array, imported(type, "torch", "Tensor"));
}

Arrays::Arrays() {
  constexpr std::size_t kUsualCount = 20;
  owners_.reserve(kUsualCount);
}

View Arrays::read(const char* name, nb::handle array) {
  if (array.is_none()) return {};
  if (is_numpy(array)) return view_of_numpy(name, array, false);
  if (is_torch(array) && is_negated(array)) {
    return view_of_torch(name, call_method(array, nb::str("resolve_neg")));
  }
  return view_of(name, array);
}

MutableView Arrays::write(const char* name, nb::handle array) {
  if (array.is_none()) return {};
  if (is_torch(array) && is_negated(array)) {
    throw Error(name, "a tensor that can be written", "one that torch negates lazily");
  }
  return view_of(name, array);
}

MutableView Arrays::view_of(const char* name, nb::handle array) {
  if (is_numpy(array)) return view_of_numpy(name, array, true);
  if (is_torch(array)) return view_of_torch(name, array);
  throw Error(name, "a NumPy array or a torch tensor", nb::inst_name(array).c_str());
}

MutableView Arrays::view_of_numpy(const char* name, nb::handle array, bool writable) {
  const auto& from =
      content_of<ArrayInterface>(owners_.emplace_back(array.attr("__array_struct__")), nullptr);
  std::optional<DType> type = number_type(from.kind == 'f', from.kind == 'i', from.item_size);
  if (!type && attribute_text(array.attr("dtype"), "type") == "<class 'ml_dtypes.bfloat16'>") {
    type = DType::bf16;
  }
  MutableView view{from.data, known_type(name, array, type), dims_of(name, from.shape, from.rank),
                   dims_of(name, from.strides, from.rank)};
  if ((from.flags & ArrayInterface::kNativeByteOrder) == 0) {
    throw Error(name, "this machine's byte order", attribute_text(array, "dtype"));
  }
  if (writable && (from.flags & ArrayInterface::kWritable) == 0) {
    throw Error(name, "a writable array", "a read-only one");
  }
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] % from.item_size != 0) {
      throw Error(name, "strides of whole elements", attribute_text(array, "strides") + " bytes");
    }
    view.strides[axis] /= from.item_size;
  }
  return view;
}

MutableView Arrays::view_of_torch(const char* name, nb::handle tensor) {
  DLTensor from{};
  try {
    owners_.push_back(describe_torch(tensor, from));
  } catch (const nb::python_error& error) {
    const std::string cause = nb::str(error.value()).c_str();  // a C++ backtrace may follow
    throw Error(name, "a dense tensor in host or CUDA memory",
                "one that torch cannot export: " + cause.substr(0, cause.find('\n')));
  }
  const std::uint8_t code = from.dtype.code;
  const std::optional<DType> type =
      code == kDLBfloat ? DType::bf16
                        : number_type(code == kDLFloat, code == kDLInt, from.dtype.bits / 8);
  const Dims shape = dims_of(name, from.shape, from.ndim);
  MutableView view{static_cast<std::byte*>(from.data) + from.byte_offset,
                   known_type(name, tensor, type), shape,
                   from.strides != nullptr ? dims_of(name, from.strides, from.ndim)
                                           : detail::row_major_strides(shape)};
  const DLDeviceType where = from.device.device_type;
  if (where == kDLCPU || where == kDLCUDAHost) return view;
  if (where != kDLCUDA) {
    throw Error(name, "host or CUDA memory", attribute_text(tensor, "device"));
  }
  if (cuda_device_ >= 0 && cuda_device_ != from.device.device_id) {
    throw Error(name, "cuda:" + std::to_string(cuda_device_), attribute_text(tensor, "device"));
  }
  cuda_device_ = from.device.device_id;
  return view.on(Device::cuda);
}

nb::object to_numpy(Tensor tensor) {
  if (!tensor) return nb::none();
  const DType type = tensor.dtype();
  const DLDataTypeCode code = type == DType::bf16 ? kDLUInt : is_floating(type) ? kDLFloat : kDLInt;
  std::array<std::size_t, kMaxRank> shape{};
  std::copy(tensor.shape().begin(), tensor.shape().end(), shape.begin());
  const auto rank = static_cast<std::size_t>(tensor.shape().rank());

  auto held = std::make_unique<Tensor>(std::move(tensor));
  const nb::capsule owner(held.get(), [](void* p) noexcept { delete static_cast<Tensor*>(p); });
  return nb::cast(nb::ndarray<nb::numpy>(
      held.release()->view().data, rank, shape.data(), owner, nullptr,
      {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(type)), 1}));
}

}  // namespace qdelta::python
