// What CUDA has beside the instructions of ptx.py.

#define SM_ASSUME __builtin_assume

using sm_two_words = uint2;
using sm_four_words = uint4;
typedef struct __half sm_vendor_f16;
typedef struct __nv_bfloat16 sm_vendor_bf16;
struct alignas(64) sm_tensor_map { sm_u64 words[16]; };

SM_INLINE unsigned sm_window(const void* shared) { return (unsigned)__cvta_generic_to_shared(shared); }

// The compiler cannot fold an offset back into the index that this address came from.
template <class T> SM_INLINE T* sm_opaque(T* at) {
  asm("" : "+l"(at));
  return at;
}

// The hardware's shifts take any count.
SM_INLINE unsigned sm_shl_u32(unsigned a, unsigned count) { return __funnelshift_lc(0, a, count); }
SM_INLINE unsigned sm_shr_u32(unsigned a, unsigned count) { return __funnelshift_rc(a, 0, count); }

// From the register that holds the element and its neighbour, this takes one instruction rather than two.
SM_INLINE float sm_from_bf16_in(const sm_bf16* run, int at) {
  const unsigned pair = ((const unsigned*)run)[at >> 1];
  return sm_f32_of_bits(at & 1 ? pair & 0xffff0000u : pair << 16);
}

// A C function's 16-bit float keeps its bits. Any other result is converted.
template <class T> SM_INLINE sm_f16 sm_result_f16(const T& x) { return sm_to_f16((float)x); }
SM_INLINE sm_f16 sm_result_f16(const sm_vendor_f16& x) { return *(const sm_f16*)&x; }

SM_INLINE float sm_fast_exp(float x) { return sm_fast_exp2(x * 1.442695f); }
SM_INLINE float sm_fast_exp10(float x) { return sm_fast_exp2(x * 3.321928f); }
SM_INLINE float sm_fast_log(float x) { return sm_fast_log2(x) * 0.6931472f; }
SM_INLINE float sm_fast_log10(float x) { return sm_fast_log2(x) * 0.30103f; }
SM_INLINE float sm_fast_sigmoid(float x) { return sm_fast_reciprocal(1.0f + sm_fast_exp(-x)); }

SM_INLINE sm_u64 sm_descriptor(unsigned low, unsigned high) { return (sm_u64)high << 32 | low; }
// Keeps the compiler from moving a use of these registers across this point.
template <int Count> SM_INLINE void sm_pin(float* registers) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
template <int Count> SM_INLINE void sm_pin(void* registers) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(((unsigned*)registers)[i])::"memory");
}

// A cooperative launch has a workspace, whose second word counts arrivals. Their sum flips its top bit alone.
SM_INLINE void sm_meet_other_blocks() {
  if (threadIdx.x == 0) {
    unsigned high, low;
    asm("mov.u32 %0, %%envreg1;" : "=r"(high));
    asm("mov.u32 %0, %%envreg2;" : "=r"(low));
    unsigned* const arrivals = (unsigned*)((sm_u64)high << 32 | low) + 1;
    const unsigned others = gridDim.x * gridDim.y * gridDim.z - 1;
    const unsigned share = blockIdx.x | blockIdx.y | blockIdx.z ? 1 : 0x80000000u - others;
    unsigned before, now;
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(arrivals), "r"(share) : "memory");
    do {
      asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(arrivals) : "memory");
    } while ((int)(before ^ now) >= 0);
  }
}

SM_INLINE void sm_sync_grid() {
  __syncthreads();
  sm_meet_other_blocks();
  __syncthreads();
}

SM_INLINE sm_i64 sm_microseconds() {
  sm_u64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds) :: "memory");
  return nanoseconds / 1000;
}

SM_INLINE void sm_fail(const char* message, const char* file, int line) {
#ifdef __CUDACC_RTC__
  __assertfail(message, file, line, "kernel", 1);
#else
  __assert_fail(message, file, line, "kernel");
#endif
}
