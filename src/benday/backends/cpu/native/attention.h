/* One head of attention, included once per element type with TYPE and NAMED(name) defined.
 *
 * A task packs the head's keys and values once. Then each strip of queries gets its scores for the keys that its masks
 * leave any weight, turns them into weights row by row, and multiplies those while they are in cache. */

#define INFINITE ((TYPE)__builtin_inf())

INLINE struct matrix NAMED(tile)(TYPE *start, i64 stride) {
    return (struct matrix){(char *)start, AS_COMPUTED, sizeof(TYPE), stride, 1};
}

/* A row's elements from `first` up to `end`, by their own numbers: where they lie, or else in `buffer`. */
ROUTINE const TYPE *NAMED(load)(struct matrix m, i64 row, i64 first, i64 end, TYPE *buffer) {
    const char *at = from_row(m, row).start;
    const i64 step = m.column_stride;
    if (m.format == AS_COMPUTED && step == 1) return (const TYPE *)at;
    if (m.format == TRUTH && step == 1) {
        EACH(j, first, end) buffer[j] = ((const u8 *)at)[j];
        return buffer;
    }
    for (i64 j = first; j < (step ? end : first + 1); j++)
        buffer[j] = m.format == AS_COMPUTED ? ((const TYPE *)at)[j * step]
                    : m.format == TRUTH     ? (TYPE)((const u8 *)at)[j * step]
                    : m.format == INTEGER   ? (TYPE)((const i32 *)at)[j * step]
                    : m.format == FLOAT16   ? from_f16(((const u16 *)at)[j * step])
                                            : from_bf16(((const u16 *)at)[j * step]);
    const TYPE only = buffer[first];
    if (!step) EACH(j, first, end) buffer[j] = only;
    return buffer;
}

ROUTINE void NAMED(store)(struct matrix m, i64 row, i64 rows, i64 columns, const TYPE *from, i64 stride) {
    for (i64 r = 0; r < rows; r++, from += stride) {
        char *at = from_row(m, row + r).start;
        const i64 step = m.column_stride;
        if (m.format == AS_COMPUTED && step == 1) EACH(j, 0, columns) ((TYPE *)at)[j] = from[j];
        else if (m.format == AS_COMPUTED) for (i64 j = 0; j < columns; j++) ((TYPE *)at)[j * step] = from[j];
        else if (m.format == FLOAT16) EACH(j, 0, columns) ((u16 *)at)[j * step] = to_f16(from[j]);
        else EACH(j, 0, columns) ((u16 *)at)[j * step] = to_bf16(from[j]);
    }
}

/* Packs keys or values a block at a time, as the right operand of products across them or along them. */
ROUTINE void NAMED(pack_blocks)(const struct head *head, int role, i64 width, int is_across, TYPE *packed) {
    const i64 keys = head->op->keys, block = head->op->key_block;
    for (i64 first = 0; first < keys; first += block) {
        const struct matrix m = from_row(head->of[role], first);
        const i64 count = least(block, keys - first), padded = rounded_up(width, KEY_MULTIPLE);
        if (is_across) head->core->NAMED(pack)(m.start, LAYOUT(m, count, width), count, 0, width, packed + first * width);
        else head->core->NAMED(pack)(m.start, LAYOUT(transposed(m), width, count), width, 0, count, packed + first * padded);
    }
}

/* scores[row][key] = left[row] . right[key], for a right operand that was packed across. */
ROUTINE void NAMED(multiply_across)(const struct head *head, struct strip s, int role, i64 depth, const TYPE *packed,
                                    TYPE *scores) {
    const struct matrix left = from_row(head->of[role], s.row);
    for (i64 first = s.first; first < s.end; first += head->op->key_block)
        head->core->NAMED(multiply)(left.start, LAYOUT(left, s.rows, depth), 0, s.rows, 0, depth, head->arrays[PACKED_LEFT],
                                    packed + first * depth, depth, scores + first,
                                    least(head->op->key_block, s.end - first), head->op->stride, 0);
}

/* Stores the sum over the keys of weights[row][key] * right[key], for a right operand that was packed along. */
ROUTINE void NAMED(multiply_along)(const struct head *head, struct strip s, TYPE *weights, const TYPE *packed, i64 width,
                                   int role) {
    const struct matrix left = NAMED(tile)(weights, head->op->stride);
    const i64 block = head->op->key_block, padded = rounded_up(width, KEY_MULTIPLE);
    for (i64 first = s.first, end; first < s.end; first = end) {
        const i64 start = first / block * block, count = least(block, head->op->keys - start);
        const TYPE *right = packed + start * padded + (first - start) * head->core->panel_bytes / (i64)sizeof(TYPE);
        end = least(start + block, s.end);
        head->core->NAMED(multiply)(weights, LAYOUT(left, s.rows, s.end), 0, s.rows, first, end - first,
                                    head->arrays[PACKED_LEFT], right, count, head->arrays[PRODUCTS], width, padded,
                                    first > s.first);
    }
    NAMED(store)(head->of[role], s.row, s.rows, width, head->arrays[PRODUCTS], padded);
}

