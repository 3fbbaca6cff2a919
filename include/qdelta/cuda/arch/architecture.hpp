// What each GPU architecture offers the kernels, and what it costs.
#pragma once

namespace qdelta::detail::gpu {

/// Times of the state scan. The unit is one chunk by a warpgroup that has an SM to itself.
struct ScanCosts {
  double microseconds;  ///< of that unit
  double paired_chunk;  ///< a chunk by two warpgroups that share an SM
  double block;         ///< starting and ending a block
  double segment_map;   ///< applying one segment's affine map, with a block on each SM
};

struct Architecture {
  const char* name;
  bool dependent_launch = false;  ///< a kernel may start before the previous one has finished
  bool stmatrix = false;          ///< fragments go to shared memory in one instruction
  bool tma = false;               ///< else tiles move by cp.async
  bool wgmma = false;             ///< else products are mma.sync, a warp at a time
  bool setmaxnreg = false;        ///< producers can hand their registers to consumers
  bool fused_scan = false;        ///< one kernel does both passes, which takes the last three
  int consumer_warpgroups = 1;    ///< the most that a block of the state scan has registers for
  ScanCosts costs{.microseconds = 0.95,
                  .paired_chunk = 1.5,
                  .block = 8,
                  .segment_map = 2.5};  ///< measured on Hopper
};

/// By the target that the kernels were compiled for. Code for sm_80 runs on every later GPU, code
/// for sm_90 on Hopper and later, and code for sm_90a on Hopper alone.
inline constexpr Architecture kArchitectures[] = {
    {.name = "sm_80"},
    {.name = "sm_90", .dependent_launch = true, .stmatrix = true},
    {.name = "sm_90a",
     .dependent_launch = true,
     .stmatrix = true,
     .tma = true,
     .wgmma = true,
     .setmaxnreg = true,
     .fused_scan = true,
     .consumer_warpgroups = 2},
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
inline constexpr int kTargetIndex = 2;
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
inline constexpr int kTargetIndex = 1;
#elif !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
inline constexpr int kTargetIndex = 0;
#else
#error "qdelta needs compute capability 8.0 or later: compile with -arch=sm_80, or for a newer GPU"
#endif

/// The one that device code is being compiled for. The host asks `Queue::architecture` instead.
inline constexpr Architecture kTarget = kArchitectures[kTargetIndex];

}  // namespace qdelta::detail::gpu
