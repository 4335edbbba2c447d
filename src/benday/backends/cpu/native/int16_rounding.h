/* Rounds the lines of an operand, which are its rows or its columns, to int16 for int16.h.
 *
 * Each line is scaled so that its Euclidean norm is at most LARGEST_NORM. By the Cauchy-Schwarz inequality, no partial
 * sum of a product of two such lines then passes 2^31, whatever the data.
 * A word holds two neighbours along the depth. */

#define LARGEST_NORM 46000.0f /* the square root of 2^31, less room for rounding */
#define LARGEST_LEVEL 32766.0f
#define SMALLEST_SCALE 0x1p-126f
#define RESIDUAL_UNITS 2048 /* to a level. The residuals of 2,047 elements then have a norm below the root of 2^31 */
#define PAIR_DEPTH (2 * VECTOR_LANES)

/* A block of an operand. */
struct lines {
    const void *from;
    const i64 *layout;
    i64 first, count, first_depth, depth;
};

/* Where rounded lines go, in panels of `width` lines that lie `panel_stride` words apart. */
struct rounded {
    word *words;
    f32 *scales;    /* zero for a line of zeros, and NaN for one that is not finite */
    i32 *is_peaked; /* all bits are set if a few of the line's elements make up most of its norm */
    i64 width, panel_stride, line_stride, step_stride;
};

INLINE i64 place_of(const struct rounded *to, i64 line, i64 line_stride) {
    return line / to->width * to->panel_stride + line % to->width * line_stride;
}

/* Two neighbours along the depth, in each lane. */
struct pair { VECTOR even, odd; };

/* The sum of squares, the sum of magnitudes and the largest magnitude, in each lane. */
struct sizes { VECTOR squares, total, largest; };

INLINE void include(struct sizes *sizes, struct pair pair) {
    const VECTOR x = magnitudes(pair.even), y = magnitudes(pair.odd);
    sizes->squares += x * x + y * y, sizes->total += x + y, sizes->largest = larger(sizes->largest, larger(x, y));
}

/* Stores the scales of a vector of lines, and returns their reciprocals. */
ROUTINE VECTOR choose_scales(const struct sizes *sizes, i64 depth, const struct rounded *to, i64 line) {
    const VECTOR zeros = {0}, largest = sizes->largest, total = sizes->total;
    /* Outside this range the squares may overflow or vanish. The norm is then at most the root of total * largest. */
    const integers is_moderate = (largest > 0x1p-50f) & (largest < 0x1p50f);
    const VECTOR relative = selected(total < __builtin_inff(), total / largest, zeros + (f32)depth);
    const VECTOR roots = square_roots(selected(is_moderate, sizes->squares, relative));
    const VECTOR unit = selected(is_moderate, zeros + 1, largest); /* the norm is roots * unit */
    const VECTOR least_scales = larger(largest * (1 / LARGEST_LEVEL), zeros + SMALLEST_SCALE);
    const VECTOR scales = selected(largest > 0, larger(roots * (1 / LARGEST_NORM) * unit, least_scales), least_scales);
    const integers is_finite = (total == total) & (largest < __builtin_inff());
    const i64 place = place_of(to, line, 1);
    *(VECTOR *)(to->scales + place) =
        selected(is_finite, selected(largest > 0, scales, zeros), zeros + __builtin_nanf(""));
    /* The mean magnitude of normal numbers is 0.8 of their root mean square, and that of a ReLU's results 0.56. */
    const VECTOR even_total = roots * (0.5f * __builtin_sqrtf((f32)depth)) * unit;
    *(integers *)(to->is_peaked + place) = (total < even_total) & (scales > SMALLEST_SCALE);
    return 1 / scales;
}

INLINE words round_pair(struct pair x, VECTOR even_factors, VECTOR odd_factors) {
    return ((words)(x.even * even_factors + ROUNDER) & 0xffff) | (words)(x.odd * odd_factors + ROUNDER) << 16;
}

/* The loops below read bfloat16 or float32. This lays a stretch end to end as one of those, and pads with zeros. */
ROUTINE void stage(const struct lines *m, i64 start, const struct stretch *s, char *to, i64 padded) {
    const i64 format = m->layout[0], bytes = format == BFLOAT16 ? 2 : 4;
    __builtin_memset(to + s->length * bytes, 0, (padded - s->length) * bytes);
    for (i64 i = 0; i < s->length && !s->run_count; i++)
        if (format == BFLOAT16) ((bf16 *)to)[i] = ((const bf16 *)m->from)[start + s->offsets[i]];
        else ((f32 *)to)[i] = element_at(format, m->from, start + s->offsets[i]);
    for (const struct run *run = s->runs; run < s->runs + s->run_count; to += run++->length * bytes)
        if (format == FLOAT16) widen(m->layout, (const f16 *)m->from + start + run->offset, (f32 *)to, run->length);
        else __builtin_memcpy(to, (const char *)m->from + (start + run->offset) * bytes, run->length * bytes);
}

