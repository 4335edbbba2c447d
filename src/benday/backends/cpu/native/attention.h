/* Attention and its gradient, as ops/layers/attention.py defines them, for the TYPE that matmul.h has defined.
 *
 * A task packs the head's keys and values once. Then each strip of queries gets its scores for the keys that its masks
 * leave any weight, turns them into weights row by row, and multiplies those while they are in cache. */

#include "head.h"

#define INFINITE ((TYPE)__builtin_inf())

INLINE struct matrix tile_of(TYPE *start, i64 stride) {
    return (struct matrix){(char *)start, AS_COMPUTED, sizeof(TYPE), stride, 1};
}

/* It may go on for a few elements past the end. */
ROUTINE void fill(TYPE *row, i64 first, i64 end, TYPE value) {
    for (i64 run = first; run < end; run += LANES) EACH_LANE row[KEY] = value;
}

/* Copies the strip's keys of one row to their own places in `buffer`. */
ROUTINE TYPE *load(const struct matrix *m, i64 row, struct strip s, TYPE *buffer) {
    const char *at = from_row(*m, row).start;
    const i64 step = m->column_stride, format = m->format;
    if (format == AS_COMPUTED && step == 1) {
        __builtin_memcpy(buffer + s.first, (const TYPE *)at + s.first, (s.end - s.first) * sizeof(TYPE));
    } else if (format == TRUTH && step == 1) {
        _Pragma("omp simd simdlen(16)") for (i64 j = s.first; j < s.end; j++) buffer[j] = ((const u8 *)at)[j];
    } else {
        for (i64 j = s.first; j < (step ? s.end : s.first + 1); j++)
            buffer[j] = format == AS_COMPUTED ? ((const TYPE *)at)[j * step]
                        : format == TRUTH     ? (TYPE)((const u8 *)at)[j * step]
                        : format == FLOAT16   ? from_f16(((const u16 *)at)[j * step])
                                              : from_bf16(((const u16 *)at)[j * step]);
        if (!step) fill(buffer, s.first, s.end, buffer[s.first]);
    }
    return buffer;
}

ROUTINE void store(const struct matrix *m, i64 row, i64 rows, i64 columns, const TYPE *from, i64 stride) {
    const i64 step = m->column_stride;
    for (i64 r = 0; r < rows; r++, from += stride) {
        char *at = from_row(*m, row + r).start;
        if (m->format == AS_COMPUTED && step == 1) __builtin_memcpy(at, from, columns * sizeof(TYPE));
        else if (m->format == AS_COMPUTED) for (i64 j = 0; j < columns; j++) ((TYPE *)at)[j * step] = from[j];
        else for (i64 run = 0; run < columns; run += LANES) {
            u16 narrow[LANES];
            if (m->format == FLOAT16) EACH_LANE narrow[lane] = to_f16(from[KEY]);
            else EACH_LANE narrow[lane] = to_bf16(from[KEY]);
            const i64 count = least(LANES, columns - run);
            if (step == 1 && count == LANES) __builtin_memcpy((u16 *)at + run, narrow, sizeof narrow);
            else for (i64 lane = 0; lane < count; lane++) ((u16 *)at)[KEY * step] = narrow[lane];
        }
    }
}

/* Packs keys or values a block at a time, as the right operand of products across them or along them. */
ROUTINE void pack_blocks(const struct head *head, int role, i64 width, int is_across, TYPE *packed) {
    const i64 keys = head->op->keys, block = head->op->key_block;
    for (i64 first = 0; first < keys; first += block) {
        const struct matrix m = from_row(head->of[role], first);
        const i64 count = least(block, keys - first), padded = rounded_up(width, KEY_MULTIPLE);
        if (is_across) pack(m.start, LAYOUT(m, count, width), count, 0, width, at_column(packed, first, width));
        else pack(m.start, LAYOUT(transposed(m), width, count), width, 0, count, packed + first * padded);
    }
}