/* sums[key] += the sum over the strip of weights[row][key] * right[row] */
ROUTINE void NAMED(add_by_key)(const struct head *head, struct strip s, TYPE *weights, int role, i64 width, TYPE *sums) {
    const struct matrix right = transposed(from_row(head->of[role], s.row));
    const struct matrix left = transposed(NAMED(tile)(weights, head->op->stride));
    const i64 block = head->op->strip, padded = rounded_up(width, KEY_MULTIPLE);
    head->core->NAMED(pack)(right.start, LAYOUT(right, width, s.rows), width, 0, s.rows, head->arrays[PACKED_STRIP]);
    for (i64 first = s.first; first < s.end; first += block) {
        /* The core fills whole register tiles, so the rows just past the last are put back afterwards. */
        const i64 count = least(block, s.end - first), spilled = (rounded_up(count, ROW_MULTIPLE) - count) * padded;
        TYPE *past = sums + (first + count) * padded;
        __builtin_memcpy(head->arrays[PRODUCTS], past, spilled * sizeof(TYPE));
        head->core->NAMED(multiply)(weights, LAYOUT(left, s.end, s.rows), first, count, 0, s.rows, head->arrays[PACKED_LEFT],
                                    head->arrays[PACKED_STRIP], s.rows, sums + first * padded, width, padded, 1);
        __builtin_memcpy(past, head->arrays[PRODUCTS], spilled * sizeof(TYPE));
    }
}

/* What is added to each of a row's scores, or stands in its place where `*mask` is zero. Either may be null. */
ROUTINE const TYPE *NAMED(offsets_of)(const struct head *head, struct strip s, i64 row, const TYPE **mask) {
    const struct matrix *of = head->of;
    const i64 first = most(s.first, row + head->op->least_ahead), end = least(s.end, row + head->op->most_ahead + 1);
    TYPE *own = head->arrays[OFFSET_ROW], *spare = head->arrays[SPARE_ROW];
    const TYPE *bias = of[BIAS].start ? NAMED(load)(of[BIAS], row, s.first, s.end, own) : 0;
    *mask = of[MASK].start ? NAMED(load)(of[MASK], row, s.first, s.end, head->arrays[MASK_ROW]) : 0;
    if (!*mask && !of[KEY_SEGMENTS].start && first == s.first && end == s.end) return bias;
    if (!bias) __builtin_memset(own + s.first, 0, (s.end - s.first) * sizeof(TYPE));
    else if (bias != own) __builtin_memcpy(own + s.first, bias + s.first, (s.end - s.first) * sizeof(TYPE));
    if (*mask) {
        const TYPE *fill = NAMED(load)(of[FILL], row, s.first, s.end, spare), *chosen = *mask;
        EACH(j, s.first, s.end) own[j] = NAMED(select)(chosen[j] != 0, own[j], fill[j]);
    }
    if (of[KEY_SEGMENTS].start) {
        const TYPE segment = *NAMED(load)(of[QUERY_SEGMENTS], row, 0, 1, spare);
        const TYPE *segments = NAMED(load)(of[KEY_SEGMENTS], row, s.first, s.end, spare);
        EACH(j, s.first, s.end) own[j] = NAMED(select)(segments[j] == segment, own[j], -INFINITE);
    }
    for (i64 j = s.first; j < least(first, s.end); j++) own[j] = -INFINITE;
    for (i64 j = most(end, s.first); j < s.end; j++) own[j] = -INFINITE;
    return own;
}

ROUTINE TYPE NAMED(highest)(const TYPE *row, i64 first, i64 end) {
    TYPE highest = -INFINITE;
    _Pragma("omp simd reduction(max : highest)") for (i64 j = first; j < end; j++)
        highest = row[j] > highest ? row[j] : highest;
    return highest;
}

/* A fully masked row has no key below another, so it keeps them all. */
ROUTINE struct strip NAMED(strip_at)(const struct head *head, i64 row) {
    const struct attention *op = head->op;
    struct strip all = {row, least(op->strip, op->queries - row), 0, 0}, found = all;
    all.first = least(most(row + op->least_ahead, 0), op->keys - 1);
    all.end = most(least(row + all.rows + op->most_ahead, op->keys), all.first + 1);
    found.first = all.end;
    for (i64 r = row + all.rows - 1; r >= row && (found.first > all.first || found.end < all.end); r--) {
        const TYPE *mask, *offsets = NAMED(offsets_of)(head, all, r, &mask);
        const TYPE lowest = offsets ? NAMED(highest)(offsets, all.first, all.end) - (TYPE)HOPELESS : 0;
        i64 first = all.first, end = all.end;
        while (offsets && first < found.first && offsets[first] < lowest) first++;
        while (offsets && end > found.end && offsets[end - 1] < lowest) end--;
        found.first = least(first, found.first), found.end = most(end, found.end);
    }
    found.first -= found.first % KEY_MULTIPLE;
    return found;
}