/* PAIR_DEPTH elements of a line. Unless `is_ordered`, they may come in any order. */
INLINE struct pair pair_along(const char *line, const i64 bytes, i64 piece, const int is_ordered) {
    if (bytes == 2) {
        const words both = ((const words *)line)[piece];
        return (struct pair){(VECTOR)(both << 16), (VECTOR)(both & 0xffff0000u)};
    }
    const VECTOR first = ((const VECTOR *)line)[2 * piece], second = ((const VECTOR *)line)[2 * piece + 1];
    return is_ordered ? (struct pair){EVENS(first, second), ODDS(first, second)} : (struct pair){first, second};
}

/* Reduces the sizes of each of VECTOR_LANES lines over its lanes. The first then has them all, one in each lane. */
ROUTINE void reduce_lanes(struct sizes *each) {
    for (i64 count = VECTOR_LANES / 2; count; count /= 2)
        for (i64 i = 0; i < count; i++) {
            const struct sizes a = each[2 * i], b = each[2 * i + 1];
            each[i].squares = EVENS(a.squares, b.squares) + ODDS(a.squares, b.squares);
            each[i].total = EVENS(a.total, b.total) + ODDS(a.total, b.total);
            each[i].largest = larger(EVENS(a.largest, b.largest), ODDS(a.largest, b.largest));
        }
}

/* For lines that run along the depth in memory. VECTOR_LANES of them are measured, and then rounded from the cache. */
INLINE void round_along(const struct lines *m, const i64 bytes, i64 padded, const struct rounded *to) {
    const i64 pieces = (m->depth + PAIR_DEPTH - 1) / PAIR_DEPTH, count = m->count;
    i64 across[count], offsets[m->depth];
    struct run runs[m->depth / SHORTEST_RUN + 2];
    list_offsets(across_axes(m->layout), m->first, count, across);
    const struct stretch along = stretch_of(depth_axes(m->layout), m->first_depth, m->depth, runs, offsets);
    const int is_ready = along.run_count == 1 && m->depth % PAIR_DEPTH == 0 && m->layout[0] != FLOAT16;
    char staged[VECTOR_LANES][pieces * PAIR_DEPTH * bytes];
    for (i64 first = 0; first < padded; first += VECTOR_LANES) {
        const char *lines[VECTOR_LANES];
        struct sizes each[VECTOR_LANES];
        for (i64 i = 0; i < VECTOR_LANES; i++) {
            const char *line = staged[i], *next = line;
            if (first + i >= count) {
                __builtin_memset(staged[i], 0, sizeof staged[i]);
            } else if (is_ready) {
                line = (const char *)m->from + (across[first + i] + runs->offset) * bytes;
                next = line + (across[least(first + i + VECTOR_LANES, count - 1)] - across[first + i]) * bytes;
            } else {
                stage(m, across[first + i], &along, staged[i], pieces * PAIR_DEPTH);
            }
            struct sizes sizes = {{0}, {0}, {0}};
            for (i64 piece = 0; piece < pieces; piece++) {
                UNROLLED for (i64 at = 0; at < PAIR_DEPTH * bytes; at += 64)
                    __builtin_prefetch(next + piece * PAIR_DEPTH * bytes + at, 0, 2);
                include(&sizes, pair_along(line, bytes, piece, 0));
            }
            each[i] = sizes, lines[i] = line;
        }
        reduce_lanes(each);
        f32 factors[VECTOR_LANES];
        *(VECTOR *)factors = choose_scales(each, m->depth, to, first);

        word *place = to->words + place_of(to, first, to->line_stride);
        if (to->step_stride == 1) {
            for (i64 i = 0; i < VECTOR_LANES; i++, place += to->line_stride) {
                const VECTOR factor = (VECTOR){0} + factors[i];
                const char *line = lines[i];
                for (i64 piece = 0; piece < pieces; piece++)
                    ((words *)place)[piece] = round_pair(pair_along(line, bytes, piece, 1), factor, factor);
            }
        } else {
            for (i64 piece = 0; piece < pieces; piece++, place += VECTOR_LANES * PANEL) {
                words square[VECTOR_LANES];
                EACH_LINE {
                    const VECTOR factor = (VECTOR){0} + factors[i];
                    square[i] = round_pair(pair_along(lines[i], bytes, piece, 1), factor, factor);
                }
                store_transposed(square, place, PANEL);
            }
        }
    }
}

INLINE VECTOR vector_at(const char *at, const i64 bytes) {
    return bytes == 4 ? *(const VECTOR *)at : (VECTOR)(widened_halves(at) << 16);
}

