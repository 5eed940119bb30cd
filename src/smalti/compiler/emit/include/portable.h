// The helpers of every C-family printer, in plain C. A dialect's header defines SM_INLINE, and replaces what its
// hardware does better.

#define SM_INLINE static inline
#define SM_PRINT printf
#define SM_INFINITY sm_f32_of_bits(0x7f800000u)
#define SM_NAN sm_f32_of_bits(0x7fc00000u)

typedef signed char sm_i8;
typedef short sm_i16;
typedef long long sm_i64;
typedef unsigned char sm_u8;
typedef unsigned short sm_u16;
typedef unsigned long long sm_u64;
typedef unsigned short sm_f16;
typedef unsigned short sm_bf16;
typedef unsigned char sm_e4m3;
typedef unsigned char sm_e5m2;

SM_INLINE unsigned sm_bits_of_f32(float x) { unsigned bits; __builtin_memcpy(&bits, &x, 4); return bits; }
SM_INLINE sm_u64 sm_bits_of_f64(double x) { sm_u64 bits; __builtin_memcpy(&bits, &x, 8); return bits; }
SM_INLINE float sm_f32_of_bits(unsigned bits) { float x; __builtin_memcpy(&x, &bits, 4); return x; }
SM_INLINE double sm_f64_of_bits(sm_u64 bits) { double x; __builtin_memcpy(&x, &bits, 8); return x; }

SM_INLINE int sm_min_i32(int a, int b) { return a < b ? a : b; }
SM_INLINE int sm_max_i32(int a, int b) { return a < b ? b : a; }
SM_INLINE unsigned sm_min_u32(unsigned a, unsigned b) { return a < b ? a : b; }
SM_INLINE unsigned sm_max_u32(unsigned a, unsigned b) { return a < b ? b : a; }
SM_INLINE sm_i64 sm_min_i64(sm_i64 a, sm_i64 b) { return a < b ? a : b; }
SM_INLINE sm_i64 sm_max_i64(sm_i64 a, sm_i64 b) { return a < b ? b : a; }
SM_INLINE sm_u64 sm_min_u64(sm_u64 a, sm_u64 b) { return a < b ? a : b; }
SM_INLINE sm_u64 sm_max_u64(sm_u64 a, sm_u64 b) { return a < b ? b : a; }
SM_INLINE int sm_abs_i32(int a) { return a < 0 ? (int)-(unsigned)a : a; }
SM_INLINE sm_i64 sm_abs_i64(sm_i64 a) { return a < 0 ? (sm_i64)-(sm_u64)a : a; }
SM_INLINE int sm_popcount_u32(unsigned a) { return __builtin_popcount(a); }
SM_INLINE int sm_popcount_u64(sm_u64 a) { return __builtin_popcountll(a); }
SM_INLINE int sm_clz_u32(unsigned a) { return a ? __builtin_clz(a) : 32; }
SM_INLINE int sm_clz_u64(sm_u64 a) { return a ? __builtin_clzll(a) : 64; }

// Shifts by any count.

SM_INLINE unsigned sm_shl_u32(unsigned a, unsigned count) { return count < 32 ? a << count : 0; }
SM_INLINE sm_u64 sm_shl_u64(sm_u64 a, sm_u64 count) { return count < 64 ? a << count : 0; }
SM_INLINE unsigned sm_shr_u32(unsigned a, unsigned count) { return count < 32 ? a >> count : 0; }
SM_INLINE sm_u64 sm_shr_u64(sm_u64 a, sm_u64 count) { return count < 64 ? a >> count : 0; }
SM_INLINE int sm_shr_i32(int a, unsigned count) { return a >> sm_min_u32(count, 31); }
SM_INLINE sm_i64 sm_shr_i64(sm_i64 a, sm_u64 count) { return a >> sm_min_u64(count, 63); }

// Powers that wrap. With a negative exponent they are truncated.

SM_INLINE sm_u64 sm_power_u64(sm_u64 base, sm_u64 exponent) {
  sm_u64 result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}
SM_INLINE sm_i64 sm_power_i64(sm_i64 base, sm_i64 exponent) {
  return exponent >= 0 ? sm_power_u64(base, exponent) : base == 1 || base == -1 ? sm_power_u64(base, exponent & 1) : 0;
}
SM_INLINE unsigned sm_power_u32(unsigned base, unsigned exponent) { return (unsigned)sm_power_u64(base, exponent); }
SM_INLINE int sm_power_i32(int base, int exponent) { return (int)sm_power_i64(base, exponent); }

// Division that is defined for every pair of operands.

