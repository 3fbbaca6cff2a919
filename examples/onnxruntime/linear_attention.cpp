// ONNX's LinearAttention as a custom operator of ONNX Runtime, in the domain "qdelta", on the C
// library. It has the standard operator's inputs, outputs and attributes, as of opset 29, and runs
// on the session's threads. in_a_session.py loads it.
#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>
#include <qdelta.h>

#include <algorithm>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

enum Input { kQuery, kKey, kValue, kPastState, kDecay, kBeta, kInputCount };
enum Output { kOutput, kPresentState, kStates, kOutputCount };
using Sizes = std::vector<int64_t>;

struct ElementType {
  ONNXTensorElementDataType onnx;
  int32_t qdelta;
};

constexpr ElementType kTypes[] = {{ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, QDELTA_F32},
                                  {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, QDELTA_F16},
                                  {ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, QDELTA_BF16}};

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
    require_ok(qdelta_create_cpu(1, &made));
    return std::unique_ptr<qdelta_executor, void (*)(qdelta_executor*)>(made, qdelta_destroy);
  }();
  return held.get();
}

/// The session's intra-op threads, as a qdelta_parallel_for and its pool.
struct SessionThreads {
  const OrtKernelContext* context;
  OrtStatus* failure = nullptr;

  /// ONNX Runtime does not tell its pool's size. Too high a count does little harm: the threads
  /// that it has take all the work, and the surplus bodies return at once.
  static int32_t count() {
    static const auto cores = static_cast<int32_t>(std::thread::hardware_concurrency());
    return std::max(cores, 1);
  }

  static void parallel_for(void* pool, int32_t count, void (*body)(void*, int32_t),
                           void* argument) {
    auto& self = *static_cast<SessionThreads*>(pool);
    auto call = [&](size_t i) { body(argument, static_cast<int32_t>(i)); };
    const auto run = [](void* closure, size_t i) { (*static_cast<decltype(call)*>(closure))(i); };
    self.failure = Ort::GetApi().KernelContext_ParallelFor(self.context, run,
                                                           static_cast<size_t>(count), 0, &call);
  }
};

template <class T>
T attribute_or(Ort::ConstKernelInfo info, const char* name, T fallback) {
  try {
    return info.GetAttribute<T>(name);
  } catch (const Ort::Exception&) {
    return fallback;
  }
}

/// An input or an output. One that the node leaves out is absent.
qdelta_tensor describe(const OrtValue* given) {
  if (given == nullptr) return {};
  const Ort::ConstValue value(given);
  const Ort::TensorTypeAndShapeInfo info = value.GetTensorTypeAndShapeInfo();
  const Sizes sizes = info.GetShape();
  require(!sizes.empty() && sizes.size() <= QDELTA_MAX_RANK, "expected tensors of 1 to 5 axes");
  qdelta_tensor tensor{};
  tensor.data = const_cast<void*>(value.GetTensorRawData());
  for (const ElementType& type : kTypes) {  // the schema admits no other
    if (type.onnx == info.GetElementType()) tensor.dtype = type.qdelta;
  }
  tensor.rank = static_cast<int32_t>(sizes.size());
  std::copy(sizes.begin(), sizes.end(), tensor.shape);
  return tensor;
}

qdelta_tensor input(const Ort::KernelContext& context, size_t index) {
  return index < context.GetInputCount() ? describe(context.GetInput(index)) : qdelta_tensor{};
}

