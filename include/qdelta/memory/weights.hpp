// The weight of every write in every output of a call.
#pragma once

#include <optional>

#include "qdelta/memory/head.hpp"

namespace qdelta::memory {

/// In f64, with H = max(Hq, Hv), and Q queries. For a query t of row b and output head h,
///   out[b, t, h] = scale · Σᵢ weights[b, h, t, i] · contents[b, i, value head] + rest[b, t, h].
struct Weights {
  Tensor weights{};   ///< [B, H, Q, T]; 0 for a later write, and for one of another sequence
  Tensor contents{};  ///< [B, T, Hv, V]: v, or z
  Tensor rest{};      ///< [B, Q, H, V]: from the initial state
  double scale = 1;
};

/// For all queries, or for a span of the T axis. It takes O(QTK) a head. Padding is left zero.
inline Weights weights(const Inputs& in, const States& states = {}, Write write = Write::value,
                       const std::optional<Span>& queries = {}) {
  const detail::Problem problem = detail::validate_inputs(in, states);
  const Shape& s = problem.shape;
  const Span asked = queries.value_or(Span{0, s.tokens});
  detail::require_span("queries", asked, s.tokens);
  Weights all{Tensor({s.batch, s.output_heads(), asked.size(), s.tokens}, DType::f64),
              Tensor(in.v.shape, DType::f64),
              Tensor({s.batch, asked.size(), s.output_heads(), s.value_dim}, DType::f64),
              problem.scale};
  const auto add_head = [&](const detail::Sequence& sequence, const Place& place) {
    const Head head(problem, place);
    detail::scatter(head.contents(write),
                    detail::head_rows(all.contents.view(), sequence, place.head));
    const auto own = [&](Index t) {
      return std::clamp<Index>(t - sequence.begin, 0, head.length());
    };
    for (Index reader = 0; reader < head.readers(); ++reader) {
      const Index h = problem.output_head(place.head, reader);
      const auto store = [&](Index query, const Access& found) {
        const Index t = sequence.begin + query - asked.begin;
        double* weights = all.weights.elements<double>().data();
        double* rest = all.rest.elements<double>().data();
        std::copy_n(found.weights.data(), found.weights.size(),
                    weights + all.weights.view().offset(sequence.row, h, t, sequence.begin));
        std::copy_n(found.rest.data(), found.rest.size(),
                    rest + all.rest.view().offset(sequence.row, t, h));
      };
      head.for_each_access({own(asked.begin), own(asked.end)}, write, reader, store);
    }
  };
  for (Index n = 0; n < s.sequences && s.tokens > 0; ++n) {
    const detail::Sequence sequence = problem.sequence(n);
    if (sequence.slot < 0 || sequence.length() == 0) continue;
    for (Index head = 0; head < s.value_heads; ++head) add_head(sequence, {n, head});
  }
  return all;
}

}  // namespace qdelta::memory