/* scores[row][key] = left[row] . right[key], for a right operand that was packed across. */
ROUTINE void multiply_across(const struct head *head, struct strip s, int role, i64 depth, const TYPE *packed,
                             TYPE *scores) {
    const struct matrix left = from_row(head->of[role], s.row);
    for (i64 first = s.first; first < s.end; first += head->op->key_block)
        multiply(left.start, LAYOUT(left, s.rows, depth), 0, s.rows, 0, depth, head->arrays[PACKED_LEFT],
                 at_column(packed, first, depth), depth, scores + first, least(head->op->key_block, s.end - first),
                 head->op->stride, 0);
}

/* Stores the sum over the keys of weights[row][key] * right[key], for a right operand that was packed along. */
ROUTINE void multiply_along(const struct head *head, struct strip s, TYPE *weights, const TYPE *packed, i64 width,
                            int role) {
    const struct matrix left = tile_of(weights, head->op->stride);
    const i64 block = head->op->key_block, padded = rounded_up(width, KEY_MULTIPLE);
    for (i64 first = s.first, end; first < s.end; first = end) {
        const i64 start = first / block * block, count = least(block, head->op->keys - start);
        const TYPE *right = at_depth(packed + start * padded, first - start);
        end = least(start + block, s.end);
        multiply(weights, LAYOUT(left, s.rows, s.end), 0, s.rows, first, end - first, head->arrays[PACKED_LEFT], right,
                 count, head->arrays[PRODUCTS], width, padded, first > s.first);
    }
    store(head->of + role, s.row, s.rows, width, head->arrays[PRODUCTS], padded);
}

/* sums[key] += the sum over the strip of weights[row][key] * right[row] */
ROUTINE void add_by_key(const struct head *head, struct strip s, TYPE *weights, int role, i64 width, TYPE *sums) {
    const struct matrix right = transposed(from_row(head->of[role], s.row));
    const struct matrix left = transposed(tile_of(weights, head->op->stride));
    const i64 block = head->op->strip, padded = rounded_up(width, KEY_MULTIPLE);
    pack(right.start, LAYOUT(right, width, s.rows), width, 0, s.rows, head->arrays[PACKED_STRIP]);
    for (i64 first = s.first; first < s.end; first += block) {
        /* The core fills whole register tiles, so the rows just past the last are put back afterwards. */
        const i64 count = least(block, s.end - first), spilled = (rounded_up(count, TILE_ROWS) - count) * padded;
        TYPE *past = sums + (first + count) * padded;
        __builtin_memcpy(head->arrays[PRODUCTS], past, spilled * sizeof(TYPE));
        multiply(weights, LAYOUT(left, s.end, s.rows), first, count, 0, s.rows, head->arrays[PACKED_LEFT],
                 head->arrays[PACKED_STRIP], s.rows, sums + first * padded, width, padded, 1);
        __builtin_memcpy(past, head->arrays[PRODUCTS], spilled * sizeof(TYPE));
    }
}

INLINE i32 segment_of(const struct matrix *m, i64 row, i64 column) {
    return ((const i32 *)m->start)[row * m->row_stride + column * m->column_stride];
}

