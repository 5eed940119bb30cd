// What every NVIDIA GPU from sm_75 on has.

using sm_two_words = uint2;
using sm_four_words = uint4;
typedef struct __half sm_vendor_f16;
typedef struct __nv_bfloat16 sm_vendor_bf16;

SM_INLINE unsigned sm_window(const void* shared) { return (unsigned)__cvta_generic_to_shared(shared); }

SM_INLINE float sm_from_f16(sm_f16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
SM_INLINE sm_f16 sm_to_f16(float x) { sm_f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }

SM_INLINE float sm_fast_exp2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
SM_INLINE float sm_fast_log2(float x) { float y; asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
SM_INLINE float sm_fast_sqrt(float x) { float y; asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
SM_INLINE float sm_fast_rsqrt(float x) { float y; asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
SM_INLINE float sm_fast_tanh(float x) { float y; asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
SM_INLINE float sm_fast_reciprocal(float x) { float y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
SM_INLINE float sm_fast_exp(float x) { return sm_fast_exp2(x * 1.442695f); }
SM_INLINE float sm_fast_exp10(float x) { return sm_fast_exp2(x * 3.321928f); }
SM_INLINE float sm_fast_log(float x) { return sm_fast_log2(x) * 0.6931472f; }
SM_INLINE float sm_fast_log10(float x) { return sm_fast_log2(x) * 0.30103f; }
SM_INLINE float sm_fast_sigmoid(float x) { return sm_fast_reciprocal(1.0f + sm_fast_exp(-x)); }

SM_INLINE void sm_fence_block() { asm volatile("fence.acq_rel.cta;" ::: "memory"); }
SM_INLINE void sm_fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
SM_INLINE void sm_fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
SM_INLINE void sm_sync_named(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
SM_INLINE void sm_arrive_named(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
// A cooperative launch has a workspace, whose second word counts arrivals. Their sum flips its top bit alone.
SM_INLINE void sm_sync_grid() {
  __syncthreads();
  if (threadIdx.x == 0) {
    unsigned high, low;
    asm("mov.u32 %0, %%envreg1;" : "=r"(high));
    asm("mov.u32 %0, %%envreg2;" : "=r"(low));
    unsigned* const arrivals = (unsigned*)((sm_u64)high << 32 | low) + 1;
    const unsigned others = gridDim.x * gridDim.y * gridDim.z - 1;
    __threadfence();
    const unsigned before = atomicAdd(arrivals, blockIdx.x | blockIdx.y | blockIdx.z ? 1 : 0x80000000u - others);
    while ((int)(before ^ sm_load_volatile(arrivals)) >= 0) {}
    __threadfence();
  }
  __syncthreads();
}

SM_INLINE void sm_fail(const char* message, const char* file, int line) {
#ifdef __CUDACC_RTC__
  __assertfail(message, file, line, "kernel", 1);
#else
  __assert_fail(message, file, line, "kernel");
#endif
}
