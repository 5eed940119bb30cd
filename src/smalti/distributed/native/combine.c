/* Elementwise reductions over several arrays. Narrow types accumulate in a wider one and are rounded once. */
#include "native.h"

#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

enum { BLOCK = 1024 }; /* accumulators that stay in the first-level cache */

static inline float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Compilers do not vectorise a conditional whose arms do float arithmetic, but they do vectorise this. */
static inline uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
    uint32_t mask = -(uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

static inline float load_bfloat16(uint16_t bits) { return from_bits((uint32_t)bits << 16); }

static inline uint16_t store_bfloat16(float value) {
    uint32_t bits = to_bits(value);
    return (uint16_t)choose((bits & 0x7fffffff) > 0x7f800000, 0x7fc0, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float load_float16(uint16_t bits) {
    uint32_t size = bits & 0x7fffu;
    uint32_t normal = (size << 13) + choose(size >= 0x7c00, 224u << 23, 112u << 23);
    uint32_t subnormal = to_bits((float)(int32_t)size * 0x1p-24f);
    return from_bits(choose(size < 0x400, subnormal, normal) | (uint32_t)(bits & 0x8000) << 16);
}

static inline uint16_t store_float16(float value) {
    uint32_t size = to_bits(value) & 0x7fffffff;
    uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    uint32_t subnormal = to_bits(from_bits(size) + 0.5f) - to_bits(0.5f); /* the sum's last place is 2^-24 */
    uint32_t finite = choose(size < 113u << 23, subnormal, normal);
    uint32_t large = choose(size > 0x7f800000, 0x7e00, 0x7c00);
    return (uint16_t)(choose(size >= 143u << 23, large, finite) | (to_bits(value) >> 16 & 0x8000));
}

#define SAME(value) (value)
#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) ((a) * (b))
#define WRAPPING_ADD(a, b) ((uint64_t)(a) + (uint64_t)(b))
#define WRAPPING_MULTIPLY(a, b) ((uint64_t)(a) * (uint64_t)(b))
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define GREATEST(a, b) ((a) > (b) ? (a) : (b))
#define LEAST_OR_NAN(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))
#define GREATEST_OR_NAN(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define AND(a, b) ((a) & (b))
#define OR(a, b) ((a) | (b))
#define XOR(a, b) ((a) ^ (b))

#define DEFINE(type, operation, Stored, Wide, load, store, apply)                                              \
    VECTORISED static void type##_##operation(char *target, const char *const *sources, int count,            \
                                              size_t bytes, int divisor) {                                     \
        size_t length = bytes / sizeof(Stored);                                                                \
        for (size_t start = 0; start < length; start += BLOCK) {                                               \
            size_t size = length - start < BLOCK ? length - start : BLOCK;                                     \
            Stored *out = (Stored *)target + start;                                                            \
            const Stored *first = (const Stored *)sources[0] + start;                                          \
            if (count == 2 && divisor == 1) {                                                                  \
                const Stored *second = (const Stored *)sources[1] + start;                                     \
                for (size_t i = 0; i < size; i++) {                                                            \
                    Wide left = load(first[i]), right = load(second[i]);                                       \
                    out[i] = store((Wide)apply(left, right));                                                  \
                }                                                                                              \
                continue;                                                                                      \
            }                                                                                                  \
            Wide total[BLOCK];                                                                                 \
            for (size_t i = 0; i < size; i++) total[i] = load(first[i]);                                       \
            for (int source = 1; source < count; source++) {                                                   \
                const Stored *next = (const Stored *)sources[source] + start;                                  \
                for (size_t i = 0; i < size; i++) {                                                            \
                    Wide left = total[i], right = load(next[i]);                                               \
                    total[i] = (Wide)apply(left, right);                                                       \
                }                                                                                              \
            }                                                                                                  \
            if (divisor != 1)                                                                                  \
                for (size_t i = 0; i < size; i++) total[i] /= (Wide)divisor;                                   \
            for (size_t i = 0; i < size; i++) out[i] = store(total[i]);                                        \
        }                                                                                                      \
    }

#define FLOAT(each, type, Stored, Wide, load, store)                                                           \
    each(type, sum, Stored, Wide, load, store, ADD)                                                            \
    each(type, product, Stored, Wide, load, store, MULTIPLY)                                                   \
    each(type, min, Stored, Wide, load, store, LEAST_OR_NAN)                                                   \
    each(type, max, Stored, Wide, load, store, GREATEST_OR_NAN)

/* Only a sum is ever divided, so only a sum needs the wider type. */
#define INTEGER(each, type, Stored, Wide)                                                                      \
    each(type, sum, Stored, Wide, SAME, SAME, WRAPPING_ADD)                                                    \
    each(type, product, Stored, Stored, SAME, SAME, WRAPPING_MULTIPLY)                                         \
    each(type, min, Stored, Stored, SAME, SAME, LEAST)                                                         \
    each(type, max, Stored, Stored, SAME, SAME, GREATEST)                                                      \
    each(type, band, Stored, Stored, SAME, SAME, AND)                                                          \
    each(type, bor, Stored, Stored, SAME, SAME, OR)                                                            \
    each(type, bxor, Stored, Stored, SAME, SAME, XOR)

#define ALL_KERNELS(each)                                                                                      \
    FLOAT(each, float16, uint16_t, float, load_float16, store_float16)                                         \
    FLOAT(each, bfloat16, uint16_t, float, load_bfloat16, store_bfloat16)                                      \
    FLOAT(each, float32, float, float, SAME, SAME)                                                             \
    FLOAT(each, float64, double, double, SAME, SAME)                                                           \
    INTEGER(each, int8, int8_t, int32_t)                                                                       \
    INTEGER(each, uint8, uint8_t, uint32_t)                                                                    \
    INTEGER(each, int16, int16_t, int32_t)                                                                     \
    INTEGER(each, uint16, uint16_t, uint32_t)                                                                  \
    INTEGER(each, int32, int32_t, int64_t)                                                                     \
    INTEGER(each, uint32, uint32_t, uint64_t)                                                                  \
    INTEGER(each, int64, int64_t, int64_t)                                                                     \
    INTEGER(each, uint64, uint64_t, uint64_t)

#define ENTRY(type, operation, ...) {#type "." #operation, type##_##operation},

ALL_KERNELS(DEFINE)

const NamedKernel kernels[] = {ALL_KERNELS(ENTRY)};
const int kernel_count = sizeof kernels / sizeof *kernels;

Kernel *find_kernel(int index) {
    if (index >= 0 && index < kernel_count) return kernels[index].kernel;
    PyErr_SetString(PyExc_ValueError, "no such reduction kernel");
    return NULL;
}
