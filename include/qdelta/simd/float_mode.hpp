// The processor's floating-point mode.
#pragma once

#include <cfenv>
#include <cstdint>

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace qdelta::detail {

// QDELTA_PORTABLE has no say here, so that units built with and without it share one class.
#if defined(__SSE2__) || (defined(__aarch64__) && defined(__GNUC__))

/// While it lives, this thread rounds to nearest, traps nothing, and takes denormals as zero: a
/// decaying state is full of them, and they can cost a hundred times an ordinary number.
class KernelFloatMode {
 public:
  KernelFloatMode() : saved_(read()) { write(kKernelMode); }
  ~KernelFloatMode() { write(saved_); }
  KernelFloatMode(const KernelFloatMode&) = delete;
  KernelFloatMode& operator=(const KernelFloatMode&) = delete;

 private:
#if defined(__SSE2__)
  static constexpr std::uint64_t kKernelMode = 0x9fc0;  // MXCSR: FTZ, DAZ, all exceptions masked
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#else
  static constexpr std::uint64_t kKernelMode = 1U << 24;  // FPCR: FZ
  static std::uint64_t read() {
    std::uint64_t mode = 0;
    __asm__ __volatile__("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) {
    __asm__ __volatile__("msr fpcr, %0" : : "r"(mode) : "memory");
  }
#endif

  std::uint64_t saved_;
};

#else

/// The same, but for denormals, over which standard C++ has no control.
class KernelFloatMode {
 public:
  KernelFloatMode() {
    std::feholdexcept(&saved_);
    std::fesetround(FE_TONEAREST);
  }
  ~KernelFloatMode() { std::fesetenv(&saved_); }
  KernelFloatMode(const KernelFloatMode&) = delete;
  KernelFloatMode& operator=(const KernelFloatMode&) = delete;

 private:
  std::fenv_t saved_{};
};

#endif

}  // namespace qdelta::detail
