// A chunk's stages for the chunk loop, with every product on vector FMAs.
#pragma once

#include "qdelta/cpu/panel.hpp"

namespace qdelta::detail::cpu {

template <class S, int kVectors>
class FmaStages : public PanelStages<S, kVectors> {
  using Real = typename S::Real;

 public:
  static constexpr int kPanelVectors = kVectors;

  FmaStages(Chunk<S>& chunk, const Problem& problem, Index /*heads*/, Arena& arena,
            Prefetcher& prefetcher)
      : PanelStages<S, kVectors>(chunk, problem, prefetcher),
        chunk_(chunk),
        spare_{arena.take<Real>(chunk_size(problem) * kTileWidth<S, kVectors>)} {}

  static Index panel_rows(Index keys) { return keys; }

  /// The types of v and of the output that the stages work on in the caller's memory.
  static bool takes(DType dtype) { return dtype == dtype_of<Real>; }

  void prepare(const Packing<S>& packing, Tokens tokens, Index head, Index query_in_group,
               Index /*member*/) {
    chunk_.prepare(packing, tokens, head, query_in_group);
  }

  void solve_and_read(Panel<S, kVectors> state, const Block& v, Rows<Real> z,
                      const MutableBlock& out) const {
    PanelStages<S, kVectors>::solve_and_read(state, v.as<const Real>(), z, out.as<Real>());
  }

  void read(Panel<S, kVectors> state, Rows<Real> z, const MutableBlock& out) const {
    PanelStages<S, kVectors>::read(state, z, out.as<Real>());
  }

  void update_state(Panel<S, kVectors> state, Rows<Real> z) const {
    PanelStages<S, kVectors>::update_state(state, z, state, spare_);
  }

  /// Nothing is ever pending.
  void complete(const PanelState<S, kVectors>&, Index, Index) const {}

 private:
  Chunk<S>& chunk_;
  Panel<S, kVectors> spare_;
};

}  // namespace qdelta::detail::cpu
