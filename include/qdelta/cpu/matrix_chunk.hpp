// The part of a chunk that does not depend on the state, as operands for a matrix unit.
#pragma once

#include "qdelta/cpu/chunk_weights.hpp"
#include "qdelta/cpu/rounded_chunk.hpp"

namespace qdelta::detail::cpu {

/// The problem's chunk size has to be `kMatrixChunk`.
template <class S, class Products>
class MatrixChunk {
 public:
  Packing<S> packing;
  Chunk<S> chunk;
  RoundedChunk<S, Products> rounded;
  ChunkWeights<S, Products> weights;

  MatrixChunk(const Problem& problem, Arena& arena, Rows<float> room_for_transposed_keys)
      : packing(problem, arena),
        chunk(problem, arena),
        rounded(problem, arena, room_for_transposed_keys),
        weights(arena),
        problem_(problem) {}

  /// Sets `rounded` and the Gram matrix. Returns whether they have changed, and `right`, K/2 × C,
  /// then has the keys as a right operand.
  bool prepare_vectors(Tokens tokens, Index head, Index query_in_group, Rows<float> right,
                       Products& products) {
    if (chunk.per_key()) {
      chunk.prepare(packing, tokens, head, query_in_group);
      rounded.round(chunk);
      rounded.keys_to_right(tokens.count, right);
      rounded.transpose_keys(right);
      return true;
    }
    const Unpacked missing = packing.claim(problem_, tokens, head, query_in_group);
    if (!missing.gram) return false;
    products.keep_awake();
    rounded.read(tokens, missing);
    products.keep_awake();
    rounded.keys_to_right(tokens.count, right);
    const Index depth = ceil_div(problem_.shape.key_dim, 2);
    products.multiply(rounded.erasing, right, tokens.count, depth, packing.gram.alternate(0));
    products.multiply(rounded.reading, right, tokens.count, depth, packing.gram.alternate(1));
    rounded.transpose_keys(right);
    return true;
  }

  /// Sets the rest. `spare` is scratch of 2C × C.
  void prepare_weights(Tokens tokens, Index head, Rows<float> spare) {
    if (!chunk.per_key()) chunk.prepare_around_gram(packing, tokens, head);
    weights.form(chunk, static_cast<float>(problem_.scale), spare);
  }

 private:
  const Problem& problem_;
};

}  // namespace qdelta::detail::cpu