SM_INLINE unsigned sm_truncdiv_u32(unsigned a, unsigned b) { return b ? a / b : 0; }
SM_INLINE unsigned sm_truncmod_u32(unsigned a, unsigned b) { return b ? a % b : 0; }
SM_INLINE sm_u64 sm_truncdiv_u64(sm_u64 a, sm_u64 b) { return b ? a / b : 0; }
SM_INLINE sm_u64 sm_truncmod_u64(sm_u64 a, sm_u64 b) { return b ? a % b : 0; }
SM_INLINE int sm_truncdiv_i32(int a, int b) { return b == 0 || b == -1 ? (int)((unsigned)a * b) : a / b; }
SM_INLINE int sm_truncmod_i32(int a, int b) { return b == 0 || b == -1 ? 0 : a % b; }
SM_INLINE sm_i64 sm_truncdiv_i64(sm_i64 a, sm_i64 b) { return b == 0 || b == -1 ? (sm_i64)((sm_u64)a * b) : a / b; }
SM_INLINE sm_i64 sm_truncmod_i64(sm_i64 a, sm_i64 b) { return b == 0 || b == -1 ? 0 : a % b; }
SM_INLINE int sm_floordiv_i32(int a, int b) { return sm_truncdiv_i32(a, b) - (sm_truncmod_i32(a, b) && (a ^ b) < 0); }
SM_INLINE int sm_floormod_i32(int a, int b) {
  const int rest = sm_truncmod_i32(a, b);
  return rest && (a ^ b) < 0 ? rest + b : rest;
}
SM_INLINE sm_i64 sm_floordiv_i64(sm_i64 a, sm_i64 b) {
  return sm_truncdiv_i64(a, b) - (sm_truncmod_i64(a, b) && (a ^ b) < 0);
}
SM_INLINE sm_i64 sm_floormod_i64(sm_i64 a, sm_i64 b) {
  const sm_i64 rest = sm_truncmod_i64(a, b);
  return rest && (a ^ b) < 0 ? rest + b : rest;
}

SM_INLINE bool sm_isnan_f32(float x) { return x != x; }
SM_INLINE bool sm_isnan_f64(double x) { return x != x; }
SM_INLINE bool sm_isinf_f32(float x) { return sm_bits_of_f32(x) << 1 == 0xff000000u; }
SM_INLINE bool sm_isinf_f64(double x) { return sm_bits_of_f64(x) << 1 == 0xffe0000000000000ull; }
SM_INLINE bool sm_isfinite_f32(float x) { return sm_bits_of_f32(x) << 1 < 0xff000000u; }
SM_INLINE bool sm_isfinite_f64(double x) { return sm_bits_of_f64(x) << 1 < 0xffe0000000000000ull; }
SM_INLINE float sm_sigmoid_f32(float x) { return 1.0f / (1.0f + expf(-x)); }
SM_INLINE double sm_sigmoid_f64(double x) { return 1.0 / (1.0 + exp(-x)); }

// Narrow floats, held as their bits.

// A float that rounds to a narrower type as x itself would: the next toward zero, made odd unless it is exact.
SM_INLINE float sm_round_to_odd(double x) {
  const float near = (float)x;
  const unsigned beyond = x < 0 ? near < x : near > x;
  return sm_f32_of_bits((sm_bits_of_f32(near) - beyond) | (near < x || near > x));
}
// The code nearest to |x| in a format with so many bits of fraction and this bias, however far past its range.
SM_INLINE unsigned sm_round_magnitude(float x, int fraction, int bias) {
  const unsigned size = sm_bits_of_f32(x) & 0x7fffffffu, dropped = 23 - fraction;
  const unsigned lever = (128 - bias + dropped) << 23;  // a float whose last bit is worth the least subnormal
  const unsigned subnormal = sm_bits_of_f32(sm_f32_of_bits(size) + sm_f32_of_bits(lever)) - lever;
  const unsigned normal = (size - ((127 - bias) << 23) + (1u << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
  return size < (unsigned)(128 - bias) << 23 ? subnormal : normal;
}
// The value of a finite code without its sign.
SM_INLINE float sm_magnitude(unsigned code, int fraction, int bias) {
  const float normal = sm_f32_of_bits((code << (23 - fraction)) + ((127 - bias) << 23));
  return code >> fraction ? normal : 2.0f * normal - sm_f32_of_bits((128 - bias) << 23);
}
SM_INLINE float sm_from_bf16(sm_bf16 x) { return sm_f32_of_bits((unsigned)x << 16); }
SM_INLINE sm_bf16 sm_to_bf16(float x) {
  const unsigned bits = sm_bits_of_f32(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
SM_INLINE float sm_from_f16(sm_f16 x) {
  const unsigned code = x & 0x7fff;
  const unsigned size = code < 0x7c00 ? sm_bits_of_f32(sm_magnitude(code, 10, 15)) : code << 13 | 0x7f800000u;
  return sm_f32_of_bits(size | (x & 0x8000u) << 16);
}
SM_INLINE sm_f16 sm_to_f16(float x) {
  return x != x ? 0x7fff : sm_min_u32(sm_round_magnitude(x, 10, 15), 0x7c00) | (sm_bits_of_f32(x) >> 16 & 0x8000);
}
SM_INLINE float sm_from_e5m2(sm_e5m2 x) { return sm_from_f16(x << 8); }
SM_INLINE sm_e5m2 sm_to_e5m2(float x) {
  return x != x ? 0x7f : sm_min_u32(sm_round_magnitude(x, 2, 15), 0x7b) | (sm_bits_of_f32(x) >> 24 & 0x80);
}
SM_INLINE float sm_from_e4m3(sm_e4m3 x) {
  const float size = (x & 0x7f) == 0x7f ? SM_NAN : sm_magnitude(x & 0x7f, 3, 7);
  return x & 0x80 ? -size : size;
}
SM_INLINE sm_e4m3 sm_to_e4m3(float x) {
  return x != x ? 0x7f : sm_min_u32(sm_round_magnitude(x, 3, 7), 0x7e) | (sm_bits_of_f32(x) >> 24 & 0x80);
}
