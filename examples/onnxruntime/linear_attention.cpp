// ONNX's LinearAttention as a custom operator of ONNX Runtime, in the domain "qdelta", on the C
// library. It has the standard operator's inputs, outputs and attributes. in_a_session.py loads it.
#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>
#include <qdelta.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

namespace {

enum Input { kQuery, kKey, kValue, kPastState, kDecay, kBeta, kInputCount };
using Sizes = std::vector<int64_t>;

void require(bool holds, const std::string& cause) {
  if (!holds) throw Ort::Exception("qdelta.LinearAttention: " + cause, ORT_INVALID_ARGUMENT);
}

void require_ok(qdelta_status status) {
  if (status != QDELTA_OK) require(false, qdelta_last_error());
}

/// A session may run on several threads at once. All its layers share each thread's scratch.
qdelta_executor* executor() {
  thread_local const auto held = [] {
    qdelta_executor* made = nullptr;
    require_ok(qdelta_create_cpu(0, &made));
    return std::unique_ptr<qdelta_executor, void (*)(qdelta_executor*)>(made, qdelta_destroy);
  }();
  return held.get();
}

template <class T>
T attribute_or(Ort::ConstKernelInfo info, const char* name, T fallback) {
  try {
    return info.GetAttribute<T>(name);
  } catch (const Ort::Exception&) {
    return fallback;
  }
}

qdelta_tensor describe(const void* data, int32_t dtype, const Sizes& sizes) {
  require(sizes.size() <= QDELTA_MAX_RANK, "a tensor has more than 5 axes");
  qdelta_tensor tensor{};
  tensor.data = const_cast<void*>(data);
  tensor.dtype = dtype;
  tensor.rank = static_cast<int32_t>(sizes.size());
  std::copy(sizes.begin(), sizes.end(), tensor.shape);
  return tensor;
}

/// [B, T, H·D] as [B, T, H, D].
qdelta_tensor split_heads(qdelta_tensor tensor, int64_t heads, const std::string& name) {
  require(tensor.rank == 3 && heads > 0 && tensor.shape[2] % heads == 0,
          name + ": expected [B, T, H * D] with H = " + std::to_string(heads));
  tensor.rank = 4;
  tensor.shape[3] = tensor.shape[2] / heads;
  tensor.shape[2] = heads;
  return tensor;
}

class Kernel {
 public:
  Kernel(Ort::ConstKernelInfo info, int32_t dtype)
      : dtype_(dtype),
        query_heads_(info.GetAttribute<int64_t>("q_num_heads")),
        value_heads_(info.GetAttribute<int64_t>("kv_num_heads")),
        scale_(attribute_or(info, "scale", 0.0F)),
        rule_(attribute_or<std::string>(info, "update_rule", "gated_delta")),
        gated_(rule_ == "gated" || rule_ == "gated_delta"),
        delta_(rule_ == "delta" || rule_ == "gated_delta") {
    require(gated_ || delta_ || rule_ == "linear",
            "update_rule: expected linear, gated, delta or gated_delta, got " + rule_);
    require(attribute_or<int64_t>(info, "state_window", 0) == 0, "state_window: expected 0");
  }

  OrtStatusPtr ComputeV2(OrtKernelContext* context) try {
    compute(Ort::KernelContext(context));
    return nullptr;
  } catch (const std::exception& error) {
    return Ort::GetApi().CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  }

 private:
  [[nodiscard]] qdelta_tensor input(const Ort::KernelContext& context, size_t index) const {
    if (index >= context.GetInputCount()) return {};
    const Ort::ConstValue value = context.GetInput(index);
    if (value == nullptr) return {};
    return describe(value.GetTensorRawData(), dtype_, value.GetTensorTypeAndShapeInfo().GetShape());
  }

