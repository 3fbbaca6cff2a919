// Where the bad rows of a tensor lie, in words.
#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "qdelta/check/detail/compare.hpp"

namespace qdelta::detail::checker {

inline void append_clause(std::string& text, const std::string& clause, const char* joint = "; ") {
  if (!clause.empty()) text.append(text.empty() ? "" : joint).append(clause);
}

/// A mistake may take a token or two to show.
inline constexpr Index kOnset = 2;

/// Whether the bad rows fill the partial last chunks, and lie nowhere else.
inline bool only_in_tails(const std::vector<Location>& bad, const Problem& problem, Index chunk) {
  Index earliest = chunk;
  bool after_a_chunk = false;
  bool to_the_end = false;
  for (const Location& at : bad) {
    const Index length = problem.sequence(at.sequence).length();
    const Index tail = length / chunk * chunk;
    earliest = min_of(earliest, at.token - tail);
    after_a_chunk = after_a_chunk || tail > 0;
    to_the_end = to_the_end || at.token == length - 1;
  }
  return after_a_chunk && to_the_end && earliest >= 0 && earliest <= kOnset;
}

inline std::string token_pattern(const std::vector<Location>& bad, const Problem& problem) {
  const Index first = (std::ranges::min)(bad, {}, &Location::token).token;
  const Index last = (std::ranges::max)(bad, {}, &Location::token).token;
  const auto near_end = [&](const Location& at) {
    return 4 * (at.token + 1) > 3 * problem.sequence(at.sequence).length();
  };
  const bool lasting = std::ranges::any_of(bad, near_end);
  for (const Index chunk : {256, 128, 64, 32, 16, 8}) {
    const std::string size = "chunks of " + std::to_string(chunk);
    const bool second = first >= chunk && first <= chunk + kOnset && last > first;
    if (only_in_tails(bad, problem, chunk)) {
      return "only the tail, after whole " + size + (second ? ": from the second chunk on" : "");
    }
    if (second && last > first + kOnset) return "from the second chunk on, for " + size;
  }
  if (first == last) return "only token " + std::to_string(first);
  if (lasting && first <= kOnset) return "from the start on";
  if (lasting) return "from token " + std::to_string(first) + " on";
  return "only tokens " + std::to_string(first) + " to " + std::to_string(last);
}

/// Nothing if all of them are bad. `field` is the head or the sequence.
inline std::string spread_pattern(const std::vector<Location>& bad,
                                  const std::vector<Location>& all, Index Location::*field,
                                  const std::string& noun) {
  std::set<Index> wrong;
  std::set<Index> present;
  for (const Location& at : bad) wrong.insert(at.*field);
  for (const Location& at : all) present.insert(at.*field);
  if (wrong.size() == present.size()) return "";
  if (wrong.size() == 1) return "only " + noun + " " + std::to_string(*wrong.begin());
  if (wrong.size() + 1 == present.size() && !wrong.contains(*present.begin())) {
    return "every " + noun + " but the first";
  }
  return std::to_string(wrong.size()) + " of " + std::to_string(present.size()) + " " + noun + "s";
}

inline std::string pattern_of(const Difference& diff, const Problem& problem) {
  const std::vector<Location> all = locations(diff, problem);
  std::vector<Location> bad;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (diff.rows[i].bad) bad.push_back(all[i]);
  }
  if (bad.empty()) return "";
  std::string text = diff.tokens > 0 ? token_pattern(bad, problem) : "";
  append_clause(text, spread_pattern(bad, all, &Location::head, "head"));
  append_clause(text, spread_pattern(bad, all, &Location::sequence, "sequence"));
  append_clause(text, diff.diffuse ? "no single row stands out" : "");
  return text;
}

}  // namespace qdelta::detail::checker
