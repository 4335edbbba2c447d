/* Holds the kernels of generation to plain sums in double, on whichever target this is built for.
 * It prints each case that fails. Every array has its exact size, so that a sanitizer sees a read past its end. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "matmul.h"
#include "thin.h"

#include "cached_attention.h"
#include "int8_blocks.h"
#include "int8_gguf.h"

enum { ROWS = 5, COLUMNS = 21, STRIDE = 32 };
static int failures;

static void expect(const char *name, double found, double wanted, double size) {
    if (!(fabs(found - wanted) <= 2e-5 * size) && failures++ < 10) printf("%s: %g for %g\n", name, found, wanted);
}

static f32 uniform(void) { return (f32)rand() / (f32)RAND_MAX * 2 - 1; }

/* Mostly the largest byte in the first row of a matrix, whose sums with the largest activations must not saturate. */
static u8 random_byte(i64 row) { return row == 0 && rand() % 8 ? 255 : (u8)(rand() >> 8); }

/* Rows that int8 holds exactly. The first is all the largest code. */
static f32 *exact_rows(i64 length) {
    f32 *x = malloc(ROWS * length * sizeof *x);
    for (i64 at = 0; at < ROWS * length; at += 32) {
        const f32 scale = 1.5f + uniform();
        for (int i = 0; i < 32; i++) x[at + i] = (f32)(at < length ? 127 : rand() % 255 - 127) * scale;
        if (at >= length) x[at + rand() % 32] = -127 * scale;
    }
    return x;
}

static void *rounded_rows_of(const f32 *x, i64 length, i64 evens_first) {
    struct rounded_group *rounded = malloc(ROWS * length / 32 * sizeof *rounded);
    for (i64 row = 0; row < ROWS; row++) round_row_to_int8(x + row * length, length / 32, evens_first, rounded + row, ROWS);
    return rounded;
}

static void expect_product(const char *name, const f32 *tile, const f32 *x, const f32 *matrix, i64 length) {
    for (i64 row = 0; row < ROWS; row++)
        for (i64 column = 0; column < COLUMNS; column++) {
            double sum = 0, size = 0;
            for (i64 k = 0; k < length; k++) {
                const double term = (double)x[row * length + k] * matrix[column * length + k];
                sum += term, size += fabs(term);
            }
            expect(name, tile[row * STRIDE + column], sum, size);
        }
}

static void check_gguf(const char *name, __typeof__(multiply_int8_gguf_q8_0) multiply, __typeof__(decode_gguf_q8_0) decode,
                       i64 elements, i64 bytes) {
    enum { LENGTH = 512 };
    const i64 blocks = LENGTH / elements, row_bytes = blocks * bytes;
    u8 *stored = malloc(COLUMNS * row_bytes);
    static f32 matrix[COLUMNS * LENGTH], tile[ROWS * STRIDE];
    for (i64 block = 0; block < COLUMNS * blocks; block++)
        for (f32 size = NAN; !(size > 1e-3f && size < 1e6f);) {
            for (i64 at = 0; at < bytes; at++) stored[block * bytes + at] = random_byte(block / blocks);
            decode(stored + block * bytes, bytes, 0, 0, 1, 0, elements, matrix, elements);
            size = 0;
            for (i64 k = 0; k < elements; k++) size += fabsf(matrix[k]);
        }
    decode(stored, row_bytes, 0, 0, COLUMNS, 0, LENGTH, matrix, LENGTH);
    const f32 *x = exact_rows(LENGTH);
    multiply(stored, row_bytes, 0, 1, 0, COLUMNS, rounded_rows_of(x, LENGTH, 0), ROWS, tile, STRIDE);
    expect_product(name, tile, x, matrix, LENGTH);
}