INLINE TYPE NAMED(sum_of_lanes)(TYPE *lanes) {
    for (int half = LANES / 2; half; half /= 2)
        for (int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
    return lanes[0];
}

/* Turns a row of products into the softmax's weights, with zeros up to a whole number of lanes. Returns its mask. */
ROUTINE const TYPE *NAMED(normalize)(const struct head *head, struct strip s, i64 row, TYPE *scores) {
    const TYPE *mask, *offsets = NAMED(offsets_of)(head, s, row, &mask), cap = (TYPE)head->op->cap;
    const i64 padded = rounded_up(s.end, LANES);
    TYPE scale = (TYPE)head->op->scale, *slopes = head->arrays[SLOPE_ROW], lanes[LANES] = {0};
    if (cap) {
        const TYPE inner = scale / cap;
        EACH(j, s.first, s.end) scores[j] = NAMED(tanh)(scores[j] * inner), slopes[j] = 1 - scores[j] * scores[j];
        scale = cap;
    }
    if (mask) EACH(j, s.first, s.end) scores[j] = NAMED(select)(mask[j] != 0, scores[j], 0);
    if (offsets) EACH(j, s.first, s.end) scores[j] = scores[j] * scale + offsets[j];
    else EACH(j, s.first, s.end) scores[j] *= scale;
    for (i64 j = s.end; j < padded; j++) scores[j] = -INFINITE;
    const TYPE highest = NAMED(highest)(scores, s.first, padded);
    for (TYPE *run = scores + s.first; run < scores + padded; run += LANES)
        EACH(j, 0, LANES) lanes[j] += run[j] = NAMED(exp)(run[j] - highest);
    const TYPE share = 1 / NAMED(sum_of_lanes)(lanes);
    if (share != share && head->op->mends) __builtin_memset(scores + s.first, 0, (padded - s.first) * sizeof(TYPE));
    else EACH(j, s.first, padded) scores[j] *= share;
    return mask;
}

/* The factor on each of a row's weights after the softmax, or null if all are one. Dropout draws as ops/random.py does. */
ROUTINE const TYPE *NAMED(factors_of)(const struct head *head, struct strip s, i64 row) {
    const struct attention *op = head->op;
    TYPE *own = head->arrays[OFFSET_ROW];
    const TYPE *keep = head->of[KEEP].start ? NAMED(load)(head->of[KEEP], row, s.first, s.end, own) : 0;
    if (!op->dropout) return keep;
    if (!keep) EACH(j, s.first, s.end) own[j] = 1;
    const u64 key = *(const u64 *)head->of[RANDOM_KEY].start;
    const u32 start = (u32)((head->number * op->queries + row) * op->keys);
    const f32 ratio = (f32)op->dropout;
    const TYPE gain = 1 / (1 - (TYPE)op->dropout);
    EACH(j, s.first, s.end) {
        const f32 draw = (f32)(i32)(random_bits(start + (u32)j, (u32)key, (u32)(key >> 32)) >> 8) * 0x1p-24f;
        own[j] = NAMED(select)(draw >= ratio, own[j] * gain, 0);
    }
    return own;
}

/* A select, so that a NaN which is not kept is gone. */
ROUTINE void NAMED(thin)(struct strip s, const TYPE *factors, TYPE *row) {
    if (factors) EACH(j, s.first, s.end) row[j] = NAMED(select)(factors[j] != 0, row[j] * factors[j], 0);
}

ROUTINE int NAMED(attend)(char *const *operands, const struct attention *op, i64 task, const struct worker *worker) {
    const struct head own = head_of(operands, op, task, worker, sizeof(TYPE)), *head = &own;
    TYPE *weights = own.arrays[WEIGHTS];
    NAMED(pack_blocks)(head, KEYS, op->depth, 1, own.arrays[PACKED_KEYS]);
    NAMED(pack_blocks)(head, VALUES, op->width, 0, own.arrays[PACKED_VALUES]);
    for (i64 row = task % op->parts * op->strip; row < op->queries; row += op->parts * op->strip) {
        const struct strip s = NAMED(strip_at)(head, row);
        NAMED(multiply_across)(head, s, QUERIES, op->depth, own.arrays[PACKED_KEYS], weights);
        for (i64 r = 0; r < s.rows; r++) {
            NAMED(normalize)(head, s, row + r, weights + r * op->stride);
            NAMED(thin)(s, NAMED(factors_of)(head, s, row + r), weights + r * op->stride);
        }
        NAMED(multiply_along)(head, s, weights, own.arrays[PACKED_VALUES], op->width, RESULT);
    }
    return 0;
}

/* From a row of products and the gradient of its weights, to the weights and the gradient of the products. */
ROUTINE void NAMED(differentiate_row)(const struct head *head, struct strip s, i64 row, TYPE *weights, TYPE *by) {
    const TYPE *mask = NAMED(normalize)(head, s, row, weights), *factors = NAMED(factors_of)(head, s, row);
    const TYPE scale = (TYPE)head->op->scale, *slopes = head->arrays[SLOPE_ROW];
    const i64 padded = rounded_up(s.end, LANES);
    TYPE lanes[LANES] = {0};
    NAMED(thin)(s, factors, by);
    for (i64 j = s.end; j < padded; j++) by[j] = 0;
    for (i64 first = s.first; first < padded; first += LANES) EACH(j, 0, LANES) lanes[j] += weights[first + j] * by[first + j];
    const TYPE mean = NAMED(sum_of_lanes)(lanes);
    /* A fully masked row is NaN, and the model then discards it: it must pass on zeros. */
    int is_used = mean == mean;
    for (i64 j = s.first; j < s.end && !is_used; j++) is_used = by[j] != 0;
    if (is_used) EACH(j, s.first, s.end) by[j] = weights[j] * (by[j] - mean);
    if (head->of[BY_SCORES].start) {
        __builtin_memset(by, 0, s.first * sizeof(TYPE));
        __builtin_memset(by + s.end, 0, (head->op->keys - s.end) * sizeof(TYPE));
        NAMED(store)(head->of[BY_SCORES], row, 1, head->op->keys, by, 0);
    }
    if (head->op->cap) NAMED(thin)(s, slopes, by);
    NAMED(thin)(s, mask, by);
    EACH(j, s.first, s.end) by[j] *= scale;
    NAMED(thin)(s, factors, weights);
}

ROUTINE int NAMED(differentiate)(char *const *operands, const struct attention *op, i64 task,
                                 const struct worker *worker) {
    const struct head own = head_of(operands, op, task, worker, sizeof(TYPE)), *head = &own;
    const i64 depth = rounded_up(op->depth, KEY_MULTIPLE), width = rounded_up(op->width, KEY_MULTIPLE);
    TYPE *weights = own.arrays[WEIGHTS], *by = own.arrays[BY_WEIGHTS];
    TYPE *key_sums = own.arrays[KEY_SUMS], *value_sums = own.arrays[VALUE_SUMS];
    NAMED(pack_blocks)(head, KEYS, op->depth, 1, own.arrays[PACKED_KEYS]);
    NAMED(pack_blocks)(head, VALUES, op->width, 1, own.arrays[PACKED_VALUES]);
    if (own.of[BY_QUERIES].start) NAMED(pack_blocks)(head, KEYS, op->depth, 0, own.arrays[KEYS_BY_DEPTH]);
    __builtin_memset(key_sums, 0, (op->keys + ROW_MULTIPLE) * depth * sizeof(TYPE));
    __builtin_memset(value_sums, 0, (op->keys + ROW_MULTIPLE) * width * sizeof(TYPE));
    for (i64 row = task % op->parts * op->strip; row < op->queries; row += op->parts * op->strip) {
        const struct strip s = NAMED(strip_at)(head, row);
        NAMED(multiply_across)(head, s, QUERIES, op->depth, own.arrays[PACKED_KEYS], weights);
        NAMED(multiply_across)(head, s, GRADIENT, op->width, own.arrays[PACKED_VALUES], by);
        for (i64 r = 0; r < s.rows; r++)
            NAMED(differentiate_row)(head, s, row + r, weights + r * op->stride, by + r * op->stride);
        if (own.of[BY_KEYS].start) NAMED(add_by_key)(head, s, by, QUERIES, op->depth, key_sums);
        if (own.of[BY_VALUES].start) NAMED(add_by_key)(head, s, weights, GRADIENT, op->width, value_sums);
        /* Last, since it may take the place of the queries. */
        if (own.of[BY_QUERIES].start) NAMED(multiply_along)(head, s, by, own.arrays[KEYS_BY_DEPTH], op->depth, BY_QUERIES);
    }
    if (own.of[BY_KEYS].start) NAMED(store)(own.of[BY_KEYS], 0, op->keys, op->depth, key_sums, depth);
    if (own.of[BY_VALUES].start) NAMED(store)(own.of[BY_VALUES], 0, op->keys, op->width, value_sums, width);
    return 0;
}

#undef INFINITE
