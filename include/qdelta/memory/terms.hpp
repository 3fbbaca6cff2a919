// The words of the analysis: writes, spans, and sums over writes.
#pragma once

#include <cstdint>
#include <string>

#include "qdelta/core/dims.hpp"
#include "qdelta/reference/recurrence.hpp"

namespace qdelta {
namespace memory {

using Matrix = reference::Matrix<double>;
using Vector = reference::Vector<double>;

/// What counts as a token's write. Without erasure, as in linear attention, the two are the same.
enum class Write : std::uint8_t {
  value,     ///< β k vᵀ, which later tokens decay and erase. To block it sets v = 0
  residual,  ///< k zᵀ, the net change, which later tokens only decay. To block it sets β = 0
};

/// Tokens [begin, end), counted from the start of their sequence.
struct Span {
  Index begin = 0;
  Index end = 0;

  [[nodiscard]] Index size() const { return end - begin; }
};

/// A state, write by write:  S = Σ keysᵢ contentsᵢᵀ + rest.
struct Retention {
  Matrix keys;      ///< a row for each write: what is left of its key
  Matrix contents;  ///< a row for each write: v, or z
  Matrix rest;      ///< K × V: what is left of the initial state, and of edits of the state
};

/// An output, write by write:  o = scale · Σ weightsᵢ contentsᵢ + rest.
struct Access {
  Vector weights;  ///< one for each token; 0 after the query
  Vector rest;     ///< V: what the query reads of `Retention::rest`; or all of a patched output
};

}  // namespace memory

namespace detail {

inline void require_index(const char* name, Index index, Index count) {
  if (index >= 0 && index < count) return;
  QDELTA_FAIL(name, count > 0 ? "0 to " + std::to_string(count - 1) : "none, as there are none",
              std::to_string(index));
}

inline void require_span(const char* name, const memory::Span& span, Index length) {
  if (span.begin >= 0 && span.begin <= span.end && span.end <= length) return;
  QDELTA_FAIL(name, "a span within [0, " + std::to_string(length) + ")",
              "[" + std::to_string(span.begin) + ", " + std::to_string(span.end) + ")");
}

inline void require_size(const char* name, const memory::Matrix& matrix, const Dims& expected) {
  const Dims size{matrix.rows(), matrix.cols()};
  if (size != expected) QDELTA_FAIL(name, to_string(expected), to_string(size));
}

/// `along`, with a norm of 1.
inline memory::Matrix direction_of(const char* name, const memory::Matrix& along) {
  if (!along.allFinite()) QDELTA_FAIL(name, "finite numbers", "NaN or infinity");
  if (along.isZero(0)) QDELTA_FAIL(name, "a direction", "zeros");
  return (along / along.cwiseAbs().maxCoeff()).normalized();
}

}  // namespace detail
}  // namespace qdelta
