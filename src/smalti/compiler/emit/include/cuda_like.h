// The keywords and built-in functions of CUDA, which MUSA and MACA have too.

#define SM_INLINE static __device__ __forceinline__
#define SM_MEMBER __device__
#define SM_KERNEL __global__
#define SM_THREADS(...) __launch_bounds__(__VA_ARGS__)
#define SM_THREAD threadIdx.x
#define SM_BLOCK(axis) blockIdx.axis
#define SM_DECLARE_SHARED extern __shared__ __align__(1024) char sm_shared[]
#define SM_ALL_LANES 0xffffffffu
#define SM_SHUFFLE_INDEX __shfl_sync
#define SM_SHUFFLE_XOR __shfl_xor_sync
#define SM_SHUFFLE_UP __shfl_up_sync
#define SM_SHUFFLE_DOWN __shfl_down_sync
#define SM_VOTE_ANY __any_sync
#define SM_VOTE_ALL __all_sync
#define SM_VOTE_BALLOT __ballot_sync

SM_INLINE unsigned sm_bits_of_f32(float x) { return __float_as_uint(x); }
SM_INLINE sm_u64 sm_bits_of_f64(double x) { return __double_as_longlong(x); }
SM_INLINE float sm_f32_of_bits(unsigned bits) { return __uint_as_float(bits); }
SM_INLINE double sm_f64_of_bits(sm_u64 bits) { return __longlong_as_double(bits); }
SM_INLINE int sm_popcount_u32(unsigned a) { return __popc(a); }
SM_INLINE int sm_popcount_u64(sm_u64 a) { return __popcll(a); }
SM_INLINE int sm_clz_u32(unsigned a) { return __clz(a); }
SM_INLINE int sm_clz_u64(sm_u64 a) { return __clzll(a); }

SM_INLINE float sm_ieee_add_f32(float a, float b) { return __fadd_rn(a, b); }
SM_INLINE float sm_ieee_sub_f32(float a, float b) { return __fsub_rn(a, b); }
SM_INLINE float sm_ieee_mul_f32(float a, float b) { return __fmul_rn(a, b); }
SM_INLINE float sm_ieee_div_f32(float a, float b) { return __fdiv_rn(a, b); }
SM_INLINE double sm_ieee_add_f64(double a, double b) { return __dadd_rn(a, b); }
SM_INLINE double sm_ieee_sub_f64(double a, double b) { return __dsub_rn(a, b); }
SM_INLINE double sm_ieee_mul_f64(double a, double b) { return __dmul_rn(a, b); }
SM_INLINE double sm_ieee_div_f64(double a, double b) { return __ddiv_rn(a, b); }
SM_INLINE float sm_fast_exp(float x) { return __expf(x); }
SM_INLINE float sm_fast_log(float x) { return __logf(x); }
SM_INLINE float sm_fast_log2(float x) { return __log2f(x); }
SM_INLINE float sm_fast_sin(float x) { return __sinf(x); }
SM_INLINE float sm_fast_cos(float x) { return __cosf(x); }
SM_INLINE float sm_fast_reciprocal(float x) { return __fdividef(1.0f, x); }

SM_INLINE void sm_sync_warp(unsigned lanes) { __syncwarp(lanes); }
SM_INLINE void sm_sync_block() { __syncthreads(); }
SM_INLINE void sm_fence_block() { __threadfence_block(); }
SM_INLINE void sm_fence_device() { __threadfence(); }
SM_INLINE void sm_fence_system() { __threadfence_system(); }

template <bool System, class Word> SM_INLINE Word sm_compare_and_swap(Word* at, Word expected, Word value) {
  if constexpr (System) return atomicCAS_system(at, expected, value);
  else return atomicCAS(at, expected, value);
}
SM_INLINE int sm_atomic_add_i32(int* at, int value) { return atomicAdd(at, value); }
SM_INLINE unsigned sm_atomic_add_u32(unsigned* at, unsigned value) { return atomicAdd(at, value); }
SM_INLINE float sm_atomic_add_f32(float* at, float value) { return atomicAdd(at, value); }
SM_INLINE int sm_atomic_min_i32(int* at, int value) { return atomicMin(at, value); }
SM_INLINE int sm_atomic_max_i32(int* at, int value) { return atomicMax(at, value); }

// With no timer of a known rate, this counts cycles and takes the chip to run at 1.5 GHz.
SM_INLINE sm_i64 sm_microseconds() { return clock64() / 1500; }

SM_INLINE void sm_fail(const char* message, const char* file, int line) {
  SM_PRINT("%s:%d: assertion failed: %s\n", file, line, message);
  __builtin_trap();
}
