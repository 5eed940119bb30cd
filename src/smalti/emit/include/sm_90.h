// What Hopper adds.

struct alignas(64) sm_tensor_map { sm_u64 words[16]; };

SM_INLINE void sm_sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
SM_INLINE void sm_fence_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
SM_INLINE void sm_fence_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

SM_INLINE void sm_arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
SM_INLINE void sm_arrive_at(unsigned barrier, int block) {
  asm volatile("{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far]; }"
               ::"r"(barrier), "r"(block) : "memory");
}
SM_INLINE void sm_expect(unsigned barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
SM_INLINE void sm_expect_and_arrive(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
SM_INLINE void sm_await(unsigned barrier, int parity) {
  asm volatile("{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

SM_INLINE void sm_prefetch_map(const sm_tensor_map& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }
SM_INLINE void sm_commit_store() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int Pending> SM_INLINE void sm_wait_store() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}
