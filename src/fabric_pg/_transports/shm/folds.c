#include "folds.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

/* The loops are plain C for the compiler to vectorise. On x86 the loader picks the clone that the processor can run. */
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define CLONED __attribute__((target_clones("avx2", "default")))
#else
#define CLONED
#endif

/* An output may be an input, which the compiler's own test for overlaps would take for a reason to go one by one. */
#if defined(__clang__)
#define EACH(i, count) _Pragma("clang loop vectorize(assume_safety)") for (size_t i = 0; i < (count); i++)
#else
#define EACH(i, count) _Pragma("GCC ivdep") for (size_t i = 0; i < (count); i++)
#endif

/* Partial results stay in the first cache. */
enum { BLOCK = 512 };

static inline float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t as_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* A conditional expression around arithmetic on floats would not be vectorised. */
static inline uint32_t choose(int condition, uint32_t if_true, uint32_t if_false) {
    uint32_t mask = -(uint32_t)condition;
    return (if_true & mask) | (if_false & ~mask);
}

static inline float from_bfloat16(uint16_t bits) { return as_float((uint32_t)bits << 16); }

static inline uint16_t to_bfloat16(float value) {
    uint32_t bits = as_bits(value), to_nearest_even = 0x7fff + (bits >> 16 & 1);
    return (uint16_t)choose(value != value, 0x7fc0, (bits + to_nearest_even) >> 16);
}

static inline float from_float16(uint16_t bits) {
    uint32_t magnitude = (uint32_t)(bits & 0x7fff) << 13, sign = (uint32_t)(bits & 0x8000) << 16;
    /* The product corrects the exponent's bias, for denormals too. */
    uint32_t finite = as_bits(as_float(magnitude) * 0x1p112f);
    return as_float(sign | choose((bits & 0x7c00) == 0x7c00, magnitude | 0x7f800000, finite));
}

static inline uint16_t to_float16(float value) {
    uint32_t magnitude = as_bits(value) & 0x7fffffff, sign = as_bits(value) >> 16 & 0x8000;
    /* Beside 0.5, the last bit of a float is worth as much as that of a denormal half, so the sum rounds rightly. */
    uint32_t denormal = as_bits(as_float(magnitude) + 0.5f) - as_bits(0.5f);
    uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    uint32_t finite = choose(magnitude < as_bits(0x1p-14f), denormal, normal);
    uint32_t beyond = choose(magnitude > as_bits(INFINITY), 0x7e00, 0x7c00);
    return (uint16_t)(sign | choose(magnitude < as_bits(0x1p16f), finite, beyond));
}

#define SAME(x) (x)
#define SUM(a, b) ((a) + (b))
#define PROD(a, b) ((a) * (b))
/* Narrow integers would be promoted to `int`, which must not overflow. */
#define WRAPPING_PROD(a, b) (1u * (a) * (b))
#define MIN(a, b) ((b) < (a) ? (b) : (a))
#define MAX(a, b) ((b) > (a) ? (b) : (a))
#define BAND(a, b) ((a) & (b))
#define BOR(a, b) ((a) | (b))
#define BXOR(a, b) ((a) ^ (b))
#define MEAN(x) ((x) / members)
/* A NaN wins, and -0 is below 0. */
#define IS_NEGATIVE(x) (_Generic((x), float: copysignf, double: copysign)(1, x) < 0)
#define FLOAT_MIN(a, b) (((b) < (a)) | ((b) != (b)) | (((b) == (a)) & IS_NEGATIVE(b)) ? (b) : (a))
#define FLOAT_MAX(a, b) (((b) > (a)) | ((b) != (b)) | (((b) == (a)) & IS_NEGATIVE(a)) ? (b) : (a))

