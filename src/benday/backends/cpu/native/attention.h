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

/* The block that begins with a key, of an operand that is packed along the keys. */
INLINE TYPE *at_key(const struct head *head, const TYPE *packed, i64 key, i64 width) {
    const i64 block = head->op->key_block;
    return at_column(packed, key / block * rounded_up(width, KEY_MULTIPLE), block);
}

/* Packs keys or values a block at a time, as the right operand of products across them or along them. */
ROUTINE void pack_blocks(const struct head *head, int role, i64 width, int is_across, TYPE *packed) {
    const i64 keys = head->op->keys, block = head->op->key_block;
    for (i64 first = 0; first < keys; first += block) {
        const struct matrix m = from_row(head->of[role], first);
        const i64 count = least(block, keys - first);
        if (is_across) pack(m.start, LAYOUT(m, count, width), count, 0, width, at_column(packed, first, width));
        else pack(m.start, LAYOUT(transposed(m), width, count), width, 0, count, at_key(head, packed, first, width));
    }
}

/* scores[row][key] = left[row] . right[key], for a right operand that was packed across. */
ROUTINE void multiply_across(const struct head *head, struct strip s, int role, i64 depth, const TYPE *packed,
                             TYPE *scores) {
    const struct matrix left = from_row(head->of[role], s.row);
    EACH_SPAN(s) for (i64 first = span->first; first < span->end; first += head->op->key_block)
        multiply(left.start, LAYOUT(left, s.rows, depth), 0, s.rows, 0, depth, head->arrays[PACKED_LEFT],
                 packed, first, 0, depth, scores + first, least(head->op->key_block, span->end - first),
                 head->op->stride, 0);
}

/* Stores the sum over the keys of weights[row][key] * right[key], for a right operand that was packed along. Each row
 * is multiplied by its factor, if there are any. */
ROUTINE void multiply_along(const struct head *head, struct strip s, TYPE *weights, const TYPE *packed, i64 width,
                            const TYPE *factors, int role) {
    const struct matrix left = tile_of(weights, head->op->stride);
    const i64 block = head->op->key_block, padded = rounded_up(width, KEY_MULTIPLE);
    EACH_SPAN(s) for (i64 first = span->first, end; first < span->end; first = end) {
        const i64 start = first / block * block, count = least(block, head->op->keys - start);
        end = least(start + block, span->end);
        multiply(weights, LAYOUT(left, s.rows, s.end), 0, s.rows, first, end - first, head->arrays[PACKED_LEFT],
                 at_key(head, packed, start, width), 0, first - start, count, head->arrays[PRODUCTS], width, padded,
                 first > s.first);
    }
    TYPE *products = head->arrays[PRODUCTS];
    for (i64 r = 0; r < s.rows && factors; r++)
        for (i64 run = r * padded; run < r * padded + width; run += LANES) EACH_LANE products[KEY] *= factors[r];
    store(head->of + role, s.row, s.rows, width, products, padded);
}

/* sums[key] += the sum over the strip of weights[row][key] * right[row] */
ROUTINE void add_by_key(const struct head *head, struct strip s, TYPE *weights, int role, i64 width, TYPE *sums) {
    const struct matrix right = transposed(from_row(head->of[role], s.row));
    const struct matrix left = transposed(tile_of(weights, head->op->stride));
    const i64 block = head->op->strip, padded = rounded_up(width, KEY_MULTIPLE);
    pack(right.start, LAYOUT(right, width, s.rows), width, 0, s.rows, head->arrays[PACKED_STRIP]);
    EACH_SPAN(s) for (i64 first = span->first; first < span->end; first += block) {
        /* The core fills whole register tiles, so the rows just past the last are put back afterwards. */
        const i64 count = least(block, span->end - first), spilled = (rounded_up(count, TILE_ROWS) - count) * padded;
        TYPE *past = sums + (first + count) * padded;
        __builtin_memcpy(head->arrays[PRODUCTS], past, spilled * sizeof(TYPE));
        multiply(weights, LAYOUT(left, s.end, s.rows), first, count, 0, s.rows, head->arrays[PACKED_LEFT],
                 head->arrays[PACKED_STRIP], 0, 0, s.rows, sums + first * padded, width, padded, 1);
        __builtin_memcpy(past, head->arrays[PRODUCTS], spilled * sizeof(TYPE));
    }
}

