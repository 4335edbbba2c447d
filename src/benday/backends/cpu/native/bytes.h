/* Loads eight bytes as a vector of 32-bit integers, for the decoders of quantized matrices. */

typedef i32 eight_levels __attribute__((vector_size(32)));
typedef u8 eight_bytes __attribute__((vector_size(8), aligned(1), may_alias));
typedef f32 eight_floats __attribute__((vector_size(32), aligned(4), may_alias));

#ifdef __AVX2__ /* gcc widens bytes one at a time if it is left to itself */
#define WIDENED_BYTES(instruction, from)                                                 \
    __extension__({                                                                      \
        eight_levels wide;                                                               \
        __asm__(instruction " %1, %0" : "=x"(wide) : "m"(*(const eight_bytes *)(from))); \
        wide;                                                                            \
    })
#define unsigned_bytes(from) WIDENED_BYTES("vpmovzxbd", from)
#define signed_bytes(from) WIDENED_BYTES("vpmovsxbd", from)
#else
#define unsigned_bytes(from) __builtin_convertvector(*(const eight_bytes *)(from), eight_levels)
#define signed_bytes(from) ((unsigned_bytes(from) ^ 128) - 128)
#endif