/* Turns `row`, of products or of zeros, into scores. Returns the mask if its zeros show where a fill stands instead. */
ROUTINE const TYPE *apply_masks(const struct head *head, struct strip s, i64 query, TYPE scale, TYPE *row) {
    const struct matrix *of = head->of;
    TYPE *spare = head->arrays[SPARE_ROW], *fills = head->arrays[FILL_ROW], *mask = 0;
    if (of[BIAS].start) load(of + BIAS, query, s, spare);
    else fill(spare, s.first, s.end, 0);
    if (of[MASK].start) {
        mask = load(of + MASK, query, s, head->arrays[MASK_ROW]);
        load(of + FILL, query, s, fills);
        if (head->op->adds_fill) EACH_KEY(s) fills[KEY] += row[KEY] * scale;
    }
    EACH_KEY(s) row[KEY] = row[KEY] * scale + spare[KEY];
    if (of[OFFSET].start) {
        load(of + OFFSET, query, s, spare);
        EACH_KEY(s) row[KEY] += spare[KEY];
    }
    if (mask) EACH_KEY(s) row[KEY] = NAMED(select)(mask[KEY] != 0, row[KEY], fills[KEY]);
    if (of[KEY_SEGMENTS].start) { /* compared as integers, since large ones may round to the same float */
        const i32 own = segment_of(of + QUERY_SEGMENTS, query, 0), *segments = (const i32 *)of[KEY_SEGMENTS].start;
        const i64 step = of[KEY_SEGMENTS].column_stride;
        _Pragma("omp simd") for (i64 j = s.first; j < s.end; j++)
            row[j] = NAMED(select)(segments[j * step] == own, row[j], -INFINITE);
    }
    for (i64 j = s.first; j < least(query + head->op->least_ahead, s.end); j++) row[j] = -INFINITE;
    fill(row, most(s.first, least(s.end, query + head->op->most_ahead + 1)), rounded_up(s.end, LANES), -INFINITE);
    return head->op->adds_fill ? 0 : mask;
}

/* By lanes, since a compiler may begin OpenMP's own maximum at the lowest finite number, and a row may lie below that. */
ROUTINE TYPE highest_of(struct strip s, const TYPE *row) {
    TYPE lanes[LANES];
    EACH_LANE lanes[lane] = -INFINITE;
    EACH_KEY(s) lanes[lane] = row[KEY] > lanes[lane] ? row[KEY] : lanes[lane];
    _Pragma("GCC unroll 4") for (int half = LANES / 2; half; half /= 2)
        _Pragma("omp simd") for (int lane = 0; lane < half; lane++)
            lanes[lane] = lanes[lane + half] > lanes[lane] ? lanes[lane + half] : lanes[lane];
    return lanes[0];
}

/* Leaves out the leading and trailing keys whose segments lie outside those of the strip's queries. */
ROUTINE struct strip within_segments(const struct head *head, struct strip s) {
    const struct matrix *queries = head->of + QUERY_SEGMENTS, *keys = head->of + KEY_SEGMENTS;
    i64 low = INT32_MAX, high = INT32_MIN;
    for (i64 row = s.row; row < s.row + s.rows; row++)
        low = least(low, segment_of(queries, row, 0)), high = most(high, segment_of(queries, row, 0));
#define IS_OUTSIDE(key) (segment_of(keys, 0, key) < low || segment_of(keys, 0, key) > high)
    while (s.end - 1 > s.first && IS_OUTSIDE(s.end - 1)) s.end--;
    while (s.first < s.end - 1 && IS_OUTSIDE(s.first)) s.first++;
    s.first -= s.first % KEY_MULTIPLE;
    return s;
}

/* A fully masked row has no key below another, so it keeps them all. */
ROUTINE struct strip strip_at(const struct head *head, i64 row) {
    const struct attention *op = head->op;
    struct strip all = {row, least(op->strip, op->queries - row), 0, 0}, found = all;
    TYPE *offsets = head->arrays[FACTOR_ROW];
    all.first = least(most(row + op->least_ahead, 0), op->keys - 1) / KEY_MULTIPLE * KEY_MULTIPLE;
    all.end = most(least(row + all.rows + op->most_ahead, op->keys), all.first + 1);
    if (head->of[KEY_SEGMENTS].start) all = within_segments(head, all);
    found.first = all.end;
    for (i64 turn = 0; turn < (op->masks_vary ? all.rows : 1); turn++) {
        const i64 query = row + (turn ? turn : all.rows) - 1; /* the last and the first usually settle it */
        if (found.first < all.first + KEY_MULTIPLE && found.end == all.end) break;
        fill(offsets, all.first, all.end, 0);
        apply_masks(head, all, query, 0, offsets);
        const TYPE lowest = highest_of(all, offsets) - (TYPE)HOPELESS;
        i64 start = all.first, end = all.end;
        while (start < found.first && offsets[start] < lowest) start++;
        while (end > found.end && offsets[end - 1] < lowest) end--;
        found.first = start, found.end = end;
    }
    found.first -= found.first % KEY_MULTIPLE;
    return found;
}

