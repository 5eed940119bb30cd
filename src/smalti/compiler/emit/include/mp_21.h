// A warp of MUSA's mp_21 has 128 lanes, and its shuffles reach 32. Votes are made of those, to concern the same 32.

#define SM_VOTE_BALLOT sm_ballot
#define SM_VOTE_ANY(lanes, condition) (sm_ballot(lanes, condition) != 0)
#define SM_VOTE_ALL(lanes, condition) (sm_ballot(lanes, !(condition)) == 0)

SM_INLINE unsigned sm_ballot(unsigned lanes, bool condition) {
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= (unsigned)(__shfl_sync(lanes, (int)condition, lane, 32) & 1) << lane;
  return bits & lanes;
}
