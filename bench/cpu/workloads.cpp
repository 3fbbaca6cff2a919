#include "workloads.hpp"

#include <sstream>

namespace qdelta::bench {
namespace {

struct Sizes {
  Index batch, tokens, key_heads, value_heads, key_dim, value_dim;
};

/// GDN in f32, until the caller changes it.
Workload& add(std::vector<Workload>& all, const std::string& title, const Sizes& s) {
  std::ostringstream name;
  name << title << '/' << s.batch << 'x' << s.tokens << '/' << s.key_heads << ':' << s.value_heads
       << '/' << s.key_dim << 'x' << s.value_dim;
  return all.emplace_back(Workload{name.str(),
                                   {.rule = Rule::gdn,
                                    .batch = s.batch,
                                    .tokens = s.tokens,
                                    .query_heads = s.key_heads,
                                    .key_heads = s.key_heads,
                                    .value_heads = s.value_heads,
                                    .key_dim = s.key_dim,
                                    .value_dim = s.value_dim}});
}

/// Qwen3.5's heads.
Sizes usual(Index batch, Index tokens) { return {batch, tokens, 16, 32, 128, 128}; }

void add_prefill(std::vector<Workload>& all) {
  const Sizes prompt = usual(1, 2048);
  add(all, "prefill/gdn", prompt);
  add(all, "prefill/qdelta", prompt).recipe.rule = Rule::qdelta;
  add(all, "prefill/gdn", {1, 2048, 6, 6, 128, 256});
  add(all, "prefill/gdn", {1, 2048, 6, 6, 256, 512});
  add(all, "prefill/per-key", {1, 2048, 32, 32, 128, 128}).recipe.decay = Decay::per_key;
  add(all, "prefill/one-head", {1, 16384, 1, 1, 128, 128});
  add(all, "prefill/bf16", prompt).recipe.dtype = DType::bf16;
  add(all, "prefill/time-innermost", prompt).time_innermost = true;
  add(all, "prefill/l2norm", prompt).recipe.l2norm = true;
  add(all, "prefill/recurrent", prompt).options.method = Method::recurrent;
}

/// On a processor without a matrix unit these run in f32, as their label says.
void add_bf16_products(std::vector<Workload>& all) {
  const auto in_bf16 = [&](const std::string& title, const Sizes& sizes) -> Recipe& {
    Workload& workload = add(all, "bf16-products/" + title, sizes);
    workload.options.precision = Precision::bf16;
    workload.recipe.dtype = DType::bf16;
    return workload.recipe;
  };
  in_bf16("gdn", usual(1, 2048));
  in_bf16("qdelta", usual(1, 2048)).rule = Rule::qdelta;
  in_bf16("per-key", {1, 2048, 32, 32, 128, 128}).decay = Decay::per_key;
  in_bf16("one-head", {1, 16384, 1, 1, 128, 128});
}

void add_decode(std::vector<Workload>& all) {
  for (const Index batch : {1, 32}) {
    add(all, "decode/gdn", usual(batch, 1));
    add(all, "decode/qdelta", usual(batch, 1)).recipe.rule = Rule::qdelta;
    add(all, "decode/per-key", usual(batch, 1)).recipe.decay = Decay::per_key;
    add(all, "decode/value-first", usual(batch, 1)).recipe.state_layout = StateLayout::vk;
    add(all, "decode/bf16-states", usual(batch, 1)).state = DType::bf16;
    add(all, "decode/fp16-states", usual(batch, 1)).state = DType::f16;
    add(all, "decode/bf16-value-first", usual(batch, 1)).state = DType::bf16;
    all.back().recipe.state_layout = StateLayout::vk;
  }
}

void add_host_threads(std::vector<Workload>& all) {
  for (const Sizes& sizes : {usual(1, 2048), usual(1, 1), usual(32, 1)}) {
    add(all, "threads/own", sizes);
    add(all, "threads/host-hook", sizes).threads = Threads::host_hook;
    add(all, "threads/host-share", sizes).threads = Threads::host_share;
  }
}

/// Where the cost of a flop could jump.
void add_cliffs(std::vector<Workload>& all) {
  for (const Index tokens : {2, 3, 4, 5, 6, 8, 16, 17, 32, 64})
    add(all, "short/gdn", usual(1, tokens));
  add(all, "odd/gdn", {1, 2048, 8, 16, 127, 129});
  add(all, "odd/gdn", {1, 2048, 8, 16, 97, 65});
  const Sizes prompt{1, 2048, 8, 16, 128, 128};
  add(all, "values/ordinary", prompt);
  add(all, "values/strong-decay", prompt).recipe.kind = InputKind::strong_decay;
  Recipe& per_key = add(all, "values/strong-per-key", prompt).recipe;
  per_key.kind = InputKind::strong_decay;
  per_key.decay = Decay::per_key;
  add(all, "values/denormal", prompt).denormal = true;
  for (const Index batch : {1, 8, 32}) add(all, "busy/gdn", usual(batch, 1)).busy_core = true;
  for (const Index tokens : {1 << 14, 1 << 17, 1 << 20}) {
    add(all, "long/gdn", {1, tokens, 1, 1, 32, 32});
  }
}

void add_training(std::vector<Workload>& all) {
  add(all, "backward/gdn", usual(1, 2048)).backward = true;
  add(all, "backward/qdelta", usual(1, 2048)).backward = true;
  all.back().recipe.rule = Rule::qdelta;
  add(all, "backward/per-key", {1, 2048, 32, 32, 128, 128}).backward = true;
  all.back().recipe.decay = Decay::per_key;
}

/// Stores a [B, T, H, D] tensor as [B, H, D, T], and returns it under its old axes.
View store_time_innermost(Tensor& tensor) {
  tensor = Tensor(View(tensor).transposed(1, 2).transposed(2, 3));
  return View(tensor).transposed(2, 3).transposed(1, 2);
}

}  // namespace

std::vector<Workload> workloads() {
  std::vector<Workload> all;
  add_prefill(all);
  add_bf16_products(all);
  add_decode(all);
  add_host_threads(all);
  add_cliffs(all);
  add_training(all);
  return all;
}

Prepared::Prepared(const Workload& workload)
    : case_(generate(workload.recipe)),
      inputs_(case_.inputs()),
      options_(workload.options),
      results_(case_.blank_results(case_.v.dtype(), DType::f32)) {
  if (workload.denormal) {
    for (Tensor* tensor : {&case_.v, &case_.initial_state}) {
      for (float& value : tensor->elements<float>()) value *= 1e-40F;
    }
  }
  case_.initial_state = Tensor(case_.initial_state, workload.state);
  if (workload.backward) {
    grad_out_ = case_.v;
    gradients_ = case_.blank_gradients(DType::f32);
  }
  if (workload.time_innermost) {
    inputs_.q = store_time_innermost(case_.q);
    inputs_.k = store_time_innermost(case_.k);
    inputs_.v = store_time_innermost(case_.v);
  }
}

std::span<float> Prepared::states() {
  const MutableView all = case_.initial_state;
  return {static_cast<float*>(all.data),
          static_cast<std::size_t>(all.size() * size_of(all.dtype)) / sizeof(float)};
}

double Prepared::flops() const {
  const Shape s = inputs_.shape();
  const Index updates = s.batch * s.tokens * s.value_heads * s.key_dim * s.value_dim;
  return (grad_out_ ? 18.0 : 6.0) * static_cast<double>(updates);
}

}  // namespace qdelta::bench