INLINE TYPE sum_of_lanes(TYPE *lanes) {
    _Pragma("GCC unroll 4") for (int half = LANES / 2; half; half /= 2)
        _Pragma("omp simd") for (int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
    return lanes[0];
}

/* Turns a row of products into the softmax's weights, with zeros up to a whole number of lanes. Returns its mask. */
ROUTINE const TYPE *normalize(const struct head *head, struct strip s, i64 query, TYPE *row) {
    const TYPE cap = (TYPE)head->op->cap, scale = (TYPE)head->op->scale, inner = scale / cap;
    TYPE *slopes = head->arrays[SLOPE_ROW], lanes[LANES] = {0};
    if (cap) EACH_KEY(s) row[KEY] = NAMED(tanh)(row[KEY] * inner), slopes[KEY] = 1 - row[KEY] * row[KEY];
    const TYPE *mask = apply_masks(head, s, query, cap ? cap : scale, row), highest = highest_of(s, row);
    EACH_KEY(s) lanes[lane] += row[KEY] = NAMED(exp)(row[KEY] - highest);
    const TYPE share = 1 / sum_of_lanes(lanes);
    if (share != share && head->op->zero_for_nan) fill(row, s.first, s.end, 0);
    else EACH_KEY(s) row[KEY] *= share;
    return mask;
}

/* The factor on each of a row's weights after the softmax, or null if all are one. It draws as ops/arrays/random.py does. */
ROUTINE const TYPE *factors_of(const struct head *head, struct strip s, i64 query) {
    const struct attention *op = head->op;
    TYPE *own = head->arrays[FACTOR_ROW];
    const TYPE *keep = head->of[KEEP].start ? load(head->of + KEEP, query, s, own) : 0;
    if (!op->dropout) return keep;
    if (!keep) fill(own, s.first, s.end, 1);
    const u64 key = *(const u64 *)head->of[RANDOM_KEY].start;
    const u32 start = (u32)((head->number * op->queries + query) * op->keys);
    const f32 ratio = (f32)op->dropout;
    const TYPE gain = 1 / (1 - (TYPE)op->dropout);
    EACH_KEY(s) {
        const f32 draw = (f32)(i32)(random_bits(start + (u32)KEY, (u32)key, (u32)(key >> 32)) >> 8) * 0x1p-24f;
        own[KEY] = NAMED(select)(draw >= ratio, own[KEY] * gain, 0);
    }
    return own;
}

/* A select, so that a NaN which is not kept is gone. */
ROUTINE void thin(struct strip s, const TYPE *factors, TYPE *row) {
    if (factors) EACH_KEY(s) row[KEY] = NAMED(select)(factors[KEY] != 0, row[KEY] * factors[KEY], 0);
}

INLINE void attend(const struct head *head, i64 part) {
    const struct attention *op = head->op;
    TYPE *weights = head->arrays[WEIGHTS];
    pack_blocks(head, VALUES, op->width, 0, head->arrays[PACKED_VALUES]);
    for (i64 row = part * op->strip; row < op->queries; row += op->parts * op->strip) {
        const struct strip s = strip_at(head, row);
        multiply_across(head, s, QUERIES, op->depth, head->arrays[PACKED_KEYS], weights);
        for (i64 r = 0; r < s.rows; r++) {
            normalize(head, s, row + r, weights + r * op->stride);
            thin(s, factors_of(head, s, row + r), weights + r * op->stride);
        }
        multiply_along(head, s, weights, head->arrays[PACKED_VALUES], op->width, RESULT);
    }
}

/* From a row of products and the gradient of its weights, to the weights and the gradient of the products. */
ROUTINE void differentiate_row(const struct head *head, struct strip s, i64 query, TYPE *weights, TYPE *by) {
    const TYPE *mask = normalize(head, s, query, weights), *factors = factors_of(head, s, query);
    const TYPE scale = (TYPE)head->op->scale;
    TYPE lanes[LANES] = {0};
    thin(s, factors, by);
    fill(by, s.end, rounded_up(s.end, LANES), 0);
    EACH_KEY(s) lanes[lane] += weights[KEY] * by[KEY];
    const TYPE mean = sum_of_lanes(lanes);
    /* A fully masked row is NaN, and the model then discards it: it must pass on zeros. */
    int is_used = mean == mean;
    for (i64 j = s.first; j < s.end && !is_used; j++) is_used = by[j] != 0;
    if (is_used) EACH_KEY(s) by[KEY] = weights[KEY] * (by[KEY] - mean);
    if (head->of[BY_SCORES].start) {
        fill(by, 0, s.first, 0);
        fill(by, s.end, head->op->keys, 0);
        store(head->of + BY_SCORES, query, 1, head->op->keys, by, 0);
    }
    thin(s, head->op->cap ? head->arrays[SLOPE_ROW] : 0, by);
    thin(s, mask, by);
    EACH_KEY(s) by[KEY] *= scale;
    thin(s, factors, weights);
}

INLINE void differentiate(const struct head *head, i64 part) {
    const struct attention *op = head->op;
    const struct matrix *of = head->of;
    const i64 depth = rounded_up(op->depth, KEY_MULTIPLE), width = rounded_up(op->width, KEY_MULTIPLE);
    TYPE *weights = head->arrays[WEIGHTS], *by = head->arrays[BY_WEIGHTS];
    TYPE *key_sums = head->arrays[KEY_SUMS], *value_sums = head->arrays[VALUE_SUMS];
    pack_blocks(head, VALUES, op->width, 1, head->arrays[PACKED_VALUES]);
    if (of[BY_QUERIES].start) pack_blocks(head, KEYS, op->depth, 0, head->arrays[KEYS_BY_DEPTH]);
    fill(key_sums, 0, (op->keys + TILE_ROWS) * depth, 0);
    fill(value_sums, 0, (op->keys + TILE_ROWS) * width, 0);
    for (i64 row = part * op->strip; row < op->queries; row += op->parts * op->strip) {
        const struct strip s = strip_at(head, row);
        multiply_across(head, s, QUERIES, op->depth, head->arrays[PACKED_KEYS], weights);
        multiply_across(head, s, GRADIENT, op->width, head->arrays[PACKED_VALUES], by);
        for (i64 r = 0; r < s.rows; r++)
            differentiate_row(head, s, row + r, weights + r * op->stride, by + r * op->stride);
        if (of[BY_KEYS].start) add_by_key(head, s, by, QUERIES, op->depth, key_sums);
        if (of[BY_VALUES].start) add_by_key(head, s, weights, GRADIENT, op->width, value_sums);
        /* Last, since it may take the place of the queries. */
        if (of[BY_QUERIES].start) multiply_along(head, s, by, head->arrays[KEYS_BY_DEPTH], op->depth, BY_QUERIES);
    }
    if (of[BY_KEYS].start) store(of + BY_KEYS, 0, op->keys, op->depth, key_sums, depth);
    if (of[BY_VALUES].start) store(of + BY_VALUES, 0, op->keys, op->width, value_sums, width);
}

static void attention(char *const *operands, const struct attention *op, i64 task, char *scratch) {
    const struct head head = head_of(operands, op, task, scratch);
    pack_blocks(&head, KEYS, op->depth, 1, head.arrays[PACKED_KEYS]);
    if (head.of[GRADIENT].start) differentiate(&head, task % op->parts);
    else attend(&head, task % op->parts);
}
