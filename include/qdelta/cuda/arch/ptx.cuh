// All the inline PTX: synchronisation, asynchronous copies and matrix instructions.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "qdelta/cuda/arch/architecture.hpp"

#define QDELTA_DEVICE __device__ __forceinline__

namespace qdelta::detail::gpu::ptx {

using Word = std::uint32_t;

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, __half>;

QDELTA_DEVICE Word shared_address(const void* pointer) {
  return static_cast<Word>(__cvta_generic_to_shared(pointer));
}

/// Programmatic dependent launch lets a kernel start before the previous one in its stream has
/// finished, so every kernel calls this before it touches device memory.
QDELTA_DEVICE void wait_for_previous_grid() {
  if constexpr (kTarget.dependent_launch) asm volatile("griddepcontrol.wait;" ::: "memory");
}

QDELTA_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

QDELTA_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Keeps the compiler from moving a register's uses across the statements on either side.
QDELTA_DEVICE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
QDELTA_DEVICE void fence_operand(int& value) { asm volatile("" : "+r"(value)::"memory"); }
QDELTA_DEVICE void fence_operand(Word& value) { asm volatile("" : "+r"(value)::"memory"); }

/// The same value under another name in the PTX. The assembler removes the move.
QDELTA_DEVICE float renamed(float value) {
  float copy = 0;
  asm volatile("mov.f32 %0, %1;" : "=f"(copy) : "f"(value));
  return copy;
}

/// True in one lane of the warp. The assembler then knows that only one thread runs what follows.
QDELTA_DEVICE bool elect_one() {
  Word elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

/// Named barriers, for some of a block's threads. `sync` waits for the others, and `arrive` does
/// not.
QDELTA_DEVICE void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
QDELTA_DEVICE void named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/// An mbarrier in shared memory.
struct Mbarrier {
  std::uint64_t state;

  QDELTA_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }
  QDELTA_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  /// Arrives when this thread's earlier `cp_async` copies have completed.
  QDELTA_DEVICE void arrive_on_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  /// Arrives, and keeps the phase from completing until TMA has delivered this many bytes.
  QDELTA_DEVICE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  QDELTA_DEVICE void wait(int phase) {
    Word passed = 0;
    while (passed == 0) {
      asm volatile(
#if __CUDA_ARCH__ >= 900
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
#else
          "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; "
          "}"
#endif
          : "=r"(passed)
          : "r"(shared_address(this)), "r"(phase)
          : "memory");
    }
  }
};

/// Copies 16 bytes to shared memory. Unless `valid`, it writes zeros and reads nothing.
QDELTA_DEVICE void cp_async(void* to, const void* from, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}
/// Unless they exist, this one does nothing.
QDELTA_DEVICE void cp_async_if(bool exist, void* to, const void* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
          shared_address(to)),
      "l"(from), "r"(int{exist})
      : "memory");
}
QDELTA_DEVICE void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

QDELTA_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// TMA, the tensor memory accelerator of sm_90. A load reports its bytes to an mbarrier.

QDELTA_DEVICE void tma_load_bytes(void* to, const void* from, int bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}
QDELTA_DEVICE void tma_load(void* to, const CUtensorMap& map, const int (&at)[5],
                            Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(to)),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
      "r"(shared_address(&barrier))
      : "memory");
}
QDELTA_DEVICE void tma_store(const void* from, const CUtensorMap& map, const int (&at)[5]) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];\n"
      "cp.async.bulk.commit_group;" ::"r"(shared_address(from)),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
      : "memory");
}
QDELTA_DEVICE void tma_store_bytes(const void* from, void* to, int bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes)
      : "memory");
}
/// Until this thread's `tma_store` calls have read their shared memory.
QDELTA_DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
/// TMA and wgmma use shared memory through the async proxy. This makes the ordinary writes that
/// this thread has made or waited for visible to them.
QDELTA_DEVICE void fence_async_proxy() {
  if constexpr (kTarget.tma) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// A warpgroup gives registers to the block's pool, or takes them from it.
template <int kRegisters>
QDELTA_DEVICE void setmaxnreg() {
  if constexpr (kTarget.setmaxnreg && kRegisters < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
  } else if constexpr (kTarget.setmaxnreg) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
  }
}

// Four 8 × 8 matrices of 16-bit numbers. Each lane names one row.

#define QDELTA_LDMATRIX(modifier)                                                          \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                            \
               : "r"(shared_address(row))                                                  \
               : "memory")
QDELTA_DEVICE void ldmatrix(Word (&r)[4], const void* row) { QDELTA_LDMATRIX(""); }
QDELTA_DEVICE void ldmatrix_trans(Word (&r)[4], const void* row) { QDELTA_LDMATRIX(".trans"); }
#undef QDELTA_LDMATRIX

QDELTA_DEVICE void stmatrix(const Word (&r)[4], void* row) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(shared_address(row))
               : "memory");
}
QDELTA_DEVICE void stmatrix_trans(const Word (&r)[4], void* row) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(shared_address(row))
               : "memory");
}
QDELTA_DEVICE Word movmatrix_trans(Word matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

/// One warp: c (16 × 8) += a · b. `float` means TF32 operands, 8 deep; the others are 16 deep.
template <class T>
QDELTA_DEVICE void mma(float* c, const Word (&a)[4], Word b0, Word b1) {
#define QDELTA_MMA(shape, type)                                             \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type      \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, float>) {
    QDELTA_MMA("m16n8k8", "tf32");
  } else if constexpr (kIsHalf<T>) {
    QDELTA_MMA("m16n8k16", "f16");
  } else {
    QDELTA_MMA("m16n8k16", "bf16");
  }
#undef QDELTA_MMA
}

