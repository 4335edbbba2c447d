/* Vectors of the target's full width with 32-bit lanes, for the kernels of generation.
 * x86's instructions are spelled in assembly, since immintrin.h takes longer to compile than most files of kernels. */
#ifndef BENDAY_LANES_H
#define BENDAY_LANES_H

#include "scalar.h"

#if defined(__AVX512F__) && defined(__AVX512BW__)
#define LANE_COUNT 16
#define X86_LANES
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define LANE_COUNT 8
#define X86_LANES
#elif defined(__aarch64__) && defined(__ARM_NEON)
#include <arm_neon.h>
#define LANE_COUNT 4
#define NEON_LANES
#else
#define LANE_COUNT 4
#endif

typedef u32 word_lanes __attribute__((vector_size(4 * LANE_COUNT), aligned(4), may_alias));
typedef i32 int_lanes __attribute__((vector_size(4 * LANE_COUNT), aligned(4), may_alias));
typedef f32 float_lanes __attribute__((vector_size(4 * LANE_COUNT), aligned(4), may_alias));
typedef i16 short_lanes __attribute__((vector_size(2 * LANE_COUNT), aligned(2), may_alias));

#define FOR_EACH(counter, count) _Pragma("GCC unroll 32") for (int counter = 0; counter < (count); counter++)
#ifdef __clang__
#define SHARED_ROUTINE static __attribute__((noinline, unused))
#else
/* gcc builds kernels at level 1, which leaves a tile of sums in memory. An older gcc forgets its flags here. */
#define SHARED_ROUTINE                                                                                                 \
    static __attribute__((noinline, unused,                                                                            \
                          optimize("O2", "no-strict-aliasing", "wrapv", "fp-contract=off", "no-trapping-math")))
#endif

INLINE i64 smaller_of(i64 a, i64 b) { return a < b ? a : b; }

/* Subtracting zero changes no float, so this is a plain broadcast. */
INLINE float_lanes in_all_lanes(f32 x) { return x - (float_lanes){0}; }

INLINE float_lanes lanes_as_floats(int_lanes x) { return __builtin_convertvector(x, float_lanes); }

/* `condition` is the result of a comparison. */
INLINE word_lanes choose_lanes(int_lanes condition, word_lanes yes, word_lanes no) {
    return (yes & (word_lanes)condition) | (no & ~(word_lanes)condition);
}

INLINE int_lanes larger_lanes(int_lanes a, int_lanes b) {
#ifdef X86_LANES
    __asm__("vpmaxsd %1, %0, %0" : "+v"(a) : "v"(b));
    return a;
#else
    return (int_lanes)choose_lanes(a > b, (word_lanes)a, (word_lanes)b);
#endif
}

/* a * b + sum, fused where the target can. Kernels are built without contraction. */
INLINE float_lanes multiply_add_lanes(float_lanes a, float_lanes b, float_lanes sum) {
#if defined(X86_LANES)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif defined(NEON_LANES)
    return (float_lanes)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + sum;
#endif
}

INLINE float_lanes load_shorts_as_floats(const i16 *from) {
#ifdef X86_LANES
    int_lanes wide;
    __asm__("vpmovsxwd %1, %0" : "=v"(wide) : "m"(*(const short_lanes *)from));
    return lanes_as_floats(wide);
#else
    return lanes_as_floats(__builtin_convertvector(*(const short_lanes *)from, int_lanes));
#endif
}

/* The float16 in the low half of each lane. */
INLINE float_lanes low_halves_as_floats(word_lanes x) {
    float_lanes wide;
#if defined(X86_LANES) && LANE_COUNT == 16
    __asm__("vpmovdw %1, %t0\n\tvcvtph2ps %t0, %0" : "=v"(wide) : "v"(x));
#elif defined(X86_LANES)
    __asm__("vpackusdw %1, %1, %0\n\tvpermq $8, %0, %0\n\tvcvtph2ps %x0, %0" : "=x"(wide) : "x"(x & 0xffff));
#elif defined(NEON_LANES)
    wide = (float_lanes)vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t)x)));
#else
    FOR_EACH(lane, LANE_COUNT) wide[lane] = from_f16(x[lane] & 0xffff);
#endif
    return wide;
}

#endif