/* Returns an element of an integer operand, or `otherwise` if the op has no such operand. */
INLINE i32 integer_at(const struct matrix *m, i64 row, i64 column, i64 otherwise) {
    return m->start ? ((const i32 *)m->start)[row * m->row_stride + column * m->column_stride] : (i32)otherwise;
}

/* Whether segments or positions decide which keys a query sees. If not, the band alone does, by their indices. */
INLINE int has_places(const struct head *head) {
    return head->of[KEY_SEGMENTS].start || head->of[QUERY_POSITIONS].start || head->of[KEY_POSITIONS].start;
}

/* Lays out each key's segments and position in rows. No segment sees the lanes past the last key. */
ROUTINE void load_key_places(const struct head *head) {
    i32 *firsts = head->arrays[FIRST_SEGMENT_ROW], *lasts = head->arrays[LAST_SEGMENT_ROW];
    i32 *positions = head->arrays[POSITION_ROW];
    for (i64 j = 0; j < rounded_up(head->op->keys, LANES); j++) {
        const int is_key = j < head->op->keys;
        firsts[j] = is_key ? integer_at(head->of + KEY_SEGMENTS, 0, j, 0) : 1;
        lasts[j] = is_key ? integer_at(head->of + LAST_SEGMENTS, 0, j, firsts[j]) : 0;
        positions[j] = is_key ? integer_at(head->of + KEY_POSITIONS, 0, j, j) : 0;
    }
}

/* What some queries of one segment see: the keys of that segment, from one position to another. */
struct sight { const i32 *firsts, *lasts, *positions; i32 segment, earliest, latest; };

INLINE struct sight sight_of(const struct head *head, i64 query) {
    const i64 position = integer_at(head->of + QUERY_POSITIONS, query, 0, query);
    return (struct sight){head->arrays[FIRST_SEGMENT_ROW], head->arrays[LAST_SEGMENT_ROW], head->arrays[POSITION_ROW],
                          integer_at(head->of + QUERY_SEGMENTS, query, 0, 0),
                          (i32)most(position + head->op->least_ahead, INT32_MIN),
                          (i32)least(position + head->op->most_ahead, INT32_MAX)};
}

/* Segments are compared as integers, since large ones may round to the same float. */
#define SEES(sight, key)                                                              \
    (((sight).firsts[key] <= (sight).segment) & ((sight).segment <= (sight).lasts[key]) & \
     ((sight).earliest <= (sight).positions[key]) & ((sight).positions[key] <= (sight).latest))

