// Intel's matrix unit, AMX: eight tiles of 16 rows, each of 16 floats or 16 pairs of bf16.
//
// This is assembly, so that a unit built for AVX-512 can use it where the processor has it.
// Besides, g++ 12's intrinsics do not tell the compiler what memory they read.
#pragma once

#include "qdelta/simd/avx512_bf16.hpp"
#include "qdelta/simd/rows.hpp"

#ifdef QDELTA_HAS_AVX512_BF16

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <cstdint>

namespace qdelta::detail {

/// This thread has the tiles while the object lives. The host's own configuration is then restored.
template <class S>
class AmxTiles {
 public:
  /// Linux lends the tiles only to a process that has asked for them, which this does.
  static bool available() {
#ifdef __linux__
    static const bool granted = [] {
      constexpr unsigned kTilesAndBf16 = 1U << 24 | 1U << 22;  // in EDX of leaf 7.0
      constexpr long kRequestPermission = 0x1023, kTileData = 18;
      unsigned a = 0, b = 0, c = 0, d = 0;
      return __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (d & kTilesAndBf16) == kTilesAndBf16 &&
             Avx512Bf16<S>::available() &&
             syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
    }();
    return granted;
#else
    return false;
#endif
  }

  AmxTiles() {
    static constexpr Configuration kFullTiles{
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ __volatile__("sttilecfg %0" : "=m"(saved_));
    __asm__ __volatile__("ldtilecfg %0" : : "m"(kFullTiles));
  }
  ~AmxTiles() { __asm__ __volatile__("ldtilecfg %0" : : "m"(saved_)); }
  AmxTiles(const AmxTiles&) = delete;
  AmxTiles& operator=(const AmxTiles&) = delete;

  template <int kTile>
  QDELTA_CPU_INLINE void zero() {
    __asm__ __volatile__("tilezero %%tmm%c0" : : "n"(kTile));
  }

  template <int kTile>
  QDELTA_CPU_INLINE void load(Rows<float> from) {
    __asm__ __volatile__("tileloadd (%0,%1,4), %%tmm%c2"
                         :
                         : "r"(from.data), "r"(from.stride), "n"(kTile)
                         : "memory");
  }

  /// For rows that should not push others out of L1.
  template <int kTile>
  QDELTA_CPU_INLINE void load_once(Rows<float> from) {
    __asm__ __volatile__("tileloaddt1 (%0,%1,4), %%tmm%c2"
                         :
                         : "r"(from.data), "r"(from.stride), "n"(kTile)
                         : "memory");
  }

  template <int kTile>
  QDELTA_CPU_INLINE void store(Rows<float> to) {
    __asm__ __volatile__("tilestored %%tmm%c2, (%0,%1,4)"
                         :
                         : "r"(to.data), "r"(to.stride), "n"(kTile)
                         : "memory");
  }

  /// sums[i][j] += Σ_d left[i][d] · right[d][j], where · is the dot product of two pairs.
  template <int kSums, int kLeft, int kRight>
  QDELTA_CPU_INLINE void add_product() {
    __asm__ __volatile__("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                         :
                         : "n"(kSums), "n"(kLeft), "n"(kRight));
  }

 private:
  struct alignas(64) Configuration {
    std::uint8_t palette;
    std::uint8_t reserved[15];
    std::uint16_t row_bytes[16];
    std::uint8_t rows[16];
  };

  Configuration saved_;
};

}  // namespace qdelta::detail

#endif
