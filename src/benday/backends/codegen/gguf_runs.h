/* For each type of GGUF's blocks, a function that decodes one run of 16 elements. ops/layers/gguf_blocks.py has the
 * same layouts.
 *
 * Every back end includes it, after it has defined half_at, nonlinear_run and the macros that loop over a run's codes.
 * The macros that extract codes read the `run` and the `i` of the place where they are used. */

/* Adding it changes no float, not even the sign of a zero, so the compiler drops the addition. */
#define NO_OFFSET (-0.0f)

/* The four-bit codes of a block of 32: the first run has the low halves of 16 bytes, and the second the high halves. */
#define NIBBLES(from) (unsigned_bytes((from) + i) >> 4 * (run & 1) & 15)
/* Those codes with their fifth bits, which are the four bytes before them. */
#define FIVE_BITS(from) (NIBBLES((from) + 4) | (word_at(from) >> (LANE_NUMBERS + (i32)run * 16 + i) & 1) << 4)
/* Fields of `bits` bits in a block of 256. Each `width` bytes hold `width` elements in their lowest fields, the next
 * `width` elements in the fields above those, and so on. */
#define FIELDS(from, bits, width) \
    (unsigned_bytes((from) + field_byte(run, bits, width) + i) >> field_shift(run, bits, width) & ((1 << bits) - 1))

INLINE u32 field_byte(u32 run, u32 bits, u32 width) {
    const u32 element = run * 16, elements_in_width = width * 8 / bits;
    return element / elements_in_width * width + element % width;
}

INLINE i32 field_shift(u32 run, u32 bits, u32 width) { return (i32)(run * 16 / width * bits % 8); }

INLINE i32 word_at(const u8 *from) {
    return (i32)(from[0] | (u32)from[1] << 8 | (u32)from[2] << 16 | (u32)from[3] << 24);
}

INLINE void run_of_q8_0(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = half_at(block);
    EACH_CODE STORE_SCALED(to + i, signed_bytes(block + 2 + run * 16 + i), scale, NO_OFFSET);
}

INLINE void run_of_q4_0(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = half_at(block);
    EACH_CODE STORE_SCALED(to + i, NIBBLES(block + 2) - 8, scale, NO_OFFSET);
}

INLINE void run_of_q4_1(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = half_at(block), offset = half_at(block + 2);
    EACH_CODE STORE_SCALED(to + i, NIBBLES(block + 4), scale, offset);
}

INLINE void run_of_q5_0(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = half_at(block);
    EACH_CODE STORE_SCALED(to + i, FIVE_BITS(block + 2) - 16, scale, NO_OFFSET);
}

INLINE void run_of_q5_1(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = half_at(block), offset = half_at(block + 2);
    EACH_CODE STORE_SCALED(to + i, FIVE_BITS(block + 4), scale, offset);
}

INLINE void run_of_q2_k(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = half_at(block + 80) * (f32)(block[run] & 15);
    const f32 minimum = half_at(block + 82) * (f32)(block[run] >> 4);
    EACH_CODE STORE_SCALED(to + i, FIELDS(block + 16, 2, 32), scale, -minimum);
}

INLINE void run_of_q3_k(const u8 *block, u32 run, f32 *restrict to) {
    const i32 low = block[96 + run % 8] >> 4 * (run / 8) & 15, high = block[104 + run % 4] >> 2 * (run / 4) & 3;
    const f32 scale = half_at(block + 108) * (f32)((low | high << 4) - 32);
    EACH_CODE STORE_SCALED(to + i, (FIELDS(block + 32, 2, 32) | FIELDS(block, 1, 32) << 2) - 4, scale, NO_OFFSET);
}

/* Q4_K and Q5_K have a six-bit scale and minimum for each group of 32. `which` is 0 for the scale, and 1 for the
 * minimum. The last four groups have their low bits in bytes 12 to 15, and their high bits above the first four's. */
INLINE f32 six_bit_factor(const u8 *block, u32 group, u32 which) {
    const i32 shared = block[4 + 4 * which + group % 4];
    const i32 number = group < 4 ? shared & 63 : (block[8 + group] >> 4 * which & 15) | shared >> 6 << 4;
    return half_at(block + 2 * which) * (f32)number;
}

INLINE void run_of_q4_k(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = six_bit_factor(block, run / 2, 0), minimum = six_bit_factor(block, run / 2, 1);
    EACH_CODE STORE_SCALED(to + i, FIELDS(block + 16, 4, 32), scale, -minimum);
}

INLINE void run_of_q5_k(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = six_bit_factor(block, run / 2, 0), minimum = six_bit_factor(block, run / 2, 1);
    EACH_CODE STORE_SCALED(to + i, FIELDS(block + 48, 4, 32) | FIELDS(block + 16, 1, 32) << 4, scale, -minimum);
}

INLINE void run_of_q6_k(const u8 *block, u32 run, f32 *restrict to) {
    const f32 scale = half_at(block + 208) * (f32)(i8)block[192 + run];
    EACH_CODE STORE_SCALED(to + i, (FIELDS(block, 4, 64) | FIELDS(block + 128, 2, 32) << 4) - 32, scale, NO_OFFSET);
}

INLINE void run_of_iq4_nl(const u8 *block, u32 run, f32 *restrict to) {
    nonlinear_run(block + 2, run, half_at(block), to);
}

INLINE void run_of_iq4_xs(const u8 *block, u32 run, f32 *restrict to) {
    const u32 group = run / 2;
    const i32 low = block[4 + group / 2] >> 4 * (group % 2) & 15, high = block[2 + group / 4] >> 2 * (group % 4) & 3;
    nonlinear_run(block + 8 + 16 * group, run, half_at(block) * (f32)((low | high << 4) - 32), to);
}

/* Where the file has a row. With a head size, it interleaves the two halves of each head. */
INLINE i64 stored_row(i64 row, i64 head_size) {
    if (!head_size) return row;
    const i64 in_head = row % head_size, half = head_size / 2;
    return row - in_head + (in_head < half ? 2 * in_head : 2 * (in_head - half) + 1);
}
