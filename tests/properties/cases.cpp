#include "properties/cases.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <sstream>

#include "reference/compiled.hpp"

namespace qdelta::test {
namespace {

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

Index draw_size(const Backend& backend, bool tuned, Random& random) {
  if (tuned) {
    const auto last = static_cast<Index>(backend.tuned_sizes.size()) - 1;
    return backend.tuned_sizes[static_cast<std::size_t>(random.integer(0, last))];
  }
  return random.chance() ? random.pick<Index>({1, 8, 16, 32, 48, 64}) : random.integer(1, 70);
}

Index draw_length(Random& random) {
  return random.chance(0.4) ? random.pick<Index>({1, 2, 15, 16, 17, 63, 64, 65, 127, 129})
                            : random.integer(1, 140);
}

void draw_heads(Recipe& r, Random& random) {
  r.value_heads = random.pick<Index>({1, 2, 2, 4, 6});
  const auto divisor = [&] { return std::gcd(r.value_heads, random.pick<Index>({1, 2, 3, 12})); };
  r.query_heads = r.key_heads = divisor();
  if (random.chance(0.15)) r.query_heads = divisor();
  if (r.rule != Rule::qdelta && r.value_heads <= 2 && random.chance(0.4)) {
    r.query_heads = r.value_heads * random.integer(2, 3);
  }
  if (random.chance(0.15)) r.x_heads = random.chance() ? r.key_heads : r.value_heads;
}

Trial draw_trial(const Backend& backend, std::uint64_t seed) {
  Trial trial{backend, Random(seed), {.seed = seed}, {}};
  Random& random = trial.random;
  Recipe& r = trial.recipe;
  const bool tuned = !backend.tuned_sizes.empty() && random.chance();
  r.rule = random.pick({Rule::linear, Rule::deltanet, Rule::gdn, Rule::qdelta, Rule::qdelta});
  r.decay = random.pick({Decay::none, Decay::per_head, Decay::per_head, Decay::per_key});
  r.key_dim = draw_size(backend, tuned, random);
  r.value_dim = random.chance(0.3) ? r.key_dim : draw_size(backend, tuned, random);
  draw_heads(r, random);
  r.tokens = draw_length(random);
  // A relative error over a handful of numbers would measure their luck in cancelling.
  const Index fewest = std::min(r.tokens, r.key_dim) * r.value_heads * r.value_dim;
  r.batch = std::max(random.integer(1, 2), detail::ceil_div(32, fewest));
  r.initial_state = random.chance(0.7);
  r.l2norm = random.chance(0.4);
  r.head_map = random.pick({HeadMap::interleaved, HeadMap::tiled});
  r.state_layout = random.pick({StateLayout::kv, StateLayout::vk});
  r.dtype = random.pick({DType::f32, DType::f32, DType::f64, DType::bf16, DType::f16});
  if (tuned && backend.rounds_operands) r.dtype = random.pick({DType::bf16, DType::f16});
  trial.options.method =
      random.pick({Method::automatic, Method::recurrent, Method::chunked, Method::chunked});
  if (random.chance()) trial.options.chunk = random.pick<Index>({1, 2, 3, 7, 16, 19, 32, 64, 999});
  return trial;
}

Tensor part_of(const Tensor& tensor, const detail::Sequence& sequence) {
  return Tensor(tokens_of(tensor, sequence));
}

}  // namespace

DType Trial::result_type() const { return recipe.dtype == DType::f64 ? DType::f64 : DType::f32; }

double Trial::tolerance() const {
  const bool reflecting = recipe.kind == InputKind::reflecting_keys;
  if (backend.rounds_operands && size_of(recipe.dtype) == 2) {
    const double unit_roundoff = recipe.dtype == DType::bf16 ? 0x1p-8 : 0x1p-11;
    return unit_roundoff * (reflecting ? 40 : recipe.kind == InputKind::ordinary ? 2 : 5);
  }
  const double single = reflecting ? 2e-4 : recipe.kind == InputKind::ordinary ? 2e-6 : 1e-5;
  return recipe.dtype == DType::f64 ? single * 1e-8 : single;
}

std::string Trial::describe() const {
  const Recipe& r = recipe;
  std::ostringstream text;
  text << backend.name << ", case seed " << r.seed << ": " << name_of(r.rule) << ' '
       << name_of(r.kind) << ' ' << name_of(r.dtype) << " decay " << int(r.decay) << ", B "
       << r.batch << ", T " << r.tokens << ", lengths";
  for (const Index length : r.lengths) text << ' ' << length;
  text << ", heads " << r.query_heads << '/' << r.key_heads << '/' << r.value_heads << " x "
       << r.x_heads << ", " << r.key_dim << 'x' << r.value_dim << ", l2norm " << r.l2norm
       << ", tiled " << (r.head_map == HeadMap::tiled) << ", vk "
       << (r.state_layout == StateLayout::vk) << ", " << name_of(options.method) << " chunk "
       << options.chunk;
  return text.str();
}

Results Trial::run(const Case& c) const { return run(c, c.inputs()); }

Results Trial::run(const Case& c, const Inputs& in) const {
  Results results{poisoned(c.shape().output(), result_type()),
                  poisoned(state_shape(c.shape(), c.state_layout), result_type())};
  backend.forward(in, c.states(results.final_state), results.out, options);
  return results;
}

void Trial::check_close(const View& got, const View& want, double slack) const {
  INFO(describe());
  CHECK(relative_error(got, want) <= slack * tolerance());
}

void Trial::check_close(const Results& got, const Results& want) const {
  check_close(got.out, want.out);
  INFO("in the final state");
  check_close(got.final_state, want.final_state);
}

void Trial::pack_sequences() {
  recipe.lengths.assign(static_cast<std::size_t>(recipe.batch), recipe.tokens);
  for (Index extra = random.integer(1, 5); extra > 0; --extra) {
    const Index length = random.pick<Index>({0, 0, 1, 1, 63, draw_length(random)});
    const auto size = static_cast<Index>(recipe.lengths.size());
    recipe.lengths.insert(recipe.lengths.begin() + random.integer(0, size), length);
  }
}

void for_each_trial(const std::function<void(Trial&)>& property, double share) {
  Random seeds(seed());
  for (const Backend& backend : backends()) {
    for (int index = 0; index < std::ceil(share * backend.cases); ++index) {
      Trial trial = draw_trial(backend, seeds.bits());
      property(trial);
    }
  }
}

Results expected(const Case& c) { return evaluate(runtime::Reference{}, c); }

Gradients expected_gradients(const Case& c, const OutputGradients& given) {
  Gradients gradients = c.blank_gradients(DType::f64);
  backward(runtime::Reference{}, c.inputs(), c.states(), given, gradients.views());
  return gradients;
}

bool same_bits(const View& a, const View& b) {
  if (a.shape != b.shape || a.dtype != b.dtype) return false;
  const Tensor first(a);
  const Tensor second(b);
  const auto bytes = static_cast<std::size_t>(a.size() * size_of(a.dtype));
  return bytes == 0 || std::memcmp(first.view().data, second.view().data, bytes) == 0;
}

Tensor poisoned(const Dims& shape, DType type) {
  Tensor tensor(shape, type);
  fill(tensor, kNaN);
  return tensor;
}

std::vector<detail::Sequence> sequences_of(const Case& c) {
  const detail::Problem problem = detail::validate_inputs(c.inputs());
  std::vector<detail::Sequence> all;
  for (Index n = 0; n < problem.shape.sequences; ++n) all.push_back(problem.sequence(n));
  return all;
}

View tokens_of(const View& tensor, const detail::Sequence& sequence) {
  return tensor.slice(0, sequence.row, sequence.row + 1).slice(1, sequence.begin, sequence.end);
}

Case sequence_alone(const Case& c, Index n, Index length) {
  detail::Sequence sequence = sequences_of(c)[static_cast<std::size_t>(n)];
  if (length >= 0) sequence.end = sequence.begin + length;
  Case alone = c;
  for (Tensor* tensor :
       {&alone.q, &alone.k, &alone.v, &alone.log_decay, &alone.beta, &alone.lambda, &alone.x}) {
    *tensor = part_of(*tensor, sequence);
  }
  alone.initial_state = Tensor(c.initial_state.view().slice(0, n, n + 1));
  alone.cu_seqlens = {};
  return alone;
}

Scattered::Scattered(const View& values, Random& random) {
  if (!values) return;
  std::vector<int> order(static_cast<std::size_t>(values.rank()));
  std::iota(order.rbegin(), order.rend(), 0);
  if (random.chance(0.6))
    std::swap(order[0], order[std::size_t(random.integer(1, values.rank() - 1))]);
  Dims strides = values.shape;
  Index step = random.pick<Index>({1, 1, 1, 2});
  Index origin = random.integer(0, 3);
  for (const int axis : order) {
    const bool reversed = random.chance(0.1) && values.shape[axis] > 0;
    strides[axis] = reversed ? -step : step;
    if (reversed) origin += (values.shape[axis] - 1) * step;
    step = step * std::max<Index>(values.shape[axis], 1) + random.pick<Index>({0, 0, 1, 8});
  }
  buffer_ = poisoned({step + 4}, values.dtype);
  view_ = {buffer_.view().slice(0, origin, origin + 1).data, values.dtype, values.shape, strides};
  copy(values, view_);
}

bool Scattered::gaps_untouched() {
  fill(view_, kNaN);
  const View all = buffer_;
  for (Index at = 0; at < buffer_.size(); ++at) {
    if (!std::isnan(all.get(at))) return false;
  }
  return true;
}

}  // namespace qdelta::test
