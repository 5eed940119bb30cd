// Shuffles and votes on a wave of 64 lanes, from a dialect's sm_word_of_lane and sm_wave_ballot. The language's masks
// concern 32 lanes, so each half of the wave is a warp of its own.

#define SM_ALL_LANES 0xffffffffu
#define SM_LANE ((int)SM_THREAD & 63)
#define SM_SHUFFLE_INDEX(lanes, value, lane, width) sm_of_lane(value, (SM_LANE & -width) | ((lane) & (width - 1)))
#define SM_SHUFFLE_XOR(lanes, value, by, width) sm_of_near(value, SM_LANE ^ sm_amount(by, width), 0, width)
#define SM_SHUFFLE_UP(lanes, value, by, width) sm_of_near(value, SM_LANE - sm_amount(by, width), -width, width)
#define SM_SHUFFLE_DOWN(lanes, value, by, width) sm_of_near(value, SM_LANE + sm_amount(by, width), 0, width)
#define SM_VOTE_BALLOT(lanes, condition) ((unsigned)(sm_wave_ballot(condition) >> (SM_LANE & 32)) & (lanes))
#define SM_VOTE_ANY(lanes, condition) (SM_VOTE_BALLOT(lanes, condition) != 0)
#define SM_VOTE_ALL(lanes, condition) (SM_VOTE_BALLOT(lanes, !(condition)) == 0)

SM_INLINE int sm_amount(int by, int width) { return by & (width > 32 ? 63 : 31); }
template <class T> SM_INLINE T sm_of_lane(T value, int lane) {
  int words[2] = {};
  __builtin_memcpy(words, &value, sizeof(T));
  words[0] = sm_word_of_lane(words[0], lane);
  if (sizeof(T) > 4) words[1] = sm_word_of_lane(words[1], lane);
  __builtin_memcpy(&value, words, sizeof(T));
  return value;
}
// A lane keeps its own value if the other is past its group of `width`, or before its own number & `floor`.
template <class T> SM_INLINE T sm_of_near(T value, int lane, int floor, int width) {
  return sm_of_lane(value, lane >= (SM_LANE & floor) && lane <= (SM_LANE | (width - 1)) ? lane : SM_LANE);
}
