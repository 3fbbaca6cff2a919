#include "c/convert.hpp"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <string>

#include "qdelta/core/require.hpp"

namespace qdelta::c {
namespace {

using detail::Argument;

/// The sizes of the structs in the first release. Those of later ones are at least our own.
constexpr std::size_t kFirstInputs = offsetof(qdelta_inputs, lower_bound);
constexpr std::size_t kFirstStates = offsetof(qdelta_states, initial_slots);
constexpr std::size_t kFirstOptions = offsetof(qdelta_options, workspace);

template <class Struct>
std::size_t size_given(const char* name, const Struct* given, std::size_t first_size) {
  constexpr std::size_t kLargest = 4096;  // a size past this was never set
  if (given == nullptr) throw Error(name, "a pointer to a struct", "NULL");
  const std::size_t size = given->struct_size;
  if (size == first_size || (size >= sizeof(Struct) && size <= kLargest)) return size;
  throw Error(name + std::string(".struct_size"),
              "the size of the struct, " + std::to_string(sizeof(Struct)), std::to_string(size));
}

/// The caller's struct in our version. Fields that it lacks are zero, and those that we lack have
/// to be.
template <class Struct>
Struct current(const char* name, const Struct* given, std::size_t first_size = sizeof(Struct)) {
  const std::size_t size = size_given(name, given, first_size);
  const std::size_t known = std::min(size, sizeof(Struct));
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  if (std::any_of(bytes + known, bytes + size, [](auto byte) { return byte != 0; })) {
    throw Unsupported(name + std::string(": a field of a later version of qdelta.h is set"));
  }
  Struct ours{};
  std::memcpy(&ours, bytes, known);
  return ours;
}

void require_enumerator(const char* name, const char* type, std::int32_t value, Index count) {
  if (value >= 0 && value < count) return;
  throw Error(name, std::string("a value of enum qdelta_") + type, std::to_string(value));
}

MutableView to_view(const char* name, const qdelta_tensor& tensor, Device device) {
  if (tensor.rank == 0 && tensor.data == nullptr) return {};
  if (tensor.rank < 1 || tensor.rank > QDELTA_MAX_RANK) {
    throw Error(name, "a rank of 1 to 5", std::to_string(tensor.rank));
  }
  constexpr DType kTypes[] = {DType::f32,  DType::f64, DType::f16,
                              DType::bf16, DType::i32, DType::i64};
  require_enumerator(name, "dtype", tensor.dtype, std::ssize(kTypes));
  const auto rank = static_cast<std::size_t>(tensor.rank);
  MutableView view{tensor.data, kTypes[tensor.dtype], Dims(std::span(tensor.shape, rank)),
                   Dims(std::span(tensor.strides, rank)), device};
  const auto is_zero = [](Index stride) { return stride == 0; };
  if (tensor.strided == 0 && std::all_of(view.strides.begin(), view.strides.end(), is_zero)) {
    detail::require_addressable({name, view});
    view.strides = detail::row_major_strides(view.shape);
  }
  return view;
}

template <class Ours, class Theirs>
void convert_tensors(Ours& ours, const Theirs& theirs, Device device) {
  detail::for_each_tensor(
      [&](const Argument& argument, auto& view, const qdelta_tensor& tensor) {
        view = to_view(argument.name, tensor, device);
      },
      ours, theirs);
}

/// Zero leaves the default. The enumerations of qdelta.h have the values of the library's.
template <class Field, class Number>
void convert_option(const Argument& argument, Field& field, Number number) {
  if (number == 0) return;
  if constexpr (std::is_enum_v<Field>) {
    const char* type = argument.python != nullptr ? argument.python : argument.name;
    require_enumerator(argument.name, type, number, std::ssize(detail::kWords<Field>));
  }
  field = static_cast<Field>(number);
}

HostResources to_resources(const qdelta_options& options) {
  if (options.workspace_bytes < 0) {
    throw Error("workspace_bytes", "0 or more", std::to_string(options.workspace_bytes));
  }
  if (options.thread_count < (options.parallel_for != nullptr ? 1 : 0)) {
    throw Error("thread_count", "the number of the caller's threads",
                std::to_string(options.thread_count));
  }
  const Index shares = options.parallel_for != nullptr ? 1 : std::max(options.thread_count, 1);
  if (options.thread_index < 0 || options.thread_index >= shares) {
    throw Error("thread_index",
                options.parallel_for != nullptr ? "0 with parallel_for"
                                                : "0 to " + std::to_string(shares - 1),
                std::to_string(options.thread_index));
  }
  return {{options.workspace, options.workspace_bytes},
          {options.parallel_for, options.pool},
          options.thread_count,
          options.thread_index};
}

/// The structs of qdelta.h, where the table of arguments looks for them.
struct TheirCall {
  qdelta_inputs inputs;
  qdelta_states states;
  qdelta_options options;
};

struct TheirGradients {
  const qdelta_gradients& given;
  const qdelta_gradients& wanted;
};

constexpr int arguments_without_a_field() {
  const TheirCall call{};
  const qdelta_gradients all{};
  const TheirGradients gradients{all, all};
  int count = detail::kTensorCount;
  const auto add = [&](const auto&...) { ++count; };
  const auto subtract = [&](const auto&...) { --count; };
  detail::option_table(add);
  detail::for_each_tensor(subtract, call);
  detail::for_each_tensor(subtract, gradients);
  detail::for_each_option(subtract, call);
  return count;
}
// `out` is a parameter, and `lower_bound` lies outside `raw`.
static_assert(arguments_without_a_field() == 2, "qdelta.h lacks an argument of the table");

}  // namespace

Call to_call(const qdelta_inputs* inputs, const qdelta_states* states,
             const qdelta_options* options, Device device) {
  const TheirCall theirs{
      current("inputs", inputs, kFirstInputs),
      states != nullptr ? current("states", states, kFirstStates) : qdelta_states{},
      options != nullptr ? current("options", options, kFirstOptions) : qdelta_options{}};
  if (theirs.states.reserved != 0) {
    throw Error("states.reserved", "0", std::to_string(theirs.states.reserved));
  }
  Call call{.host = to_resources(theirs.options)};
  convert_tensors(call, theirs, device);
  detail::for_each_option([](auto&&... row) { convert_option(row...); }, call, theirs);
  if (theirs.inputs.has_scale != 0) call.inputs.scale = theirs.inputs.scale;
  if (theirs.states.has_padding_slot != 0) call.states.padding_slot = theirs.states.padding_slot;
  // Outside `raw`, which lies in the middle of its struct and so cannot grow.
  if (theirs.inputs.lower_bound != 0) call.inputs.raw.lower_bound = theirs.inputs.lower_bound;
  return call;
}

MutableView to_output(const qdelta_tensor* out, Device device) {
  if (out == nullptr) throw Error("out", "a pointer to a tensor", "NULL");
  return to_view("out", *out, device);
}

BothGradients to_gradients(const qdelta_gradients* gradients, Device device) {
  const qdelta_gradients all = current("gradients", gradients);
  BothGradients both;
  convert_tensors(both, TheirGradients{all, all}, device);
  return both;
}

void write_choice(const KernelChoice& choice, qdelta_kernel_choice* to) {
  const std::size_t size = size_given("choice", to, sizeof *to);
  *to = {size,
         choice.kernel,
         choice.reason,
         choice.obstacle,
         choice.workspace_bytes,
         static_cast<std::int32_t>(choice.method),
         0};
}

}  // namespace qdelta::c
