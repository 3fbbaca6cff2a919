// The CPU's tuning choices. docs/design/cpu.md gives the reason for each.
#pragma once

#include "qdelta/core/config.hpp"

namespace qdelta::detail::cpu {

/// Work within a chunk grows with its square, and work on the state does not shrink with it.
inline constexpr Index kDefaultChunk = 16;
/// On a matrix unit, a chunk is as long as one product of tiles is deep.
inline constexpr Index kMatrixChunk = 32;
/// Joining two of them divides by the decay of the first, which here costs 12 of 38 decimal orders.
inline constexpr double kStrongestJoinedLogDecay = -27.6;
/// With fewer keys a tile is mostly padding, and rounding errors have too few terms to average out.
inline constexpr Index kFewestMatrixKeys = 16;
/// T needs more than 8 bits when its squares off the diagonal exceed this share of those on it.
inline constexpr float kMostOffDiagonal = 0.125F;
/// Larger requests are cut to this, which bounds the scratch memory.
inline constexpr Index kLargestChunk = 256;
/// Shorter runs go token by token: packing the state would cost more than chunking saves.
inline constexpr Index kShortestChunkedRun = 6;
/// A decay whose logarithm is above this would drift by more than 1e-6 if it were rounded whole.
inline constexpr double kSlowLogDecay = -1.0 / 32;
/// A tile of the Gram matrix has this many keys, and no more tokens.
inline constexpr Index kGramKeys = 4;
/// Terms of a product with the state between two steps of the prefetcher.
inline constexpr Index kKeysPerPrefetch = 32;

/// Neighbouring heads share pages, and often q and k. They run together up to about an L2 of
/// states.
inline constexpr Index kGroupStateBytes = Index{512} << 10;
inline constexpr Index kMostHeadsTogether = 8;
/// Threads share a head by columns of its state, in multiples of two of the widest vectors.
inline constexpr Index kColumnGrain = 32;
/// Threads that this leaves idle take half of that, unless bf16 needs the pair.
inline constexpr Index kNarrowestSlice = 16;
/// Packing q and k and their Gram matrices cost as much as this many columns of a state.
inline constexpr Index kSharedWorkInColumns = 16;
/// Up to this many threads that are left over prepare a head's chunks, this far ahead of the
/// slowest slice, which says where it is this often.
inline constexpr Index kMostHelpers = 4;
inline constexpr Index kPreparedChunks = 32;
inline constexpr Index kChunksPerReport = 4;
/// They do so for sequences of at least this many chunks, of at most this many tokens.
inline constexpr Index kFewestChunksToShare = 16;
inline constexpr Index kLargestSharedChunk = 32;
/// A running task can give half of itself to another core, in calls with this many tokens to a
/// sequence, and while it has this many left.
inline constexpr Index kFewestTokensToDivide = 192;
inline constexpr Index kFewestTokensToHandOver = 48;
/// Processors fetch cache lines in pairs, so threads keep this far apart.
inline constexpr Index kApartBytes = 128;
/// Reading and writing a state costs as much as this many tokens of a chunk.
inline constexpr Index kStateCostInTokens = 4;
/// State elements times tokens that make another thread worth waking.
inline constexpr double kWorkPerThread = 32768;
/// When threads have lost time waiting for cores, the caller works alone for up to this multiple
/// of it.
inline constexpr Index kMostAlonePerTimeLost = 16;
inline constexpr Index kMostMillisecondsAlone = 200;
/// Time that teams have gained makes up for later losses, up to this much.
inline constexpr Index kMostMillisecondsOfCredit = 10;

/// A backward pass keeps this many bytes of states and packed chunks per thread before it starts to
/// recompute them.
inline constexpr Index kKeptStateBytes = Index{24} << 20;

}  // namespace qdelta::detail::cpu