static void check_blocks(__typeof__(multiply_int8_blocks_4_1) multiply, i64 bits, i64 shift, i64 format, int has_zeros) {
    enum { LENGTH = 608 }; /* so that the last block of 64 is padded, and the tables' rows end inside a piece of 16 bytes */
    const i64 blocks = ((LENGTH - 1) >> shift) + 1, code_bytes = (blocks << shift) * bits / 8, zero_bytes = (blocks * bits + 7) / 8;
    u8 *codes = malloc(COLUMNS * code_bytes), *zeros = malloc(COLUMNS * zero_bytes);
    void *scales = malloc(COLUMNS * blocks * (format == AS_COMPUTED ? 4 : 2));
    static f32 matrix[COLUMNS * LENGTH], tile[ROWS * STRIDE];
    for (i64 at = 0; at < COLUMNS * code_bytes; at++) codes[at] = random_byte(at / code_bytes);
    for (i64 at = 0; at < COLUMNS * zero_bytes; at++) zeros[at] = random_byte(1);
    for (i64 at = 0; at < COLUMNS * blocks; at++) {
        if (format == AS_COMPUTED) ((f32 *)scales)[at] = uniform();
        else ((u16 *)scales)[at] = format == FLOAT16 ? to_f16(uniform()) : to_bf16(uniform());
    }
    for (i64 column = 0, top = (1 << bits) - 1; column < COLUMNS; column++)
        for (i64 k = 0; k < LENGTH; k++) {
            const i64 block = k >> shift, code = codes[column * code_bytes + k * bits / 8] >> k * bits % 8 & top;
            const i64 zero = has_zeros ? zeros[column * zero_bytes + block * bits / 8] >> block * bits % 8 & top : top / 2 + 1;
            matrix[column * LENGTH + k] = (f32)(code - zero) * element_at(format, scales, column * blocks + block);
        }
    f32 *x = exact_rows(LENGTH);
    const i64 described[] = {COLUMNS, LENGTH, shift, blocks, format};
    void *tables = malloc(LANE_COUNT * (5 * blocks + 32));
    for (int is_spoiled = 0; is_spoiled < 2; is_spoiled++) {
        if (is_spoiled) x[LENGTH + 40] = NAN, x[3 * LENGTH - 1] = -INFINITY, memset(x + 3 * LENGTH, 0, LENGTH * sizeof *x);
        void *rounded = rounded_rows_of(x, LENGTH, bits == 4);
        multiply(codes, scales, has_zeros ? zeros : 0, described, tables, 1, 0, COLUMNS, rounded, ROWS, tile, STRIDE);
        if (is_spoiled) break;
        expect_product("blocks", tile, x, matrix, LENGTH);
        for (i64 row = 0; row < 2; row++) { /* a single row has a path of its own, and must get the same bits */
            f32 alone[STRIDE];
            round_row_to_int8(x + row * LENGTH, LENGTH / 32, bits == 4, rounded, 1);
            multiply(codes, scales, has_zeros ? zeros : 0, described, tables, 0, 0, COLUMNS, rounded, 1, alone, STRIDE);
            for (i64 column = 0; column < COLUMNS; column++) expect("a row alone", alone[column], tile[row * STRIDE + column], 0);
        }
    }
    for (i64 column = 0; column < COLUMNS; column++) {
        for (i64 row = 0; row < ROWS; row++) expect("NaN", !!isnan(tile[row * STRIDE + column]), row == 1 || row == 2, 0);
        expect("zeros", tile[3 * STRIDE + column], 0, 0);
    }
}

static void check_bfloat16(void) {
    enum { LENGTH = 96, DEPTH = 91 };
    u16 *stored = malloc(COLUMNS * DEPTH * sizeof *stored);
    static f32 matrix[COLUMNS * LENGTH], tile[ROWS * STRIDE], alone[STRIDE];
    for (i64 at = 0; at < COLUMNS * DEPTH; at++) matrix[at / DEPTH * LENGTH + at % DEPTH] = from_bf16(stored[at] = to_bf16(uniform()));
    const f32 *x = exact_rows(LENGTH);
    const i64 left[] = {AS_COMPUTED, 1, 1, ROWS, LENGTH, DEPTH, 1}, right[] = {BFLOAT16, 1, 1, COLUMNS, DEPTH, DEPTH, 1};
    multiply_gemv(x, left, ROWS, stored, right, COLUMNS, tile, STRIDE);
    expect_product("bfloat16", tile, x, matrix, LENGTH);
    multiply_gemv(x + 2 * LENGTH, left, 1, stored, right, COLUMNS, alone, STRIDE);
    for (i64 column = 0; column < COLUMNS; column++) expect("a row alone", alone[column], tile[2 * STRIDE + column], 0);

    u16 *turned = malloc(COLUMNS * DEPTH * sizeof *turned);
    for (i64 at = 0; at < COLUMNS * DEPTH; at++) turned[at] = stored[at % COLUMNS * DEPTH + at / COLUMNS];
    const i64 by_depth[] = {BFLOAT16, 1, 1, COLUMNS, 1, DEPTH, COLUMNS};
    multiply_gemv(x, left, ROWS, turned, by_depth, COLUMNS, tile, STRIDE);
    expect_product("bfloat16, turned", tile, x, matrix, LENGTH);
    multiply_gemv(x + 2 * LENGTH, left, 1, turned, by_depth, COLUMNS, alone, STRIDE);
    for (i64 column = 0; column < COLUMNS; column++) expect("a row alone", alone[column], tile[2 * STRIDE + column], 0);
}