/// One warp: c (8 × 8) += a · b in f64, 4 deep.
QDELTA_DEVICE void mma_f64(double* c, double a, double b) {
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
      : "+d"(c[0]), "+d"(c[1])
      : "d"(a), "d"(b));
}

// Four warps: c (64 × 16·kBlocks) += a · b, with a in registers and b in shared memory.

QDELTA_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
QDELTA_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
QDELTA_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

#define QDELTA_BLOCK(m, i) \
  m(c[i][0]), m(c[i][1]), m(c[i][2]), m(c[i][3]), m(c[i][4]), m(c[i][5]), m(c[i][6]), m(c[i][7])
#define QDELTA_OPERANDS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}), "n"(int{kTransposed})
#define QDELTA_WGMMA(type, m)                                                                      \
  if constexpr (kBlocks == 2) {                                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type                       \
                 " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15},"                       \
                 " {%16,%17,%18,%19}, %20, %21, 1, 1, %22;"                                        \
                 : QDELTA_BLOCK(m, 0), QDELTA_BLOCK(m, 1)                                          \
                 : QDELTA_OPERANDS);                                                               \
  } else if constexpr (kBlocks == 8) {                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type                      \
                 " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%"   \
                 "21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40," \
                 "%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%"   \
                 "60,%61,%62,%63}, {%64,%65,%66,%67}, %68, %69, 1, 1, %70;"                        \
                 : QDELTA_BLOCK(m, 0), QDELTA_BLOCK(m, 1), QDELTA_BLOCK(m, 2), QDELTA_BLOCK(m, 3), \
                   QDELTA_BLOCK(m, 4), QDELTA_BLOCK(m, 5), QDELTA_BLOCK(m, 6), QDELTA_BLOCK(m, 7)  \
                 : QDELTA_OPERANDS);                                                               \
  } else {                                                                                         \
    asm volatile(                                                                                  \
        "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                                \
        " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,"     \
        "%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, %37, 1, 1, %38;"            \
        : QDELTA_BLOCK(m, 0), QDELTA_BLOCK(m, 1), QDELTA_BLOCK(m, 2), QDELTA_BLOCK(m, 3)           \
        : QDELTA_OPERANDS);                                                                        \
  }
#define QDELTA_WGMMA_FOR_T            \
  if constexpr (kIsHalf<T> && kAdd) { \
    QDELTA_WGMMA("f16", "+f")         \
  } else if constexpr (kIsHalf<T>) {  \
    QDELTA_WGMMA("f16", "=f")         \
  } else if constexpr (kAdd) {        \
    QDELTA_WGMMA("bf16", "+f")        \
  } else {                            \
    QDELTA_WGMMA("bf16", "=f")        \
  }

/// `b` is a matrix descriptor. Without `kAdd`, c is overwritten.
template <class T, int kBlocks, bool kAdd, bool kTransposed, class Block>
QDELTA_DEVICE void wgmma(Block* c, const Word (&a)[4], std::uint64_t b) {
  static_assert(kBlocks == 2 || kBlocks == 4 || kBlocks == 8);
  QDELTA_WGMMA_FOR_T
}
#undef QDELTA_WGMMA
#undef QDELTA_OPERANDS

#define QDELTA_OPERANDS \
  "l"(a), "l"(b), "n"(int{kAdd}), "n"(int{kTransposedA}), "n"(int{kTransposedB})
#define QDELTA_WGMMA(type, m)                                                                  \
  if constexpr (kBlocks == 2) {                                                                \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type                   \
                 " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15},"                   \
                 " %16, %17, %18, 1, 1, %19, %20;"                                             \
                 : QDELTA_BLOCK(m, 0), QDELTA_BLOCK(m, 1)                                      \
                 : QDELTA_OPERANDS);                                                           \
  } else {                                                                                     \
    asm volatile(                                                                              \
        "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                            \
        " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22," \
        "%23,%24,%25,%26,%27,%28,%29,%30,%31}, %32, %33, %34, 1, 1, %35, %36;"                 \
        : QDELTA_BLOCK(m, 0), QDELTA_BLOCK(m, 1), QDELTA_BLOCK(m, 2), QDELTA_BLOCK(m, 3)       \
        : QDELTA_OPERANDS);                                                                    \
  }

/// The same with a in shared memory too.
template <class T, int kBlocks, bool kAdd, bool kTransposedA, bool kTransposedB, class Block>
QDELTA_DEVICE void wgmma_shared(Block* c, std::uint64_t a, std::uint64_t b) {
  static_assert(kBlocks == 2 || kBlocks == 4);
  QDELTA_WGMMA_FOR_T
}
#undef QDELTA_WGMMA
#undef QDELTA_WGMMA_FOR_T
#undef QDELTA_OPERANDS
#undef QDELTA_BLOCK

}  // namespace qdelta::detail::gpu::ptx
