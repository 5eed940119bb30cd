// What Ada adds: conversions of 8-bit floats, which come in pairs.

SM_INLINE void sm_pack_e4m3(sm_e4m3* to, float first, float second) {
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(*(sm_u16*)to) : "f"(second), "f"(first));
}
SM_INLINE void sm_pack_e5m2(sm_e5m2* to, float first, float second) {
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(*(sm_u16*)to) : "f"(second), "f"(first));
}
SM_INLINE sm_e4m3 sm_to_e4m3(float x) { sm_u16 pair; sm_pack_e4m3((sm_e4m3*)&pair, x, 0.0f); return pair; }
SM_INLINE sm_e5m2 sm_to_e5m2(float x) { sm_u16 pair; sm_pack_e5m2((sm_e5m2*)&pair, x, 0.0f); return pair; }
SM_INLINE float sm_from_e4m3(sm_e4m3 x) {
  unsigned pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((sm_u16)x));
  return sm_from_f16(pair);
}
