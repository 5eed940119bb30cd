// What Ada adds: conversions of 8-bit floats, which come in pairs.

SM_INLINE sm_e4m3 sm_to_e4m3(float x) { return sm_to_e4m3_pair(x); }
SM_INLINE sm_e5m2 sm_to_e5m2(float x) { return sm_to_e5m2_pair(x); }
SM_INLINE float sm_from_e4m3(sm_e4m3 x) { return sm_from_f16(sm_from_e4m3_pair(x)); }

// Neighbours in registers are widened by one instruction.
SM_INLINE float sm_from_e4m3_in(const sm_e4m3* run, int at) {
  return sm_from_f16(sm_from_e4m3_pair(((const sm_u16*)run)[at >> 1]) >> (at & 1) * 16);
}
