// What Ampere adds.

SM_INLINE sm_bf16 sm_to_bf16(float x) { sm_bf16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
SM_INLINE void sm_pack_bf16(sm_bf16* to, float first, float second) {
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(*(unsigned*)to) : "f"(second), "f"(first));
}
SM_INLINE void sm_pack_f16(sm_f16* to, float first, float second) {
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(*(unsigned*)to) : "f"(second), "f"(first));
}

// Reads `given` bytes, and fills the rest with zeros. Only a move of 16 bytes can skip the L1 cache.
template <int Bytes> SM_INLINE void sm_copy_async(unsigned to, const void* from, int given = Bytes) {
  if (Bytes == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(given) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(Bytes), "r"(given) : "memory");
}
SM_INLINE void sm_commit_copy() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> SM_INLINE void sm_wait_copy() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

SM_INLINE void sm_barrier_init(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
SM_INLINE void sm_arrive(unsigned barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
}
SM_INLINE void sm_arrive_after_copies(unsigned barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}
SM_INLINE void sm_await(unsigned barrier, int parity) {
  asm volatile("{ .reg .pred over; again: mbarrier.test_wait.parity.shared.b64 over, [%0], %1; @!over bra again; }"
               ::"r"(barrier), "r"(parity) : "memory");
}
