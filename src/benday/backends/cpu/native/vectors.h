/* Operations on whole vectors that C has no operator for. */

/* The even and the odd lanes of two vectors that are laid end to end. */
#if VECTOR_BYTES == 64
#define EVENS(a, b) SHUFFLE(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30)
#define ODDS(a, b) SHUFFLE(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31)
#elif VECTOR_BYTES == 32
#define EVENS(a, b) SHUFFLE(a, b, 0, 2, 4, 6, 8, 10, 12, 14)
#define ODDS(a, b) SHUFFLE(a, b, 1, 3, 5, 7, 9, 11, 13, 15)
#else
#define EVENS(a, b) SHUFFLE(a, b, 0, 2, 4, 6)
#define ODDS(a, b) SHUFFLE(a, b, 1, 3, 5, 7)
#endif

#define EACH_LINE UNROLLED for (int i = 0; i < VECTOR_LANES; i++)

INLINE VECTOR selected(integers condition, VECTOR yes, VECTOR no) {
    return (VECTOR)((condition & (integers)yes) | (~condition & (integers)no));
}

INLINE VECTOR magnitudes(VECTOR x) { return (VECTOR)((integers)x & 0x7fffffff); }

INLINE VECTOR larger(VECTOR a, VECTOR b) {
#if defined(__AVX512VL__) || (defined(__AVX__) && VECTOR_BYTES == 32)
    __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#else
    return selected(a > b, a, b);
#endif
}

INLINE u32 bits_of_any_lane(words x) {
    UNROLLED for (int round = 0; round < __builtin_ctz(VECTOR_LANES); round++) x = EVENS(x, x) | ODDS(x, x);
    return x[0];
}

INLINE VECTOR square_roots(VECTOR x) {
    f32 each[VECTOR_LANES];
    *(VECTOR *)each = x;
    _Pragma("omp simd") for (int i = 0; i < VECTOR_LANES; i++) each[i] = __builtin_sqrtf(each[i]);
    return *(VECTOR *)each;
}

/* Loads VECTOR_LANES numbers of 16 bits, each into the lower half of a lane. */
INLINE words widened_halves(const void *from) {
    typedef u16 halves __attribute__((vector_size(VECTOR_BYTES / 2), aligned(2), may_alias));
#if defined(__AVX512VL__) || (defined(__AVX2__) && VECTOR_BYTES == 32) /* gcc would widen the two halves apart */
    words wide;
    __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "m"(*(const halves *)from));
    return wide;
#else
    return __builtin_convertvector(*(const halves *)from, words);
#endif
}

/* Writes the transpose of a square of 32-bit words, with its rows `stride` words apart. */
INLINE void store_transposed(const words *square, void *to, i64 stride) {
    words rows[VECTOR_LANES], next[VECTOR_LANES];
    EACH_LINE rows[i] = square[i];
#if VECTOR_BYTES == 32 /* only the last of these rounds crosses the two halves, which is slower */
    UNROLLED for (int round = 0; round < 2; round++) {
        UNROLLED for (int i = 0; i < 4; i++) {
            const int pair = i / 2 * 4 + i % 2;
            next[pair] = SHUFFLE(rows[2 * i], rows[2 * i + 1], 0, 2, 8, 10, 4, 6, 12, 14);
            next[pair + 2] = SHUFFLE(rows[2 * i], rows[2 * i + 1], 1, 3, 9, 11, 5, 7, 13, 15);
        }
        EACH_LINE rows[i] = next[i];
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        next[i] = SHUFFLE(rows[i], rows[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        next[i + 4] = SHUFFLE(rows[i], rows[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
#else
    UNROLLED for (int round = 0; round < __builtin_ctz(VECTOR_LANES); round++) {
        UNROLLED for (int i = 0; i < VECTOR_LANES / 2; i++) {
            next[i] = EVENS(rows[2 * i], rows[2 * i + 1]);
            next[i + VECTOR_LANES / 2] = ODDS(rows[2 * i], rows[2 * i + 1]);
        }
        EACH_LINE rows[i] = next[i];
    }
#endif
    EACH_LINE *(words *)((u32 *)to + i * stride) = next[i];
}
