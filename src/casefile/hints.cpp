#include "casefile/hints.hpp"

namespace qdelta::casefile {
namespace {

constexpr const char* kHeadsFirst =
    "The layout seems to be [B, H, T, D], and a case has [B, T, H, D]: swap axes 1 and 2, as in "
    "q.transpose(1, 2).contiguous()";

bool is_valid(const Inputs& in, const States& states) {
  try {
    detail::validate_inputs(in, states);
    return true;
  } catch (const Error&) {
    return false;
  }
}

void swap_tokens_and_heads(std::initializer_list<View*> tensors) {
  for (View* tensor : tensors) {
    if (tensor->rank() >= 3) *tensor = tensor->transposed(1, 2);
  }
}

bool all_in_unit_interval(const Tensor& tensor) {
  const View all = tensor;
  const Index count = all.size();
  for (Index i = 0; i < count; ++i) {
    const auto value = detail::load<double>(all.data, all.dtype, i);
    if (!(value > 0 && value <= 1)) return false;
  }
  return count > 0;
}

/// With equal head counts and no state, [B, H, T, D] is a valid case of H tokens and T heads.
bool has_suspicious_heads(const CaseFile& file) {
  constexpr Index kUsualHeads = 32;
  const Shape s = file.problem.shape();
  if (file.problem.initial_state || s.query_heads != s.value_heads) return false;
  if (const Tensor& final = file.results.final_state) {
    return final.shape()[1] != s.value_heads && final.shape()[1] == s.tokens;
  }
  return s.value_heads > s.tokens &&
         (s.value_heads > kUsualHeads || s.value_heads > 4 * s.tokens) && s.tokens > 1;
}

}  // namespace

std::string likely_cause(const Case& c) {
  Inputs in = c.inputs();
  States states = c.states();
  const bool kv = states.layout == StateLayout::kv;
  states.layout = kv ? StateLayout::vk : StateLayout::kv;
  if (is_valid(in, states)) {
    return std::string(". The state seems to be transposed: set state_layout to ") +
           (kv ? "vk" : "kv");
  }
  const auto swap_vectors = [&] { swap_tokens_and_heads({&in.q, &in.k, &in.v, &in.x}); };
  const auto swap_gates = [&] { swap_tokens_and_heads({&in.log_decay, &in.beta, &in.lambda}); };
  swap_vectors();
  if (is_valid(in, c.states())) return std::string(". ") + kHeadsFirst;
  swap_gates();
  if (is_valid(in, c.states())) return std::string(". ") + kHeadsFirst;
  swap_vectors();
  if (!is_valid(in, c.states())) return {};
  return ". The gates seem to be [B, H, T], and a case has [B, T, H]: swap axes 1 and 2";
}

void add_doubts(CaseFile& file) {
  if (all_in_unit_interval(file.problem.log_decay)) {
    file.notes.emplace_back(
        "g is all in (0, 1], so the state grows at every token. It seems to be the linear decay "
        "alpha, and a case has the log decay: save log(alpha) as g");
  }
  if (const View bounds = file.problem.cu_seqlens) {
    const auto last = bounds.get<Index>(bounds.shape[0] - 1);
    if (const Index tokens = file.problem.shape().tokens; last < tokens) {
      file.notes.push_back("cu_seqlens ends at " + std::to_string(last) + ", before T = " +
                           std::to_string(tokens) + ". The rest is padding, with zero results");
    }
  }
  if (has_suspicious_heads(file)) {
    const Shape s = file.problem.shape();
    file.notes.push_back("read as " + std::to_string(s.tokens) + " tokens of " +
                         std::to_string(s.value_heads) + " heads. " + kHeadsFirst);
  }
}

}  // namespace qdelta::casefile
