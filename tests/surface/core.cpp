// What <qdelta/qdelta.hpp> promises.
#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "qdelta/cuda/error.hpp"
#include "qdelta/qdelta.hpp"
#include "surface/pin.hpp"

namespace qdelta::test {
namespace {

static_assert(QDELTA_VERSION_MAJOR + QDELTA_VERSION_MINOR + QDELTA_VERSION_PATCH > 0);
static_assert(std::same_as<Index, std::int64_t> && kMaxRank >= 5);

TEST_CASE("the enumerators") {
  static_assert(
      count_from_zero({DType::f64, DType::f32, DType::f16, DType::bf16, DType::i64, DType::i32}));
  static_assert(count_from_zero({Device::cpu, Device::cuda}));
  static_assert(
      count_from_zero({Rule::automatic, Rule::linear, Rule::deltanet, Rule::gdn, Rule::qdelta}));
  static_assert(count_from_zero({Decay::none, Decay::per_head, Decay::per_key}));
  static_assert(count_from_zero({HeadMap::interleaved, HeadMap::tiled}));
  static_assert(count_from_zero({StateLayout::kv, StateLayout::vk}));
  static_assert(count_from_zero({Method::automatic, Method::recurrent, Method::chunked}));
  static_assert(
      count_from_zero({Precision::automatic, Precision::f32, Precision::f64, Precision::bf16}));
  CHECK(names_of<DType>(6) == "f64 f32 f16 bf16 i64 i32");
  CHECK(names_of<Rule>(5) == "auto linear deltanet gdn qdelta");
  CHECK(names_of<Method>(3) == "auto recurrent chunked");
}

TEST_CASE("the fields of a call's arguments") {
  using I = Inputs;
  Fields<I>()
      .next<View>({&I::q, &I::k, &I::v, &I::log_decay, &I::beta, &I::lambda, &I::x, &I::cu_seqlens})
      .next<RawGates>({&I::raw})
      .next<Rule>(&I::rule, Rule::automatic)
      .next<std::optional<double>>({&I::scale})
      .next<bool>(&I::l2norm, false)
      .next<HeadMap>(&I::head_map, HeadMap::interleaved);
  using R = RawGates;
  Fields<R>()
      .next<View>({&R::decay, &R::a, &R::a_log, &R::dt_bias, &R::beta_logit, &R::lambda_logit})
      .next<double>(&R::beta_max, 1)
      .next<std::optional<double>>({&R::lower_bound});
  Fields<States>()
      .next<View>({&States::initial})
      .next<MutableView>({&States::final})
      .next<StateLayout>(&States::layout, StateLayout::kv)
      .next<View>({&States::slots})
      .next<MutableView>({&States::snapshots})
      .next<Index>(&States::snapshot_every, 1)
      .next<View>({&States::initial_slots, &States::snapshot_slots, &States::commit})
      .next<std::optional<Index>>({&States::padding_slot});
  Fields<KernelChoice>()
      .next<const char*>({&KernelChoice::kernel})
      .next<Method>(&KernelChoice::method, Method::automatic)
      .next<Index>(&KernelChoice::workspace_bytes, 0)
      .next<const char*>({&KernelChoice::reason, &KernelChoice::obstacle});
  Fields<Workspace>().next<void*>(&Workspace::data, nullptr).next<Index>(&Workspace::bytes, 0);
  Fields<Options>()
      .next<Method>(&Options::method, Method::automatic)
      .next<Index>(&Options::chunk, 0)
      .next<Precision>(&Options::precision, Precision::automatic)
      .next<bool>(&Options::batch_invariant, false);
  Fields<OutputGradients>().next<View>({&OutputGradients::out, &OutputGradients::final_state});
  using G = InputGradients;
  Fields<G>().next<MutableView>(
      {&G::q, &G::k, &G::v, &G::log_decay, &G::beta, &G::lambda, &G::x, &G::initial_state});
  Fields<CpuOptions>().next<int>(&CpuOptions::threads, 0);
  Fields<Shape>().next<Index>({&Shape::batch, &Shape::tokens, &Shape::query_heads,
                               &Shape::key_heads, &Shape::value_heads, &Shape::key_dim,
                               &Shape::value_dim, &Shape::sequences});
  Fields<View>()
      .next<const void*>(&View::data, nullptr)
      .next<DType>(&View::dtype, DType::f32)
      .next<Dims>({&View::shape, &View::strides})
      .next<Device>(&View::device, Device::cpu);
}

TEST_CASE("the defaults of tensors and states") {
  CHECK(Tensor({2, 3}).dtype() == DType::f32);
  const Shape shape{1, 9, 2, 2, 2, 3, 5, 1};
  CHECK(state_shape(shape) == Dims{1, 2, 3, 5});
  const State state(shape);
  CHECK((state.layout() == StateLayout::kv && state.view().dtype == DType::f32));
}

[[maybe_unused]] void pin_numbers(const Dims& dims, std::span<const Index> sizes,
                                  const Error& error) {
  static_assert(sizeof(bf16) == 2 && sizeof(fp16) == 2);
  static_assert(std::is_trivial_v<bf16> && std::is_trivial_v<fp16>);
  PIN_CALL(std::uint16_t, bf16(1.0F).bits);
  PIN_CALL(std::uint16_t, fp16(1.0F).bits);
  PIN_CALL(float, static_cast<float>(bf16()) + static_cast<float>(fp16()));
  static_assert(Element<const float> && !Element<char> && DTypeOf<double>::value == DType::f64);
  static_assert(dtype_of<bf16> == DType::bf16 && dtype_of<fp16> == DType::f16);
  static_assert(dtype_of<int> == DType::i32 && dtype_of<long long> == DType::i64);
  static_assert(is_floating(DType::bf16) && size_of(DType::bf16) == 2);

  PIN_CALL(bool, Dims{1, 2} == Dims(sizes));
  PIN_CALL(int, dims.rank());
  PIN_CALL(Index, dims[0]);
  PIN_CALL(Index&, Dims()[0]);
  PIN_CALL(std::ptrdiff_t, dims.end() - dims.begin());
  PIN_CALL(Dims, dims.with(0, 1).without(0));
  PIN_CALL(std::string, to_string(dims));

  static_assert(std::derived_from<Error, std::invalid_argument>);
  static_assert(std::derived_from<CudaError, std::runtime_error>);
  static_assert(std::constructible_from<Error, std::string, std::string, std::string>);
  PIN_CALL(std::string, error.argument());
  static_assert(std::same_as<ErrorHandler, void (*)(const Error&)>);
  PIN_CALL(ErrorHandler, set_error_handler(nullptr));
}

[[maybe_unused]] void pin_views(float* pointer, const bf16* constant, std::vector<float>& vector,
                                const std::array<int, 2>& array, Eigen::MatrixXf& matrix,
                                const MutableView& v) {
  static_assert(std::same_as<View, BasicView<const void>> &&
                std::same_as<MutableView, BasicView<void>>);
  static_assert(std::convertible_to<MutableView, View> && !std::convertible_to<View, MutableView>);
  PIN_CALL(MutableView, view(pointer, {2, 3}));
  PIN_CALL(View, view(constant, {2, 3}, {1, 2}));
  PIN_CALL(MutableView, view(vector, {2, 3}));
  PIN_CALL(MutableView, view(std::span(vector)));
  PIN_CALL(View, view(array));
  PIN_CALL(MutableView, view(matrix));
  PIN_CALL(MutableView, view(matrix.topRows(2), {1, 2, 1, 3}));
  PIN_CALL(bool, static_cast<bool>(v));
  PIN_CALL(int, v.rank());
  PIN_CALL(Index, v.size());
  PIN_CALL(Index, v.offset(1, 2));
  PIN_CALL(double, v.get(1, 2));
  PIN_CALL(Index, v.get<Index>(1));
  PIN_CALL(void, v.set(0.5, 1, 2));
  PIN_CALL(MutableView,
           v.slice(0, 1, 2).select(0, 1).transposed(0, 1).reshaped({6}).on(Device::cuda));
  PIN_CALL(void, copy(View(), v));
  PIN_CALL(void, fill(v, 0.5));
}

[[maybe_unused]] void pin_owners(Tensor& tensor, const Tensor& constant, State& state,
                                 const Inputs& in) {
  static_assert(std::copyable<Tensor> && std::default_initializable<Tensor> &&
                std::copyable<State>);
  static_assert(std::convertible_to<Tensor&, MutableView> && std::convertible_to<Tensor, View>);
  static_assert(std::convertible_to<State&, States>);
  PIN_CALL(Tensor, Tensor({2, 3}, DType::f64));
  PIN_CALL(Tensor, Tensor(in.q));
  PIN_CALL(Tensor, Tensor(in.q, DType::f64));
  PIN_CALL(bool, static_cast<bool>(constant));
  PIN_CALL(const Dims&, constant.shape());
  PIN_CALL(Index, constant.size());
  PIN_CALL(View, constant.view());
  PIN_CALL(MutableView, tensor.view());
  PIN_CALL(std::span<float>, tensor.elements<float>());
  PIN_CALL(std::span<const float>, constant.elements<float>());

  PIN_CALL(State, State{in});
  PIN_CALL(State, State{in, StateLayout::vk});
  PIN_CALL(State, State{in.shape(), DType::f64, StateLayout::vk});
  PIN_CALL(MutableView, state.view());
  PIN_CALL(void, state.reset());
  PIN_CALL(Inputs, in.tokens(0, 1));
  PIN_CALL(bool, in.shape() == Shape());
  PIN_CALL(Index, in.shape().output_heads());
  PIN_CALL(Dims, in.shape().output());
  PIN_CALL(Dims, state_shape(in.shape(), StateLayout::vk));
}

[[maybe_unused]] void pin_calls(Cpu& cpu, const Inputs& in, State& state, Tensor& out,
                                const Options& options) {
  static_assert(Executor<Cpu> && Executor<Reference> && std::movable<Cpu> &&
                std::default_initializable<Cpu>);
  static_assert(Cpu::device == Device::cpu && Reference::device == Device::cpu);
  PIN_CALL(Cpu, Cpu{{.threads = 8}});
  PIN_CALL(const char*, std::as_const(cpu).instruction_set());
  PIN_CALL(int, std::as_const(cpu).threads());
  PIN_CALL(Index, std::as_const(cpu).scratch_bytes());
  PIN_CALL(void, cpu.set_threads(2));

  PIN_CALL(void, forward(cpu, in, state, out));
  PIN_CALL(void, forward(Reference{}, in, {}, out, options));
  PIN_CALL(void, linear_attention(cpu, in, state, out));
  PIN_CALL(void, deltanet(cpu, in, state, out));
  PIN_CALL(void, gated_deltanet(cpu, in, state, out));
  PIN_CALL(void, q_delta(cpu, in, state, out, options));
  PIN_CALL(void, backward(cpu, in, {}, OutputGradients(), InputGradients()));
  PIN_CALL(void, backward(Reference{}, in, {}, {.out = in.v}, {.v = out}, options));

  PIN_CALL(KernelChoice, explain(cpu, in, state, out));
  PIN_CALL(KernelChoice, explain(Reference{}, in, {}, out, options));
  PIN_CALL(KernelChoice, explain_backward(cpu, in, {}, {.out = in.v}, {.v = out}, options));
  PIN_CALL(void, cpu.set_workspace(Workspace()));
  PIN_CALL(void, cpu.set_parallel_for(ParallelFor(), 2));
  PIN_CALL(void, forward(std::as_const(cpu).as_thread(0, 2, Workspace()), in, state, out));
}

}  // namespace
}  // namespace qdelta::test
