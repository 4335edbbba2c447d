/* What generated kernels, the matmul core and the driver agree on. */
#ifndef BENDAY_KERNEL_H
#define BENDAY_KERNEL_H

#include <stdint.h>

/* An export for plain C uses an extension only as a hint, or as a name for one of the library's functions. */
#ifdef __GNUC__
#define LIBRARY(name) __builtin_##name
#else
#include <math.h>
#include <string.h>
#define LIBRARY(name) name
#define __attribute__(hints)
#define __builtin_prefetch(...) ((void)0)
#define __builtin_constant_p(value) 0
#define __builtin_memcpy memcpy
#define __builtin_memset memset
#define __builtin_inff() HUGE_VALF
#define __builtin_inf() HUGE_VAL
#define __builtin_nanf(payload) NAN
#define __builtin_nan(payload) ((double)NAN)
#endif

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED
#endif

typedef float f32;
typedef double f64;
typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

#define INLINE static inline __attribute__((always_inline, unused))

/* A matmul operand's layout is a table of i64: its format, how many axes run across it (its rows or columns), how
 * many run along its depth, then an extent and a stride for each of those, outermost first.  */
enum { AS_COMPUTED, FLOAT16, BFLOAT16 };

struct attention;

/* Kernels reach the core through pointers, so that a library of kernels links against nothing of ours. */
#define DECLARE_CORE(type)                                                                                           \
    struct core_##type {                                                                                             \
        void (*pack)(const void *right, const i64 *layout, i64 columns, i64 first_depth, i64 depth, type *packed);   \
        void (*multiply)(const void *left, const i64 *layout, i64 first_row, i64 rows, i64 first_depth, i64 depth,   \
                         type *packed_left, const type *packed_right, i64 first_column, i64 skipped,                 \
                         i64 packed_depth, type *tile, i64 columns, i64 tile_stride, i64 accumulate);                \
        void (*attention)(char *const *operands, const struct attention *op, i64 task, char *scratch);               \
        void (*multiply_gemv)(const type *left, const i64 *left_layout, i64 rows, const void *right,                 \
                              const i64 *layout, i64 columns, type *tile, i64 tile_stride); /* only for f32 */       \
        void (*decode)(const u8 *codes, const void *scales, const u8 *zeros, const i64 *form, i64 first_row,         \
                       i64 rows, i64 first, i64 length, type *to, i64 stride); /* likewise */                        \
        void (*complete)(type *packed, i64 columns, i64 depth); /* only for int16 */                                 \
    };
DECLARE_CORE(f32)
DECLARE_CORE(f64)

struct fault {
    i64 kernel;
    i64 position;
    f64 value;
};

/* CBLAS's cblas_sgemm. */
typedef void sgemm_function(int order, int transposes_a, int transposes_b, int m, int n, int k, f32 alpha, const f32 *a,
                            int lda, const f32 *b, int ldb, f32 beta, f32 *c, int ldc);

struct worker {
    const struct core_f32 *core_f32;
    const struct core_f64 *core_f64; /* this and the next two are null unless the executable has such products */
    const struct core_f32 *core_bf16, *core_i16;
    char *scratch;
    struct fault *fault;
    sgemm_function *sgemm; /* null unless the executable has products for a BLAS */
};

/* Does one task. Returns nonzero if a check failed. */
typedef int kernel(char *const *operands, const i64 *arguments, i64 task, const struct worker *worker);

struct launch {
    kernel *function;
    char *const *operands;
    const i64 *arguments;
};

#endif