  [[nodiscard]] qdelta_inputs inputs(const Ort::KernelContext& context) const {
    qdelta_inputs in{};
    in.struct_size = sizeof in;
    in.q = split_heads(input(context, kQuery), query_heads_, "query");
    in.v = split_heads(input(context, kValue), value_heads_, "value");
    // The keys have the size of the queries. Models such as Qwen3.5 have fewer of them than states.
    const qdelta_tensor keys = input(context, kKey);
    in.k = split_heads(keys, keys.shape[2] / std::max<int64_t>(in.q.shape[3], 1), "key");
    in.log_decay = input(context, kDecay);
    in.beta = input(context, kBeta);
    require(gated_ == (in.log_decay.rank > 0) && delta_ == (in.beta.rank > 0),
            "update_rule " + rule_ + (gated_ ? " needs decay" : " takes no decay") +
                (delta_ ? " and needs beta" : " and takes no beta"));
    if (gated_ && in.log_decay.shape[2] != value_heads_) {
      in.log_decay = split_heads(in.log_decay, value_heads_, "decay");
    }
    in.scale = scale_;
    return in;
  }

  void compute(const Ort::KernelContext& context) const {
    const qdelta_inputs in = inputs(context);
    const int64_t batch = in.q.shape[0];
    const int64_t heads = std::max(query_heads_, value_heads_);
    const auto output = [&](size_t index, const Sizes& sizes) {
      return describe(context.GetOutput(index, sizes).GetTensorMutableRawData(), dtype_, sizes);
    };
    const qdelta_tensor out =
        split_heads(output(0, {batch, in.q.shape[1], heads * in.v.shape[3]}), heads, "output");
    qdelta_states states{};
    states.struct_size = sizeof states;
    states.initial = input(context, kPastState);
    states.final = output(1, {batch, value_heads_, in.q.shape[3], in.v.shape[3]});
    require_ok(qdelta_forward(executor(), &in, &states, &out, nullptr));
  }

  int32_t dtype_;
  int64_t query_heads_;
  int64_t value_heads_;
  float scale_;
  std::string rule_;
  bool gated_;
  bool delta_;
};

/// The schema, for one element type.
struct Operator : Ort::CustomOpBase<Operator, Kernel, true> {
  Operator(ONNXTensorElementDataType theirs, int32_t ours) : onnx_type(theirs), dtype(ours) {}

  OrtStatusPtr CreateKernelV2(const OrtApi& api, const OrtKernelInfo* info, void** kernel) const
      try {
    *kernel = new Kernel(Ort::ConstKernelInfo(info), dtype);
    return nullptr;
  } catch (const std::exception& error) {
    return api.CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  }

  const char* GetName() const { return "LinearAttention"; }
  size_t GetInputTypeCount() const { return kInputCount; }
  size_t GetOutputTypeCount() const { return 2; }
  ONNXTensorElementDataType GetInputType(size_t) const { return onnx_type; }
  ONNXTensorElementDataType GetOutputType(size_t) const { return onnx_type; }
  OrtCustomOpInputOutputCharacteristic GetInputCharacteristic(size_t index) const {
    return index < kPastState ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
  }

  ONNXTensorElementDataType onnx_type;
  int32_t dtype;
};

}  // namespace

/// What `SessionOptions.register_custom_ops_library` calls.
extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(
    OrtSessionOptions* options, const OrtApiBase* base) {
  const OrtApi* api = base->GetApi(ORT_API_VERSION);
  if (api == nullptr) {
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "qdelta was built for a later ONNX Runtime");
  }
  Ort::InitApi(api);
  try {
    static const Operator operators[] = {{ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, QDELTA_F32},
                                         {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, QDELTA_F16}};
    // Sessions keep pointing at the domain, so it is never released.
    static OrtCustomOpDomain* const domain = [] {
      Ort::CustomOpDomain made("qdelta");
      for (const Operator& one : operators) made.Add(&one);
      return made.release();
    }();
    return api->AddCustomOpDomain(options, domain);
  } catch (const std::exception& error) {
    return api->CreateStatus(ORT_FAIL, error.what());
  }
}