/* Values of the type `Stored` are widened to `Wide`, folded, finished, and narrowed once. */
#define DEFINE(op, dtype, Stored, Wide, WIDEN, NARROW, OP, FINISH)                                                    \
    CLONED static void op##_##dtype(void *target, const void *const *in, size_t members, size_t count) {              \
        typedef Stored Item __attribute__((aligned(1), may_alias));                                                   \
        for (size_t start = 0; start < count; start += BLOCK) {                                                       \
            const size_t length = count - start < BLOCK ? count - start : BLOCK;                                      \
            const Item *first = (const Item *)in[0] + start, *next = (const Item *)in[1] + start;                     \
            Item *out = (Item *)target + start;                                                                       \
            if (members == 2) {                                                                                       \
                EACH(i, length) out[i] = NARROW(FINISH((Wide)OP(WIDEN(first[i]), WIDEN(next[i]))));                   \
                continue;                                                                                             \
            }                                                                                                         \
            Wide total[BLOCK];                                                                                        \
            EACH(i, length) total[i] = OP(WIDEN(first[i]), WIDEN(next[i]));                                           \
            for (size_t member = 2; member < members - 1; member++) {                                                 \
                next = (const Item *)in[member] + start;                                                              \
                EACH(i, length) total[i] = OP(total[i], WIDEN(next[i]));                                              \
            }                                                                                                         \
            next = (const Item *)in[members - 1] + start;                                                             \
            EACH(i, length) out[i] = NARROW(FINISH((Wide)OP(total[i], WIDEN(next[i]))));                              \
        }                                                                                                             \
    }

#define LIST(op, dtype, Stored, ...) {#op, #dtype, sizeof(Stored), op##_##dtype},

#define FLOATS(X, ...)                                                                                                \
    X(sum, __VA_ARGS__, SUM, SAME)                                                                                    \
    X(mean, __VA_ARGS__, SUM, MEAN)                                                                                   \
    X(prod, __VA_ARGS__, PROD, SAME)                                                                                  \
    X(min, __VA_ARGS__, FLOAT_MIN, SAME)                                                                              \
    X(max, __VA_ARGS__, FLOAT_MAX, SAME)

/* Only the order depends on the sign. Unsigned arithmetic wraps, as torch's does. */
#define INTEGERS(X, dtype, Ordered, Unsigned)                                                                         \
    X(sum, dtype, Unsigned, Unsigned, SAME, SAME, SUM, SAME)                                                          \
    X(prod, dtype, Unsigned, Unsigned, SAME, SAME, WRAPPING_PROD, SAME)                                               \
    X(min, dtype, Ordered, Ordered, SAME, SAME, MIN, SAME)                                                            \
    X(max, dtype, Ordered, Ordered, SAME, SAME, MAX, SAME)                                                            \
    X(band, dtype, Unsigned, Unsigned, SAME, SAME, BAND, SAME)                                                        \
    X(bor, dtype, Unsigned, Unsigned, SAME, SAME, BOR, SAME)                                                          \
    X(bxor, dtype, Unsigned, Unsigned, SAME, SAME, BXOR, SAME)

#define ALL(X)                                                                                                        \
    FLOATS(X, float16, uint16_t, float, from_float16, to_float16)                                                     \
    FLOATS(X, bfloat16, uint16_t, float, from_bfloat16, to_bfloat16)                                                  \
    FLOATS(X, float32, float, float, SAME, SAME)                                                                      \
    FLOATS(X, float64, double, double, SAME, SAME)                                                                    \
    INTEGERS(X, uint8, uint8_t, uint8_t)                                                                              \
    INTEGERS(X, int8, int8_t, uint8_t)                                                                                \
    INTEGERS(X, int32, int32_t, uint32_t)                                                                             \
    INTEGERS(X, int64, int64_t, uint64_t)                                                                             \
    X(prod, complex64, float _Complex, float _Complex, SAME, SAME, PROD, SAME)                                        \
    X(prod, complex128, double _Complex, double _Complex, SAME, SAME, PROD, SAME)

ALL(DEFINE)

const Fold FOLDS[] = {ALL(LIST){NULL, NULL, 0, NULL}};

/* <fenv.h> knows nothing of flushing denormals, and is slow. */
#if defined(__x86_64__)
enum { PLAIN_MODE = 0x1f80, STATUS_FLAGS = 0x3f };
static inline uint64_t float_mode(void) { return __builtin_ia32_stmxcsr() & ~(unsigned)STATUS_FLAGS; }
static inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
#elif defined(__aarch64__)
enum { PLAIN_MODE = 0 };
static inline uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
enum { PLAIN_MODE = 0 };
static inline uint64_t float_mode(void) { return PLAIN_MODE; }
static inline void set_float_mode(uint64_t mode) { (void)mode; }
#endif

void fold_bytes(const Fold *fold, void *out, const void *const *in, size_t members, size_t length) {
    const uint64_t mode = float_mode();
    if (mode != PLAIN_MODE) set_float_mode(PLAIN_MODE);
    fold->function(out, in, members, length / fold->width);
    if (mode != PLAIN_MODE) set_float_mode(mode);
}