/* Turns `row`, of products or of zeros, into scores. Returns the mask if its zeros show where a fill stands instead. */
ROUTINE const TYPE *apply_masks(const struct head *head, struct strip s, i64 query, TYPE scale, TYPE *row) {
    const struct matrix *of = head->of;
    TYPE *spare = head->arrays[SPARE_ROW], *fills = head->arrays[FILL_ROW], *mask = 0;
    if (of[BIAS].start) load(of + BIAS, query, s, spare);
    if (of[MASK].start) {
        mask = load(of + MASK, query, s, head->arrays[MASK_ROW]);
        load(of + FILL, query, s, fills);
        if (head->op->adds_fill) EACH_KEY(s) fills[KEY] += row[KEY] * scale;
    }
    if (of[BIAS].start) EACH_KEY(s) row[KEY] = row[KEY] * scale + spare[KEY];
    else if (scale != 1) EACH_KEY(s) row[KEY] *= scale;
    if (of[OFFSET].start) {
        load(of + OFFSET, query, s, spare);
        EACH_KEY(s) row[KEY] += spare[KEY];
    }
    if (mask) EACH_KEY(s) row[KEY] = NAMED(select)(mask[KEY] != 0, row[KEY], fills[KEY]);
    if (has_places(head)) {
        const struct sight sight = sight_of(head, query);
        EACH_KEY(s) row[KEY] = NAMED(select)(SEES(sight, KEY), row[KEY], -INFINITE);
        fill(row, s.end, rounded_up(s.end, LANES), -INFINITE);
    } else {
        for (i64 j = s.first; j < least(query + head->op->least_ahead, s.end); j++) row[j] = -INFINITE;
        fill(row, most(s.first, least(s.end, query + head->op->most_ahead + 1)), rounded_up(s.end, LANES), -INFINITE);
    }
    return head->op->adds_fill ? 0 : mask;
}

/* By lanes, since a compiler may begin OpenMP's own maximum at the lowest finite number, and a row may be lower. */
ROUTINE TYPE highest_of(struct strip s, const TYPE *row) {
    TYPE lanes[LANES];
    EACH_LANE lanes[lane] = -INFINITE;
    EACH_KEY(s) lanes[lane] = row[KEY] > lanes[lane] ? row[KEY] : lanes[lane];
    _Pragma("GCC unroll 4") for (int half = LANES / 2; half; half /= 2)
        _Pragma("omp simd") for (int lane = 0; lane < half; lane++)
            lanes[lane] = lanes[lane + half] > lanes[lane] ? lanes[lane + half] : lanes[lane];
    return lanes[0];
}

/* Gives the strip one span, which begins at or a little before `first`. */
INLINE struct strip spanning(const struct head *head, struct strip s, i64 first, i64 end) {
    struct span *only = head->arrays[SPANS];
    *only = (struct span){first - first % KEY_MULTIPLE, end};
    return (struct strip){s.row, s.rows, only->first, only->end, 1, only};
}

/* Marks in SEEN_ROW the keys that the segments and positions let any query see, and leaves out those at both ends. */
ROUTINE struct strip within_sight(const struct head *head, struct strip s) {
    i32 *is_seen = head->arrays[SEEN_ROW];
    EACH_KEY(s) is_seen[KEY] = 0;
    for (i64 query = s.row; query < s.row + s.rows;) {
        struct sight sight = sight_of(head, query);
        while (++query < s.row + s.rows) {
            const struct sight next = sight_of(head, query);
            if (next.segment != sight.segment) break;
            sight.earliest = (i32)least(sight.earliest, next.earliest);
            sight.latest = (i32)most(sight.latest, next.latest);
        }
        EACH_KEY(s) is_seen[KEY] |= SEES(sight, KEY);
    }
    while (s.end - 1 > s.first && !is_seen[s.end - 1]) s.end--;
    while (s.first < s.end - 1 && !is_seen[s.first]) s.first++;
    return spanning(head, s, s.first, s.end);
}

/* Leaves out the leading and trailing keys to which the masks leave no weight. A fully masked row has no key below
 * another, so it keeps them all. */
ROUTINE struct strip within_masks(const struct head *head, struct strip all) {
    TYPE *offsets = head->arrays[FACTOR_ROW];
    struct span found = {all.end, 0};
    for (i64 turn = 0; turn < (head->op->masks_vary ? all.rows : 1); turn++) {
        const i64 query = all.row + (turn ? turn : all.rows) - 1; /* the last and the first usually settle it */
        if (found.first < all.first + KEY_MULTIPLE && found.end == all.end) break;
        fill(offsets, all.first, all.end, 0);
        apply_masks(head, all, query, 0, offsets);
        const TYPE lowest = highest_of(all, offsets) - (TYPE)HOPELESS;
        i64 start = all.first, end = all.end;
        while (start < found.first && offsets[start] < lowest) start++;
        while (end > found.end && offsets[end - 1] < lowest) end--;
        found = (struct span){start, end};
    }
    return spanning(head, all, found.first, found.end);
}

