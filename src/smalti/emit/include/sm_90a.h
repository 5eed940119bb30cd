// What Hopper has and later GPUs lack.

SM_INLINE sm_u64 sm_descriptor(unsigned low, unsigned high) { return (sm_u64)high << 32 | low; }
SM_INLINE void sm_fence_gemm() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SM_INLINE void sm_commit_gemm() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> SM_INLINE void sm_wait_gemm() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
// Keeps the compiler from moving a use of these registers across this point.
template <int Count> SM_INLINE void sm_pin(float* registers) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
template <int Count> SM_INLINE void sm_pin(void* registers) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(((unsigned*)registers)[i])::"memory");
}
template <int Count> SM_INLINE void sm_raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count> SM_INLINE void sm_lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
