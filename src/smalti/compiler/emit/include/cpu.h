// The helpers of the CPU back end. The float32 functions have no branches or calls, so that the compiler can vectorise
// the loops that use them. Their polynomials are minimax fits on the reduced ranges.

#define SM_INLINE static inline __attribute__((always_inline))
#define SM_PRINT(...) (printf(__VA_ARGS__), fflush(stdout))
#define SM_INFINITY __builtin_inff()
#define SM_NAN __builtin_nanf("")

typedef const char* sm_task(void** arguments, const sm_i64 grid[3], sm_i64 first, sm_i64 stop, char* scratch);
typedef const char* sm_pool(sm_task* task, void** arguments, const sm_i64 grid[3], size_t scratch_bytes);
// The entry to the thread pool, which whoever loads this library fills in. A task runs the blocks first to stop - 1.
sm_pool* sm_spread;

static sm_i64 sm_microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * (sm_i64)1000000 + now.tv_nsec / 1000;
}

SM_INLINE float sm_min_f32(float a, float b) { const float least = b < a ? b : a; return a != a ? b : least; }
SM_INLINE float sm_max_f32(float a, float b) { const float most = b > a ? b : a; return a != a ? b : most; }
SM_INLINE double sm_min_f64(double a, double b) { const double least = b < a ? b : a; return a != a ? b : least; }
SM_INLINE double sm_max_f64(double a, double b) { const double most = b > a ? b : a; return a != a ? b : most; }

// The value, kept from being fused with what makes or uses it.
#define SM_ALONE(x) ({ volatile __typeof__(x) sm_held = (x); sm_held; })

// A float as an integer: it saturates, and NaN gives 0.
#define SM_TRUNCATE(type, low, high, x) ({ \
    const __auto_type sm_x = (x); \
    const __typeof__(sm_x) sm_low = (low), sm_high = (high); \
    const type sm_inside = (type)((sm_x > sm_low) & (sm_x < sm_high) ? sm_x : 0); \
    (type)(sm_x >= sm_high ? (high) : sm_x <= sm_low ? (low) : sm_inside); })

// Rounds so that rounding the result again, to a narrow float, is the same as rounding once.
SM_INLINE float sm_round_to_odd(double x) {
  const float near = (float)x;
  const unsigned inexact = (near != x) & (x == x);
  return sm_f32_of_bits((sm_bits_of_f32(near) - (inexact & (__builtin_fabs(near) > __builtin_fabs(x)))) | inexact);
}

SM_INLINE double sm_rsqrt_f64(double x) { return 1 / __builtin_sqrt(x); }
SM_INLINE double sm_sigmoid_f64(double x) { return 1 / (1 + __builtin_exp(-x)); }
SM_INLINE double sm_exp10_f64(double x) { return __builtin_pow(10, x); }
SM_INLINE float sm_exp10_f32(float x) { return __builtin_powf(10, x); }
SM_INLINE float sm_rsqrt_f32(float x) { return 1 / __builtin_sqrtf(x); }
SM_INLINE float sm_fast_reciprocal(float x) { return 1 / x; }

// Adding it leaves a number's nearest integer in the low bits.
#define SM_ROUNDER 0x1.8p23f
// NaN passes.
SM_INLINE float sm_clamp(float x, float low, float high) { x = low > x ? low : x; return high < x ? high : x; }
// value * 2^n, for rounded = n + SM_ROUNDER. The fast way takes n from -126, where it gives 0, to 128.
SM_INLINE float sm_scale(float value, float rounded, bool fast) {
  if (fast) return 2 * value * sm_f32_of_bits((sm_bits_of_f32(rounded) + 126) << 23);
  const int n = sm_bits_of_f32(rounded) - sm_bits_of_f32(SM_ROUNDER), half = n >> 1;
  return value * sm_f32_of_bits((unsigned)(half + 127) << 23) * sm_f32_of_bits((unsigned)(n - half + 127) << 23);
}
SM_INLINE float sm_natural_power(float x, bool fast) {
  x = sm_clamp(x, fast ? -87.3f : -105.0f, 89.0f);
  const float rounded = x * 1.442695f + SM_ROUNDER, n = rounded - SM_ROUNDER;
  const float r = x - n * 0.693359375f + n * 2.1219444e-4f;
  const float tail = 0.49999994f + r * (0.16666521f + r * (0.041668277f + r * (0.008368687f + r * 0.0013819825f)));
  return sm_scale(1 + r * (1 + r * tail), rounded, fast);
}
SM_INLINE float sm_binary_power(float x, bool fast) {
  x = sm_clamp(x, fast ? -126.0f : -151.0f, 128.0f);
  const float rounded = x + SM_ROUNDER, r = x - (rounded - SM_ROUNDER);
  const float tail = 0.0555036f + r * (0.009618506f + r * (0.0013390806f + r * 0.00015326461f));
  return sm_scale(1 + r * (0.6931472f + r * (0.24022648f + r * tail)), rounded, fast);
}
SM_INLINE float sm_exp_f32(float x) { return sm_natural_power(x, false); }
SM_INLINE float sm_exp2_f32(float x) { return sm_binary_power(x, false); }
SM_INLINE float sm_fast_exp(float x) { return sm_natural_power(x, true); }
SM_INLINE float sm_fast_exp2(float x) { return sm_binary_power(x, true); }