/* For lines that are neighbours in memory. Both passes read them in the order in which they lie. */
INLINE void round_across(const struct lines *m, const i64 bytes, i64 padded, const struct rounded *to) {
    enum { TOGETHER = 4 }; /* so much of the depth is read for each load of a vector's sizes or factors */
    const i64 vectors = padded / VECTOR_LANES, depth = m->depth, step_stride = to->step_stride;
    i64 offsets[m->count], along[depth], starts[vectors];
    struct run runs[m->count / SHORTEST_RUN + 2];
    list_offsets(depth_axes(m->layout), m->first_depth, depth, along);
    list_offsets(across_axes(m->layout), m->first, m->count, offsets);
    const struct stretch across = stretch_of(across_axes(m->layout), m->first, m->count, runs, offsets);
    int is_ready = m->layout[0] != FLOAT16;
    for (i64 i = 0; i < across.run_count; i++) is_ready &= runs[i].length % VECTOR_LANES == 0;
    const i64 filled = (m->count + VECTOR_LANES - 1) / VECTOR_LANES;
    for (i64 v = 0; v < filled; v++) starts[v] = (is_ready ? offsets[v * VECTOR_LANES] : v * VECTOR_LANES) * bytes;

    char staged[TOGETHER][padded * bytes];
    struct sizes sizes[vectors];
    VECTOR factors[vectors];
    word *places[vectors];
    __builtin_memset(sizes, 0, sizeof sizes);
    for (int pass = 0; pass < 2; pass++) {
        for (i64 k = 0; k < depth; k += TOGETHER) {
            const char *rows[TOGETHER], *next[TOGETHER];
            /* Past the end, the last elements are measured again, and then multiplied by zero. */
            UNROLLED for (int i = 0; i < TOGETHER; i++) {
                const i64 start = along[least(k + i, depth - 1)];
                if (!is_ready) stage(m, start, &across, staged[i], padded);
                rows[i] = is_ready ? (const char *)m->from + start * bytes : staged[i];
                next[i] = (const char *)m->from + along[least(k + i + 2 * TOGETHER, depth - 1)] * bytes;
            }
#define PAIR_AT(i) (struct pair){vector_at(rows[i] + starts[v], bytes), vector_at(rows[(i) + 1] + starts[v], bytes)}
            if (pass == 0) {
                for (i64 v = 0; v < filled; v++) {
                    struct sizes own = sizes[v];
                    if (v * VECTOR_LANES * bytes % 64 == 0)
                        UNROLLED for (int i = 0; i < TOGETHER; i++) __builtin_prefetch(next[i] + starts[v], 0, 2);
                    UNROLLED for (int i = 0; i < TOGETHER; i += 2) include(&own, PAIR_AT(i));
                    sizes[v] = own;
                }
            } else {
                const integers has_second = (integers){0} - (k + 1 < depth), has_last = (integers){0} - (k + 3 < depth);
                for (i64 v = 0; v < filled; v++) {
                    word *place = places[v] + k / 2 * step_stride;
                    const VECTOR factor = factors[v];
                    *(words *)place = round_pair(PAIR_AT(0), factor, (VECTOR)((integers)factor & has_second));
                    place += step_stride;
                    *(words *)place = round_pair(PAIR_AT(2), factor, (VECTOR)((integers)factor & has_last));
                }
                for (i64 v = filled; v < vectors; v++)
                    UNROLLED for (int i = 0; i < 2; i++) *(words *)(places[v] + (k / 2 + i) * step_stride) = (words){0};
            }
        }
        for (i64 v = 0; v < vectors && pass == 0; v++) {
            factors[v] = choose_scales(sizes + v, depth, to, v * VECTOR_LANES);
            places[v] = to->words + place_of(to, v * VECTOR_LANES, 1);
        }
    }
}

INLINE int is_read_along(const i64 *layout) { return has_runs(depth_axes(layout)) || !has_runs(across_axes(layout)); }

/* Rounds the lines, and adds lines of zeros up to `padded`, which is a multiple of VECTOR_LANES. */
ROUTINE void round_lines(const struct lines *m, i64 padded, const struct rounded *to) {
    const int is_bfloat16 = m->layout[0] == BFLOAT16;
    if (is_read_along(m->layout) && is_bfloat16) round_along(m, 2, padded, to);
    else if (is_read_along(m->layout)) round_along(m, 4, padded, to);
    else if (is_bfloat16) round_across(m, 2, padded, to);
    else round_across(m, 4, padded, to);
}

/* Writes what rounding has left of `padded` lines, in RESIDUAL_UNITS and laid out as their words are. */
ROUTINE void find_residuals(const struct lines *m, i64 padded, const struct rounded *rounded, word *residuals) {
    i64 across[m->count], along[m->depth];
    list_offsets(across_axes(m->layout), m->first, m->count, across);
    list_offsets(depth_axes(m->layout), m->first_depth, m->depth, along);
    for (i64 i = 0; i < padded; i++) {
        const f32 scale = rounded->scales[i], factor = i < m->count && scale > 0 ? 1 / scale : 0;
        for (i64 k = 0; k < rounded_up(m->depth, 2); k++) {
            const i64 at = 2 * (i * rounded->line_stride + k / 2 * rounded->step_stride) + k % 2;
            f32 rest = 0;
            if (factor != 0 && k < m->depth) {
                const f32 exact = element_at(m->layout[0], m->from, across[i] + along[k]) * factor;
                rest = exact - ((const i16 *)rounded->words)[at];
            }
            ((i16 *)residuals)[at] = (i16)bits_of(rest * RESIDUAL_UNITS + ROUNDER);
        }
    }
}