/* Three heads of queries share one of keys. The slots after the last token are NaN, or have a scale of NaN. */
static void check_attention(int is_int16) {
    enum { GROUP = 3, TOKENS = 3, DEPTH = 10, WIDTH = 83, CAPACITY = 128, WINDOW = 70, FIRST = 94 };
    static f32 queries[GROUP][TOKENS][DEPTH], result[GROUP][TOKENS][WIDTH], bias[GROUP][TOKENS][CAPACITY], scales[2][CAPACITY];
    static f32 keys[CAPACITY / 16][DEPTH][16], values[CAPACITY][WIDTH];
    static i16 key_codes[CAPACITY / 16][DEPTH][16], value_codes[CAPACITY][WIDTH];
    for (i64 slot = 0; slot < CAPACITY; slot++) {
        for (int side = 0; side < 2; side++) scales[side][slot] = slot < FIRST + TOKENS ? (2 + uniform()) / 32767 : NAN;
        for (i64 k = 0; k < DEPTH; k++)
            keys[slot / 16][k][slot % 16] = (key_codes[slot / 16][k][slot % 16] = (i16)(32767 * uniform())) * scales[0][slot];
        for (i64 k = 0; k < WIDTH; k++) values[slot][k] = (value_codes[slot][k] = (i16)(32767 * uniform())) * scales[1][slot];
    }
    for (i64 query = 0; query < GROUP * TOKENS; query++) {
        for (i64 k = 0; k < DEPTH; k++) queries[query / TOKENS][query % TOKENS][k] = uniform();
        for (i64 slot = 0; slot < CAPACITY; slot++) bias[query / TOKENS][query % TOKENS][slot] = uniform();
    }
    const struct cached_attention op = {
        1, GROUP, TOKENS, DEPTH, WIDTH, CAPACITY, WINDOW, 2, 8, bits_of(0.5f), 0, {0, TOKENS * DEPTH, DEPTH, 1},
        {0, TOKENS * WIDTH, WIDTH, 1}, {0, TOKENS * CAPACITY, CAPACITY, 1}, CAPACITY + 64, 128};
    const i64 row = 0, slots[] = {FIRST, FIRST + 1, FIRST + 2};
    f32 *scratch = malloc(4 * (CAPACITY + 64 + 128 + DEPTH) * sizeof *scratch);
    for (i64 unit = 0; unit < 2; unit++) {
        if (is_int16)
            attend_to_cache_of_i16(&op, unit, **queries, key_codes, value_codes, &row, slots, scales[0], scales[1], **bias, **result, scratch);
        else attend_to_cache_of_f32(&op, unit, **queries, keys, values, &row, slots, 0, 0, **bias, **result, scratch);
    }
    for (i64 head = 0; head < GROUP; head++)
        for (i64 token = 0; token < TOKENS; token++) {
            double sums[WIDTH] = {0}, total = 0;
            for (i64 slot = slots[token] - WINDOW; slot <= slots[token]; slot++) {
                double score = 0;
                for (i64 k = 0; k < DEPTH; k++) score += (double)queries[head][token][k] * keys[slot / 16][k][slot % 16];
                const double weight = exp(0.5 * score + bias[head][token][slot]);
                total += weight;
                for (i64 k = 0; k < WIDTH; k++) sums[k] += weight * values[slot][k];
            }
            for (i64 k = 0; k < WIDTH; k++) expect("attention", result[head][token][k], sums[k] / total, 0.2);
        }
}

#define CHECK_GGUF(type, elements, bytes) check_gguf(#type, multiply_int8_gguf_##type, decode_gguf_##type, elements, bytes)

int main(void) {
    CHECK_GGUF(q8_0, 32, 34), CHECK_GGUF(q4_0, 32, 18), CHECK_GGUF(q4_1, 32, 20), CHECK_GGUF(iq4_nl, 32, 18);
    CHECK_GGUF(q5_0, 32, 22), CHECK_GGUF(q5_1, 32, 24), CHECK_GGUF(iq4_xs, 256, 136), CHECK_GGUF(q2_k, 256, 84);
    CHECK_GGUF(q3_k, 256, 110), CHECK_GGUF(q4_k, 256, 144), CHECK_GGUF(q5_k, 256, 176), CHECK_GGUF(q6_k, 256, 210);
    check_blocks(multiply_int8_blocks_4_1, 4, 5, AS_COMPUTED, 1);
    check_blocks(multiply_int8_blocks_4_1, 4, 6, BFLOAT16, 0);
    check_blocks(multiply_int8_blocks_4_2, 4, 4, FLOAT16, 1);
    check_blocks(multiply_int8_blocks_8_1, 8, 6, FLOAT16, 1);
    check_blocks(multiply_int8_blocks_8_2, 8, 4, AS_COMPUTED, 0);
    check_bfloat16();
    check_attention(0), check_attention(1);
    printf("%d failures on %d lanes\n", failures, LANE_COUNT);
    return failures > 0;
}