SM_INLINE float sm_sigmoid_f32(float x) {
  const float small = sm_exp_f32(-__builtin_fabsf(x));
  return (x < 0 ? small : 1) / (1 + small);
}
SM_INLINE float sm_tanh_f32(float x) {
  const float a = __builtin_fabsf(x), s = x * x;
  const float tail = -0.33333284f + s * (0.13331485f + s * (-0.053742997f + s * (0.020649062f + s * -0.005715443f)));
  const float near = a + a * s * tail, far = 1 - 2 / (sm_fast_exp(2 * a) + 1);
  return __builtin_copysignf(a < 0.625f ? near : far, x);
}
SM_INLINE float sm_erf_f32(float x) {
  const float a = __builtin_fabsf(x), s = x * x, t = sm_clamp(a, 1, 4) - 1;
  float near = -0.026853347f + s * (0.005187162f + s * (-0.0007997853f + s * 7.806903e-05f));
  near = a + a * (0.12837917f + s * (-0.37612626f + s * (0.11283579f + s * near)));
  float far = -0.059698768f + t * (0.013946013f + t * (-0.0023766845f + t * 0.00019546544f));
  far = 1 - sm_fast_exp2(-2.6684167f + t * (-3.8072214f + t * (-1.2164017f + t * far)));
  return __builtin_copysignf(a < 1 ? near : far, x);
}

// The logarithm in the base in which log(e) = scale and log(2) = two + two_low.
SM_INLINE float sm_logarithm(float x, float scale, float two, float two_low) {
  const unsigned bits = sm_bits_of_f32(x * (x < 0x1p-126f ? 0x1p23f : 1));
  const int exponent = (int)(bits - sm_bits_of_f32(0.70710677f)) >> 23;
  const float r = sm_f32_of_bits(bits - ((unsigned)exponent << 23)) - 1, n = exponent - (x < 0x1p-126f ? 23.0f : 0);
  float tail = -0.1660843f + r * (0.14180596f + r * (-0.132475f + r * (0.12914729f + r * -0.0762317f)));
  tail = -0.49999988f + r * (0.33333325f + r * (-0.2500161f + r * (0.20002013f + r * tail)));
  const float result = n * two + (r * scale + (r * r * tail * scale + n * two_low));
  const float special = x == 0 ? -SM_INFINITY : x < 0 ? SM_NAN : x;
  return (x > 0) & (x < SM_INFINITY) ? result : special;
}
SM_INLINE float sm_log_f32(float x) { return sm_logarithm(x, 1, 0.693359375f, -2.1219444e-4f); }
SM_INLINE float sm_log2_f32(float x) { return sm_logarithm(x, 1.442695f, 1, 0); }
SM_INLINE float sm_log10_f32(float x) { return sm_logarithm(x, 0.4342945f, 0.30078125f, 2.4874567e-4f); }

SM_INLINE double sm_fraction(double x) { return x - __builtin_rint(x); }
// sin(x + 2 pi ahead). 1 / (2 pi) is in pieces of 29 bits, so each product with a float is exact, whatever its size.
SM_INLINE float sm_sine(double x, double ahead) {
  const double a = sm_fraction(x * 0x1.45f306dp-3), b = sm_fraction(x * 0x1.9391054p-32);
  const double c = sm_fraction(x * 0x1.4fe13abp-61), d = sm_fraction(x * 0x1.d1f534dp-90);
  const double e = sm_fraction(x * 0x1.b81b6c5p-119), f = x * 0x1.5993c4p-150 + x * 0x1.c820ff2p-177;
  const double half = __builtin_rint(2 * (ahead + a + b + c + d + e + f)) / 2;
  const double r = (ahead - half + a + b + c + d + e + f) * 6.283185307179586;  // in this order it cancels exactly
  const double s = r * r, sign = 1 - 4 * __builtin_fabs(sm_fraction(half));
  const double tail = 1. / 362880 + s * (-1. / 39916800 + s * (1. / 6227020800));
  return sign * r * (1 + s * (-1. / 6 + s * (1. / 120 + s * (-1. / 5040 + s * tail))));
}
SM_INLINE float sm_sin_f32(float x) { const float result = sm_sine(x, 0); return x == 0 ? x : result; }
SM_INLINE float sm_cos_f32(float x) { return sm_sine(x, 0.25); }
