// The warps of the fused kernel that touch device memory, apart from the states.
#pragma once

#include "qdelta/cuda/chunk/key_gates.cuh"
#include "qdelta/cuda/chunk/shifted_runs.cuh"

namespace qdelta::detail::gpu {

/// That take part in a job.
template <FusedForm kForm>
QDELTA_DEVICE int warpgroups_of(const ScanConfig& config, const FusedJob& job) {
  return kForm == FusedForm::serving ? job.warpgroups : config.warpgroups(0);
}

/// By one thread.
template <FusedForm kForm, bool kTransposes, class T, int kPanels, bool kPerKey>
QDELTA_DEVICE void load_job(const ScanCall& call, const FusedJob& job, int entry,
                            FusedStage<T, kPanels, kPerKey>& stage) {
  const auto& [p, plan, config] = call;
  const Heads heads(p, job.head, plan.member);
  for (int c = 0; c < job.chunks; ++c, stage.advance()) {
    const Sequence chunk = job.chunk(plan, c);
    FusedFactors<kPerKey>& wy = stage.wy();
    wy.stored.wait(stage.phase ^ 1);
    wy.chunk = {chunk, entry, heads.value, heads.out};
    wy.announced.arrive();
    if constexpr (kForm == FusedForm::shifted) {
      ShiftedRuns<T, kPanels>(stage).load(chunk, heads, job.first_column);
      continue;
    }
    const Vectors<T> vectors = stage.vectors();
    TmaLoader loader(wy.loaded);
    loader.load<kTransposes>(vectors.k, config.vectors.k, {chunk, heads.key, 0, kPanels});
    loader.load<kTransposes>(vectors.q, config.vectors.q, {chunk, heads.query, 0, kPanels});
    if (p.x) loader.load<kTransposes>(vectors.x, config.vectors.x, {chunk, heads.x, 0, kPanels});
    // The columns of M lie past the end of V, so they get the zeros that they need.
    loader.load<kTransposes>(stage.values(), config.v, {chunk, heads.value, job.first_column, 1});
    if (warpgroups_of<kForm>(config, job) == 2) {
      loader.load<kTransposes>(stage.values(1), config.v,
                               {chunk, heads.value, job.first_column + kPanel, 1});
    }
    loader.commit();
  }
}

/// `ScanJob::find` where the jobs that may be halved are listed twice.
QDELTA_DEVICE bool find_job_or_half(const ScanCall& call, unsigned number, FusedJob& job) {
  const auto& [p, plan, config] = call;
  const unsigned halved = config.halved_blocks;
  const bool second = number >= halved && number < 2 * halved;
  if (!job.find(p, plan, config, number < halved ? number : number - halved)) return false;
  if (number >= 2 * halved || job.whole.length() < config.long_tokens) return !second;
  job.warpgroups = 1;
  job.first_column += second ? kPanel : 0;
  return true;
}

/// One thread takes the block's jobs one after another, so the chunks of the next are on their way
/// while the consumers finish the last. Packed sequences differ in length, so blocks take theirs as
/// they come free.
template <FusedForm kForm, class T, int kPanels, bool kPerKey>
QDELTA_DEVICE void load_jobs(const ScanCall& call, FusedJob* jobs) {
  const auto& [p, plan, config] = call;
  WorkCounter* const counter = plan.segments.counter;
  FusedStage<T, kPanels, kPerKey> stage(config);
  const unsigned halved = kForm == FusedForm::serving ? config.halved_blocks : 0;
  int entry = 0;
  for (unsigned number = blockIdx.x; number < config.blocks(p, plan) + halved;
       number = counter != nullptr ? counter->next() : number + gridDim.x) {
    FusedJob job;
    if (kForm == FusedForm::serving ? find_job_or_half(call, number, job)
                                    : job.find(p, plan, config, number)) {
      jobs[entry] = job;
      const bool transposes = kForm != FusedForm::shifted && config.transposes;
      transposes ? load_job<kForm, true, T, kPanels, kPerKey>(call, job, entry, stage)
                 : load_job<kForm, false, T, kPanels, kPerKey>(call, job, entry, stage);
      entry = entry + 1 < kJobsInFlight ? entry + 1 : 0;
    } else if (job.entry.sequence < 0) {
      break;  // the table has no gaps
    }
  }
  if (counter != nullptr) counter->finish();
  for (int warp = 0; warp < kBuilderWarps; ++warp, stage.advance()) {
    FusedFactors<kPerKey>& wy = stage.wy();
    wy.stored.wait(stage.phase ^ 1);
    wy.chunk.job = -1;
    wy.announced.arrive();
  }
}

QDELTA_DEVICE void prefetch_state(const Problem& p, const FusedJob& job) {
  const View& states = p.initial;
  const Index slot = p.initial_slot(job.entry.sequence);
  if (slot < 0) return;
  const Index columns = min_of(p.shape.value_dim - job.first_column, kPanel * job.warpgroups);
  const Index first = states.offset(slot, job.head, 0, job.first_column);
  if (states.strides[3] == 1) {
    prefetch_rows(states, first, states.strides[2], p.shape.key_dim, columns);
  } else if (states.strides[2] == 1) {
    prefetch_rows(states, first, states.strides[3], columns, p.shape.key_dim);
  }
}

/// A gate warp's turn. It also prefetches what other warps will read from device memory.
template <bool kPerKey>
QDELTA_DEVICE void load_gates(const ScanCall& call, const FusedJob* jobs, FusedFactors<kPerKey>& wy,
                              bool with_state) {
  const Problem& p = call.p;
  const Sequence chunk = wy.chunk.tokens;
  const int head = wy.chunk.head;
  const FetchedGates<kFusedChunk> gates(p, chunk, head);
  if constexpr (kPerKey) prefetch_key_gates(p, chunk, head);
  const FusedJob& job = jobs[wy.chunk.job];
  if (with_state && chunk.begin == job.whole.begin && p.initial && !call.config.maps)
    prefetch_state(p, job);
  wy.weights.template set_gates<kPerKey>(p, gates, static_cast<int>(chunk.length()), head);
}

template <FusedForm kForm, class T, int kPanels, bool kPerKey>
QDELTA_DEVICE void store_outputs(const ScanConfig& config, const FusedJob* jobs,
                                 const FusedStage<T, kPanels, kPerKey>& stage) {
  FusedFactors<kPerKey>& wy = stage.wy();
  const FusedChunk chunk = wy.chunk;
  const int column = jobs[chunk.job].first_column;
  const int panels = warpgroups_of<kForm>(config, jobs[chunk.job]);
  wy.consumed.wait(stage.phase);
  if (config.maps || !ptx::elect_one()) return;
  TmaLoader::store(stage.values(), config.out, {chunk.tokens, chunk.out_head, column, panels});
  TmaLoader::wait_for_stores();
}

}  // namespace qdelta::detail::gpu
