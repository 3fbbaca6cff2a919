// Which heads of q, k, x and the output go with a value head.
#pragma once

#include "qdelta/core/problem.hpp"
#include "qdelta/cuda/arch/ptx.cuh"

namespace qdelta::detail::gpu {

/// `Problem::shared_head` without its 64-bit divisions, which take a hundred instructions each.
QDELTA_DEVICE int shared_head(const Problem& p, int head, Index many, Index few) {
  if (many == few) return head;
  const auto h = static_cast<unsigned>(head);
  const auto n = static_cast<unsigned>(few);
  return static_cast<int>(p.head_map == HeadMap::tiled ? h % n
                                                       : h / (static_cast<unsigned>(many) / n));
}

/// `Problem::output_head`, likewise.
QDELTA_DEVICE int output_head(const Problem& p, int head, int member) {
  const auto states = static_cast<int>(p.shape.value_heads);
  if (p.head_map == HeadMap::tiled) return member * states + head;
  return head * (static_cast<int>(p.shape.output_heads()) / states) + member;
}

/// For a value head and one member of the group of query heads that read its state (GQA).
struct Heads {
  int value, key, x, out, query;

  QDELTA_DEVICE Heads(const Problem& p, int head, int member)
      : value(head),
        key(shared_head(p, head, p.shape.value_heads, p.shape.key_heads)),
        x(p.x && p.x.shape[2] == p.shape.value_heads ? head : key),
        out(p.shape.query_heads > p.shape.value_heads ? output_head(p, head, member) : head),
        query(shared_head(p, out, p.shape.output_heads(), p.shape.query_heads)) {}

  QDELTA_DEVICE static Heads of_output(const Problem& p, int out) {
    const auto states = static_cast<int>(p.shape.value_heads);
    const int group_size = static_cast<int>(p.shape.output_heads()) / states;
    if (p.head_map == HeadMap::tiled) return {p, out % states, out / states};
    return {p, out / group_size, out % group_size};
  }
};

}  // namespace qdelta::detail::gpu