/* Cuts the strip's one span wherever SEEN_ROW has no mark for KEY_MULTIPLE keys. The first and last ones stay. */
ROUTINE struct strip without_gaps(const struct head *head, struct strip s) {
    const i32 *is_seen = head->arrays[SEEN_ROW];
    struct span *span = head->arrays[SPANS];
    span->end = s.first;
    for (i64 first = s.first; first < s.end; first += KEY_MULTIPLE) {
        const i64 end = least(first + KEY_MULTIPLE, s.end);
        i32 is_needed = first == s.first || end == s.end;
        for (i64 j = first; j < end && !is_needed; j++) is_needed = is_seen[j];
        if (is_needed && span->end != first) (++span)->first = first, s.span_count++;
        if (is_needed) span->end = end;
    }
    return s;
}

/* Its spans lie in scratch memory, until the next call. */
ROUTINE struct strip strip_at(const struct head *head, i64 row) {
    const struct attention *op = head->op;
    const struct matrix *of = head->of;
    struct strip s = {.row = row, .rows = least(op->strip, op->queries - row)};
    if (of[QUERY_POSITIONS].start || of[KEY_POSITIONS].start) {
        s = spanning(head, s, 0, op->keys);
    } else {
        const i64 first = least(most(row + op->least_ahead, 0), op->keys - 1);
        s = spanning(head, s, first, most(least(row + s.rows + op->most_ahead, op->keys), first + 1));
    }
    if (has_places(head)) s = within_sight(head, s);
    if (of[BIAS].start || of[OFFSET].start || of[MASK].start) s = within_masks(head, s);
    return has_places(head) ? without_gaps(head, s) : s;
}

