// The copy engine, the barriers and the tensor cores of compute capability 9.0, one function for each
// instruction. Shared memory is named by 32-bit addresses. The tests' emulator has its own of each.
#ifdef __CUDA_ARCH__

struct alignas(64) TensorMap {
  u64 opaque[16];
};

INLINE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

INLINE u32 shared_start() { return __cvta_generic_to_shared(shared_memory()); }

/// True in one thread of the warp, in a way that lets the compiler use the warp's own registers.
INLINE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

/// Waits for the first `kThreads` of the block.
template <int kThreads>
INLINE void meet() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

INLINE void start_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// The phase then also lasts until the copy engine has delivered `bytes`.
INLINE void arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

INLINE void wait_for_phase(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

INLINE void prefetch_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/// Copies the box that starts at these coordinates, innermost first. What lies outside the tensor is zero.
INLINE void fetch_box(u32 to, u32 barrier, const TensorMap* map, int a, int b, int c, int d) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {%3, %4, %5, "
      "%6}], [%1];" ::"r"(to),
      "r"(barrier), "l"(map), "r"(a), "r"(b), "r"(c), "r"(d)
      : "memory");
}

/// Copies one tap of each of a run of windows, of which the first has its corner at (x, y) of `image`.
INLINE void fetch_pixels(u32 to, u32 barrier, const TensorMap* map, int channel, int x, int y, int image,
                         u16 tap_x, u16 tap_y) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%2, {%3, "
      "%4, %5, %6}], [%1], {%7, %8};" ::"r"(to),
      "r"(barrier), "l"(map), "r"(channel), "r"(x), "r"(y), "r"(image), "h"(tap_x), "h"(tap_y)
      : "memory");
}

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Until at most `kPending` groups of products still run.
template <int kPending>
INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a use of the sums across the start or the end of their products.
template <int kCount>
INLINE void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int k = 0; k < kCount; ++k) asm volatile("" : "+f"(sums[k])::"memory");
}

#define NAMES_64                                                         \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_96 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_128 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_192                                                                    \
  NAMES_128                                                                          \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_256                                                                                \
  NAMES_192                                                                                      \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(k) "+f"(sums[k]), "+f"(sums[k + 1]), "+f"(sums[k + 2]), "+f"(sums[k + 3])
#define SUMS_16(k) SUMS_4(k), SUMS_4(k + 4), SUMS_4(k + 8), SUMS_4(k + 12)
#define SUMS_64 SUMS_16(0), SUMS_16(16)
#define SUMS_96 SUMS_64, SUMS_16(32)
#define SUMS_128 SUMS_96, SUMS_16(48)
#define SUMS_192 SUMS_128, SUMS_16(64), SUMS_16(80)
#define SUMS_256 SUMS_192, SUMS_16(96), SUMS_16(112)
#define WGMMA(n, types, flag, rest, ...)                                                         \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
               "k16.f32." types " {" NAMES_##n "}, " rest ";}"                                   \
               : SUMS_##n                                                                        \
               : __VA_ARGS__)
#define WGMMA_IF(n, ...)                                                          \
  if constexpr (kCount == n / 2 && kIsBfloat) WGMMA(n, "bf16.bf16", __VA_ARGS__); \
  if constexpr (kCount == n / 2 && !kIsBfloat) WGMMA(n, "f16.f16", __VA_ARGS__)

/// Four warps multiply 64 x 16 by 16 x (2 kCount). A turned operand has the sum as its outer dimension.
template <bool kIsBfloat, bool kLeftIsTurned, bool kRightIsTurned, int kCount>
INLINE void multiply(float (&sums)[kCount], u64 left, u64 right, int adds) {
#define OPERANDS "r"(adds), "l"(left), "l"(right), "n"(int(kLeftIsTurned)), "n"(int(kRightIsTurned))
  WGMMA_IF(64, "%32", "%33, %34, p, 1, 1, %35, %36", OPERANDS);
  WGMMA_IF(96, "%48", "%49, %50, p, 1, 1, %51, %52", OPERANDS);
  WGMMA_IF(128, "%64", "%65, %66, p, 1, 1, %67, %68", OPERANDS);
  WGMMA_IF(192, "%96", "%97, %98, p, 1, 1, %99, %100", OPERANDS);
  WGMMA_IF(256, "%128", "%129, %130, p, 1, 1, %131, %132", OPERANDS);
#undef OPERANDS
}

/// Likewise with the left operand in registers, and a turned right one.
template <bool kIsBfloat, int kCount>
INLINE void multiply_held(float (&sums)[kCount], const u32* left, u64 right) {
#define OPERANDS "r"(1), "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right)
  WGMMA_IF(64, "%32", "{%33, %34, %35, %36}, %37, p, 1, 1, 1", OPERANDS);
  WGMMA_IF(128, "%64", "{%65, %66, %67, %68}, %69, p, 1, 1, 1", OPERANDS);
#undef OPERANDS
}

/// It is volatile so that it stays before the products that take it.
template <bool kIsBfloat>
INLINE u32 to_pair(float low, float high) {
  u32 pair;
  if constexpr (kIsBfloat) asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  if constexpr (!kIsBfloat) asm volatile("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#endif
