#include "c/convert.hpp"

#include <algorithm>
#include <span>
#include <string>

#include "qdelta/core/require.hpp"

namespace qdelta::c {
namespace {

// The library's value for each value of an enumeration of qdelta.h.
constexpr DType kTypes[] = {DType::f32,  DType::f64, DType::f16,
                            DType::bf16, DType::i32, DType::i64};
constexpr Rule kRules[] = {Rule::automatic, Rule::linear, Rule::deltanet, Rule::gdn, Rule::qdelta};
constexpr HeadMap kHeadMaps[] = {HeadMap::interleaved, HeadMap::tiled};
constexpr StateLayout kLayouts[] = {StateLayout::kv, StateLayout::vk};
constexpr Method kMethods[] = {Method::automatic, Method::recurrent, Method::chunked};
constexpr Precision kPrecisions[] = {Precision::automatic, Precision::f32, Precision::f64};

template <class Value, std::size_t kCount>
Value to_enum(const char* name, const char* type, std::int32_t value, const Value (&all)[kCount]) {
  if (value >= 0 && static_cast<std::size_t>(value) < kCount) return all[value];
  throw Error(name, std::string("a value of enum ") + type, std::to_string(value));
}

/// A struct from a later header is taken if the fields that we do not know are at their defaults.
template <class Struct>
const Struct& sized(const char* name, const Struct* given) {
  constexpr std::size_t kLargest = 4096;  // a size past this was never set
  if (given == nullptr) throw Error(name, "a pointer to a struct", "NULL");
  const std::size_t size = given->struct_size;
  if (size < sizeof(Struct) || size > kLargest) {
    throw Error(name + std::string(".struct_size"),
                "the size of the struct, " + std::to_string(sizeof(Struct)), std::to_string(size));
  }
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  if (std::any_of(bytes + sizeof(Struct), bytes + size, [](auto byte) { return byte != 0; })) {
    throw Unsupported(name + std::string(": a field of a later version of qdelta.h is set"));
  }
  return *given;
}

MutableView to_view(const char* name, const qdelta_tensor& tensor, Device device) {
  if (tensor.rank == 0 && tensor.data == nullptr) return {};
  if (tensor.rank < 1 || tensor.rank > QDELTA_MAX_RANK) {
    throw Error(name, "a rank of 1 to 5", std::to_string(tensor.rank));
  }
  const auto rank = static_cast<std::size_t>(tensor.rank);
  MutableView view{tensor.data, to_enum(name, "qdelta_dtype", tensor.dtype, kTypes),
                   Dims(std::span(tensor.shape, rank)), Dims(std::span(tensor.strides, rank)),
                   device};
  const auto is_zero = [](Index stride) { return stride == 0; };
  if (tensor.strided == 0 && std::all_of(view.strides.begin(), view.strides.end(), is_zero)) {
    detail::require_addressable({name, view});
    view.strides = detail::row_major_strides(view.shape);
  }
  return view;
}

}  // namespace

MutableView to_output(const qdelta_tensor* out, Device device) {
  if (out == nullptr) throw Error("out", "a pointer to a tensor", "NULL");
  return to_view("out", *out, device);
}

Inputs to_inputs(const qdelta_inputs* inputs, Device device) {
  const qdelta_inputs& in = sized("inputs", inputs);
  const bool scaled = in.has_scale != 0 || in.scale != 0;
  return {.q = to_view("q", in.q, device),
          .k = to_view("k", in.k, device),
          .v = to_view("v", in.v, device),
          .log_decay = to_view("log_decay", in.log_decay, device),
          .beta = to_view("beta", in.beta, device),
          .lambda = to_view("lambda", in.lambda, device),
          .x = to_view("x", in.x, device),
          .cu_seqlens = to_view("cu_seqlens", in.cu_seqlens, device),
          .raw = {.decay = to_view("raw.decay", in.raw.decay, device),
                  .a = to_view("raw.a", in.raw.a, device),
                  .a_log = to_view("raw.a_log", in.raw.a_log, device),
                  .dt_bias = to_view("raw.dt_bias", in.raw.dt_bias, device),
                  .beta_logit = to_view("raw.beta_logit", in.raw.beta_logit, device),
                  .lambda_logit = to_view("raw.lambda_logit", in.raw.lambda_logit, device),
                  .beta_max = in.raw.beta_max != 0 ? in.raw.beta_max : 1.0},
          .rule = to_enum("rule", "qdelta_rule", in.rule, kRules),
          .scale = scaled ? std::optional(in.scale) : std::nullopt,
          .l2norm = in.l2norm != 0,
          .head_map = to_enum("head_map", "qdelta_head_map", in.head_map, kHeadMaps)};
}

States to_states(const qdelta_states* states, Device device) {
  if (states == nullptr) return {};
  const qdelta_states& given = sized("states", states);
  if (given.reserved != 0) throw Error("states.reserved", "0", std::to_string(given.reserved));
  return {.initial = to_view("initial_state", given.initial, device),
          .final = to_view("final_state", given.final, device),
          .layout = to_enum("layout", "qdelta_state_layout", given.layout, kLayouts),
          .slots = to_view("slots", given.slots, device),
          .snapshots = to_view("snapshots", given.snapshots, device),
          .snapshot_every = given.snapshot_every != 0 ? given.snapshot_every : 1};
}

Options to_options(const qdelta_options* options) {
  if (options == nullptr) return {};
  const qdelta_options& given = sized("options", options);
  return {.method = to_enum("method", "qdelta_method", given.method, kMethods),
          .chunk = given.chunk,
          .precision = to_enum("precision", "qdelta_precision", given.precision, kPrecisions)};
}

BothGradients to_gradients(const qdelta_gradients* gradients, Device device) {
  const qdelta_gradients& all = sized("gradients", gradients);
  return {{.out = to_view("grad_out", all.out, device),
           .final_state = to_view("grad_final_state", all.final_state, device)},
          {.q = to_view("grad_q", all.q, device),
           .k = to_view("grad_k", all.k, device),
           .v = to_view("grad_v", all.v, device),
           .log_decay = to_view("grad_log_decay", all.log_decay, device),
           .beta = to_view("grad_beta", all.beta, device),
           .lambda = to_view("grad_lambda", all.lambda, device),
           .x = to_view("grad_x", all.x, device),
           .initial_state = to_view("grad_initial_state", all.initial_state, device)}};
}

}  // namespace qdelta::c
