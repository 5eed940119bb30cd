// What MACA does otherwise than CUDA: its waves have 64 lanes, and its masks 64 bits.

SM_INLINE int sm_word_of_lane(int word, int lane) { return __shfl_sync(__activemask(), word, lane, 64); }
SM_INLINE sm_u64 sm_wave_ballot(bool condition) { return __ballot_sync(__activemask(), condition); }
SM_INLINE void sm_sync_warp(unsigned) { __syncwarp(); }