qdelta_tensor output(const Ort::KernelContext& context, size_t index, const Sizes& sizes) {
  return index < context.GetOutputCount() ? describe(context.GetOutput(index, sizes))
                                          : qdelta_tensor{};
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
  explicit Kernel(Ort::ConstKernelInfo info)
      : query_heads_(info.GetAttribute<int64_t>("q_num_heads")),
        value_heads_(info.GetAttribute<int64_t>("kv_num_heads")),
        scale_(attribute_or(info, "scale", 0.0F)),
        rule_(attribute_or<std::string>(info, "update_rule", "gated_delta")),
        gated_(rule_ == "gated" || rule_ == "gated_delta"),
        delta_(rule_ == "delta" || rule_ == "gated_delta") {
    require(gated_ || delta_ || rule_ == "linear",
            "update_rule: expected linear, gated, delta or gated_delta, got " + rule_);
    require(attribute_or<int64_t>(info, "state_window", 0) == 0, "state_window: expected 0");
    require(query_heads_ > 0 && value_heads_ > 0,
            "q_num_heads and kv_num_heads: expected 1 or more");
    if (const auto heads = attribute_or<int64_t>(info, "v_num_heads", 0); heads != 0) {
      require(heads > 0 && query_heads_ == value_heads_ && heads % value_heads_ == 0,
              "v_num_heads: expected 0, or a multiple of kv_num_heads with as many q_num_heads, "
              "got " +
                  std::to_string(heads));
      key_heads_ = std::exchange(value_heads_, heads);
    }
  }

  OrtStatusPtr ComputeV2(OrtKernelContext* context) try {
    SessionThreads threads{context};
    compute(Ort::KernelContext(context), threads);
    return threads.failure;
  } catch (const std::exception& error) {
    return Ort::GetApi().CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  }

 private:
  [[nodiscard]] qdelta_inputs inputs(const Ort::KernelContext& context) const {
    qdelta_inputs in{};
    in.struct_size = sizeof in;
    in.q = split_heads(input(context, kQuery), query_heads_, "query");
    in.v = split_heads(input(context, kValue), value_heads_, "value");
    // The operator of com.microsoft has no v_num_heads, and lets there be fewer keys than
    // kv_num_heads. They have the size of the queries.
    const qdelta_tensor keys = input(context, kKey);
    const int64_t implied_heads = keys.shape[2] / std::max<int64_t>(in.q.shape[3], 1);
    in.k = split_heads(keys, key_heads_ > 0 ? key_heads_ : implied_heads, "key");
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

  void compute(const Ort::KernelContext& context, SessionThreads& threads) const {
    const qdelta_inputs in = inputs(context);
    const int64_t batch = in.q.shape[0];
    const int64_t tokens = in.q.shape[1];
    const int64_t key_dim = in.q.shape[3];
    const int64_t value_dim = in.v.shape[3];
    const int64_t heads = std::max(query_heads_, value_heads_);
    const qdelta_tensor out =
        split_heads(output(context, kOutput, {batch, tokens, heads * value_dim}), heads, "output");

    qdelta_states states{};
    states.struct_size = sizeof states;
    states.initial = input(context, kPastState);
    states.final = output(context, kPresentState, {batch, value_heads_, key_dim, value_dim});
    states.snapshots = output(context, kStates, {batch, tokens, value_heads_, key_dim, value_dim});

    qdelta_options options{};
    options.struct_size = sizeof options;
    options.parallel_for = SessionThreads::parallel_for;
    options.pool = &threads;
    options.thread_count = SessionThreads::count();
    require_ok(qdelta_forward(executor(), &in, &states, &out, &options));
  }

  int64_t query_heads_;
  int64_t value_heads_;
  int64_t key_heads_ = 0;  ///< if the attributes say
  float scale_;
  std::string rule_;
  bool gated_;
  bool delta_;
};

/// The schema, for one type of the tokens and one of the states.
struct Operator : Ort::CustomOpBase<Operator, Kernel, true> {
  Operator(const ElementType& tokens, const ElementType& states)
      : token_type(tokens.onnx), state_type(states.onnx) {}

  OrtStatusPtr CreateKernelV2(const OrtApi& api, const OrtKernelInfo* info, void** kernel) const
      try {
    *kernel = new Kernel(Ort::ConstKernelInfo(info));
    return nullptr;
  } catch (const std::exception& error) {
    return api.CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  }

  const char* GetName() const { return "LinearAttention"; }
  size_t GetInputTypeCount() const { return kInputCount; }
  size_t GetOutputTypeCount() const { return kOutputCount; }
  ONNXTensorElementDataType GetInputType(size_t index) const {
    return index == kPastState ? state_type : token_type;
  }
  ONNXTensorElementDataType GetOutputType(size_t index) const {
    return index == kOutput ? token_type : state_type;
  }
  OrtCustomOpInputOutputCharacteristic GetInputCharacteristic(size_t index) const {
    return index < kPastState ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
  }
  OrtCustomOpInputOutputCharacteristic GetOutputCharacteristic(size_t index) const {
    return index < kStates ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
  }

  ONNXTensorElementDataType token_type;
  ONNXTensorElementDataType state_type;
};

/// A node takes the first that fits its inputs. Without past_state, the states have the type of the
/// tokens, so those pairs come first.
std::vector<Operator> all_operators() {
  std::vector<Operator> all;
  for (const bool same : {true, false}) {
    for (const ElementType& tokens : kTypes) {
      for (const ElementType& states : kTypes) {
        if ((tokens.onnx == states.onnx) == same) all.emplace_back(tokens, states);
      }
    }
  }
  return all;
}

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
    static const std::vector<Operator> operators = all_operators();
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
