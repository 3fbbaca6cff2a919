// Decides when the calling thread is better off alone.
#pragma once

#include <algorithm>

#include "qdelta/cpu/queues.hpp"
#include "qdelta/cpu/tuning.hpp"

namespace qdelta::detail::cpu {

/// A team ends only when all its threads have had a core, which takes milliseconds on a busy
/// machine. When teams have been slower than a single thread, the caller works alone for a while.
/// One stall should cost a large team little, so that while starts short and grows as losses
/// repeat.
class Backoff {
 public:
  [[nodiscard]] Clock::time_point alone_until() const { return alone_until_; }

  /// `lost` is how much longer the team took than its work, and is negative if it gained time.
  void record_team(Clock::time_point end, Clock::duration lost) {
    using std::chrono::milliseconds;
    // The first team after a pause has to be woken. To pause again for that would never end.
    if (!awake_) {
      awake_ = true;
      waking_ = (std::max)(lost, Clock::duration{});
      balance_ = {};
      return;
    }
    balance_ = std::min<Clock::duration>(balance_ - lost, milliseconds(kMostMillisecondsOfCredit));
    if (balance_ == milliseconds(kMostMillisecondsOfCredit)) alone_per_time_lost_ = 1;
    if (balance_ >= Clock::duration{}) return;
    awake_ = false;
    alone_until_ = end + std::min<Clock::duration>(alone_per_time_lost_ * (waking_ - balance_),
                                                   milliseconds(kMostMillisecondsAlone));
    alone_per_time_lost_ = min_of(2 * alone_per_time_lost_, kMostAlonePerTimeLost);
  }

 private:
  bool awake_ = false;
  Index alone_per_time_lost_ = 1;
  Clock::duration waking_{};
  Clock::duration balance_{};  ///< the time gained since then
  Clock::time_point alone_until_;
};

}  // namespace qdelta::detail::cpu
