/* The integer functions of generated kernels, for every back end. Its own header has defined the types and INLINE. */

/* Wraps on overflow; a negative exponent truncates towards zero. */
INLINE i64 integer_power(i64 base, i64 exponent) {
    if (exponent < 0) return base == 1 ? 1 : base == -1 ? 1 - 2 * (exponent & 1) : 0;
    u64 result = 1;
    for (u64 factor = (u64)base; exponent; exponent >>= 1, factor *= factor)
        if (exponent & 1) result *= factor;
    return (i64)result;
}

/* Counter-based random bits: a keyed bijection of the index. ops/arrays/random.py has its twin in NumPy. */
INLINE u32 scramble(u32 x) {
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return x ^ (x >> 16);
}

INLINE u32 random_bits(u32 index, u32 low_key, u32 high_key) { return scramble(scramble(index + low_key) ^ high_key); }