INLINE TYPE sum_of_lanes(TYPE *lanes) {
    _Pragma("GCC unroll 4") for (int half = LANES / 2; half; half /= 2)
        _Pragma("omp simd") for (int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
    return lanes[0];
}

/* The softmax's weights are `powers` times `share`. */
struct softmax { const TYPE *mask; TYPE share; };

/* Turns a row of products into the softmax's powers, with zeros up to a whole number of lanes. */
ROUTINE struct softmax exponentiate(const struct head *head, struct strip s, i64 query, TYPE *row) {
    const struct matrix *of = head->of;
    const TYPE cap = (TYPE)head->op->cap, inner = (TYPE)head->op->scale / cap;
    const TYPE scale = cap ? cap : (TYPE)head->op->scale;
    TYPE *slopes = head->arrays[SLOPE_ROW], lanes[LANES] = {0};
    if (cap) EACH_KEY(s) row[KEY] = NAMED(tanh)(row[KEY] * inner), slopes[KEY] = 1 - row[KEY] * row[KEY];
    /* Where nothing is added to the scores, their scale can wait, which saves a pass. */
    const int can_wait = scale > 0 && !of[BIAS].start && !of[OFFSET].start && !of[MASK].start;
    const TYPE *mask = apply_masks(head, s, query, can_wait ? 1 : scale, row);
    const TYPE highest = highest_of(s, row), late_scale = can_wait ? scale : 1;
    EACH_KEY(s) lanes[lane] += row[KEY] = NAMED(exp_of_negative)((row[KEY] - highest) * late_scale);
    const TYPE share = 1 / sum_of_lanes(lanes);
    if (share == share) return (struct softmax){mask, share};
    fill(row, s.first, s.end, head->op->zero_for_nan ? 0 : share);
    return (struct softmax){mask, 1};
}

/* The factor on each of a row's weights after the softmax, or null if all are one.
 * It draws as ops/arrays/random.py does. */
ROUTINE const TYPE *factors_of(const struct head *head, struct strip s, i64 query) {
    const struct attention *op = head->op;
    TYPE *own = head->arrays[FACTOR_ROW];
    const TYPE *keep = head->of[KEEP].start ? load(head->of + KEEP, query, s, own) : 0;
    if (!op->dropout) return keep;
    if (!keep) fill(own, s.first, s.end, 1);
    const u64 key = *(const u64 *)head->of[RANDOM_KEY].start;
    const u32 mask_row = (u32)integer_at(head->of + DROPOUT_ROWS, query, 0, head->number * op->queries + query);
    const u32 start = mask_row * (u32)op->keys;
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
    TYPE *weights = head->arrays[WEIGHTS], shares[op->strip];
    pack_blocks(head, VALUES, op->width, 0, head->arrays[PACKED_VALUES]);
    for (i64 row = part * op->strip; row < op->queries; row += op->parts * op->strip) {
        const struct strip s = strip_at(head, row);
        multiply_across(head, s, QUERIES, op->depth, head->arrays[PACKED_KEYS], weights);
        for (i64 r = 0; r < s.rows; r++) {
            shares[r] = exponentiate(head, s, row + r, weights + r * op->stride).share;
            thin(s, factors_of(head, s, row + r), weights + r * op->stride);
        }
        multiply_along(head, s, weights, head->arrays[PACKED_VALUES], op->width, shares, RESULT);
    }
}

/* From a row of products and the gradient of its weights, to the weights and the gradient of the products. */
ROUTINE void differentiate_row(const struct head *head, struct strip s, i64 query, TYPE *weights, TYPE *by) {
    const struct softmax softmax = exponentiate(head, s, query, weights);
    const TYPE *factors = factors_of(head, s, query), scale = (TYPE)head->op->scale, share = softmax.share;
    TYPE lanes[LANES] = {0};
    thin(s, factors, by);
    fill(by, s.end, rounded_up(s.end, LANES), 0);
    EACH_KEY(s) lanes[lane] += (weights[KEY] *= share) * by[KEY];
    const TYPE mean = sum_of_lanes(lanes);
    /* A fully masked row is NaN, and the model then discards it: it must pass on zeros. */
    int is_used = mean == mean;
    EACH_SPAN(s) for (i64 j = span->first; j < span->end && !is_used; j++) is_used = by[j] != 0;
    const TYPE early_scale = head->of[BY_SCORES].start ? 1 : scale;
    if (is_used) EACH_KEY(s) by[KEY] = weights[KEY] * (by[KEY] - mean) * early_scale;
    if (head->of[BY_SCORES].start) {
        EACH_SPAN(s) fill(by, span == s.spans ? 0 : span[-1].end, span->first, 0);
        fill(by, s.end, head->op->keys, 0);
        store(head->of + BY_SCORES, query, 1, head->op->keys, by, 0);
        EACH_KEY(s) by[KEY] *= scale;
    }
    thin(s, head->op->cap ? head->arrays[SLOPE_ROW] : 0, by);
    thin(s, softmax.mask, by);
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
        if (of[BY_QUERIES].start)
            multiply_along(head, s, by, head->arrays[KEYS_BY_DEPTH], op->depth, 0, BY_QUERIES);
    }
    if (of[BY_KEYS].start) store(of + BY_KEYS, 0, op->keys, op->depth, key_sums, depth);
    if (of[BY_VALUES].start) store(of + BY_VALUES, 0, op->keys, op->width, value_sums, width);
}

static void attention(char *const *operands, const struct attention *op, i64 task, char *scratch) {
    const struct head head = head_of(operands, op, task, scratch);
    pack_blocks(&head, KEYS, op->depth, 1, head.arrays[PACKED_KEYS]);
    if (has_places(&head)) load_key_places(&head);
    if (head.of[GRADIENT].start) differentiate(&head, task % op->parts);
    else attend(&head, task % op->parts);
}
