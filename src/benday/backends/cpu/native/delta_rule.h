/* The gated delta rule and its gradient for one head, as ops/layers/delta_rule.py defines and names them.
 *
 * A chunk's operands are widened into scratch memory, where the matmul core multiplies them. The gradient first runs
 * forward to find the state before each chunk, and then takes the chunks from the last to the first. */

#define DELTA_CHUNK 64
#define DELTA_LANES 32 /* each row in scratch memory has room for a multiple of so many floats */
#define DELTA_ROUTINE static __attribute__((noinline, unused))
#define EACH_FLOAT(j, count) _Pragma("omp simd") for (i64 j = 0; j < (count); j++)
/* A decay below this is zero, which keeps denormal floats out of the products. */
#define LEAST_DECAY 1e-20f

/* The operands, in the order of ../delta_rule.py. */
enum {
    DELTA_QUERIES, DELTA_KEYS, DELTA_VALUES, DELTA_LOG_DECAYS, DELTA_BETAS, DELTA_FIRST_STATE, DELTA_GRADIENT,
    DELTA_RESULT, DELTA_LAST_STATE, DELTA_BY_QUERIES, DELTA_BY_KEYS, DELTA_BY_VALUES, DELTA_BY_LOG_DECAYS,
    DELTA_BY_BETAS, DELTA_ROLES
};

struct delta_rule {
    i64 length, heads, depth, width; /* queries and keys are `depth` wide, and values `width` */
    /* An absent role's operand is -1. `group` of the values' heads read each of its heads. A row is a token's, or one
     * of a state's. */
    struct { i64 operand, format, group, batch_stride, head_stride, row_stride, column_stride; } roles[DELTA_ROLES];
};

struct tile { f32 *start; i64 rows, columns, row_stride, column_stride; };

/* One head's work. Its tiles have as many rows as the present chunk has tokens, or as the keys have features. */
struct delta_head {
    const struct delta_rule *op;
    char *starts[DELTA_ROLES];
    struct core_f32 core;
    f32 *unused_scratch, *packed_left, *packed_right;
    struct tile right; /* the operand that is packed */
    i64 first, tokens;
    f32 betas[DELTA_CHUNK], from_start[DELTA_CHUNK], to_end[DELTA_CHUNK], across;
    struct tile queries, keys, between, overlaps, scores, errors, updates, spare_keys, spare_values;
};

INLINE f32 *row_of(struct tile t, i64 row) { return t.start + row * t.row_stride; }
INLINE i64 whole_lanes(i64 count) { return (count + DELTA_LANES - 1) / DELTA_LANES * DELTA_LANES; }

INLINE struct tile flipped(struct tile t) {
    return (struct tile){t.start, t.columns, t.rows, t.column_stride, t.row_stride};
}

/* Takes a tile from scratch memory, with room for whole register tiles. Its stride spreads it over the cache's sets. */
INLINE struct tile new_tile(struct delta_head *h, i64 rows, i64 columns) {
    const struct tile t = {h->unused_scratch, rows, columns, whole_lanes(columns) + DELTA_LANES / 2, 1};
    h->unused_scratch += (rows + 23) / 24 * 24 * t.row_stride;
    return t;
}

INLINE void clear_tile(struct tile t) { __builtin_memset(t.start, 0, t.rows * t.row_stride * sizeof(f32)); }

/* Reads an operand's rows from `first` on. */
DELTA_ROUTINE void load_tile(const struct delta_head *h, int role, i64 first, struct tile to) {
    const i64 format = h->op->roles[role].format, step = h->op->roles[role].column_stride;
    for (i64 i = 0; i < to.rows; i++) {
        const i64 at = (first + i) * h->op->roles[role].row_stride;
        const f32 *wide = (const f32 *)h->starts[role] + at;
        const u16 *narrow = (const u16 *)h->starts[role] + at;
        f32 *row = row_of(to, i);
        if (format == AS_COMPUTED && step == 1) EACH_FLOAT(j, to.columns) row[j] = wide[j];
        else if (format == BFLOAT16 && step == 1) EACH_FLOAT(j, to.columns) row[j] = from_bf16(narrow[j]);
        else for (i64 j = 0; j < to.columns; j++)
            row[j] = format == AS_COMPUTED ? wide[j * step]
                     : format == BFLOAT16  ? from_bf16(narrow[j * step])
                                           : from_f16(narrow[j * step]);
    }
}

DELTA_ROUTINE void store_tile(const struct delta_head *h, int role, i64 first, struct tile from) {
    const i64 format = h->op->roles[role].format, step = h->op->roles[role].column_stride;
    for (i64 i = 0; i < from.rows; i++) {
        const i64 at = (first + i) * h->op->roles[role].row_stride;
        f32 *wide = (f32 *)h->starts[role] + at;
        u16 *narrow = (u16 *)h->starts[role] + at;
        const f32 *row = row_of(from, i);
        if (format == AS_COMPUTED && step == 1) EACH_FLOAT(j, from.columns) wide[j] = row[j];
        else if (format == BFLOAT16 && step == 1) EACH_FLOAT(j, from.columns) narrow[j] = (u16)to_bf16(row[j]);
        else for (i64 j = 0; j < from.columns; j++) {
            if (format == AS_COMPUTED) wide[j * step] = row[j];
            else narrow[j * step] = (u16)(format == BFLOAT16 ? to_bf16(row[j]) : to_f16(row[j]));
        }
    }
}

/* A number for each of the chunk's tokens, as a tile of one column. */
INLINE struct tile per_token(const struct delta_head *h, f32 *numbers) {
    return (struct tile){numbers, h->tokens, 1, 1, 1};
}

#define TILE_LAYOUT(t) (const i64[]){AS_COMPUTED, 1, 1, (t).rows, (t).row_stride, (t).columns, (t).column_stride}

/* Makes a tile the right operand of the next products. */
DELTA_ROUTINE void pack_right(struct delta_head *h, struct tile right) {
    h->right = right;
    h->core.pack(right.start, TILE_LAYOUT(flipped(right)), right.columns, 0, right.rows, h->packed_right);
}

enum { OVERWRITING, ADDING };

DELTA_ROUTINE void times_right(const struct delta_head *h, struct tile left, int is_adding, struct tile result) {
    h->core.multiply(left.start, TILE_LAYOUT(left), 0, left.rows, 0, left.columns, h->packed_left, h->packed_right, 0,
                     0, h->right.rows, result.start, h->right.columns, result.row_stride, is_adding);
}

/* to[i] = sign * factors[i] * from[i], for each row i. */
DELTA_ROUTINE void scale_rows(struct tile from, f32 sign, const f32 *factors, struct tile to) {
    for (i64 i = 0; i < from.rows; i++) {
        const f32 *source = row_of(from, i), factor = sign * factors[i];
        f32 *target = row_of(to, i);
        EACH_FLOAT(j, from.columns) target[j] = source[j] * factor;
    }
}

DELTA_ROUTINE void scale_tile(struct tile from, f32 factor, struct tile to) {
    for (i64 i = 0; i < from.rows; i++) {
        const f32 *source = row_of(from, i);
        f32 *target = row_of(to, i);
        EACH_FLOAT(j, from.columns) target[j] = source[j] * factor;
    }
}

/* It sums in a fixed number of lanes, so that the result does not depend on the width of the vectors. */
DELTA_ROUTINE f32 dot_of(const f32 *x, const f32 *y, i64 count) {
    f32 lanes[16] = {0};
    i64 done = 0;
    for (; done + 16 <= count; done += 16) EACH_FLOAT(j, 16) lanes[j] = FMA(x[done + j], y[done + j], lanes[j]);
    for (i64 j = done; j < count; j++) lanes[j - done] = FMA(x[j], y[j], lanes[j - done]);
    EACH_FLOAT(j, 8) lanes[j] += lanes[j + 8];
    EACH_FLOAT(j, 4) lanes[j] += lanes[j + 4];
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
}

/* Solves a unit triangular system in place. `system` is the part off the diagonal, and `is_upper` says on which side.
 * Four rows at a time share each read of the rows that are solved already. */
DELTA_ROUTINE void solve_in_place(struct tile system, int is_upper, struct tile x) {
    const i64 last = x.rows - 1;
    if (is_upper) { /* from the last row to the first, it is a lower system */
        system.start += last * (system.row_stride + system.column_stride), x.start += last * x.row_stride;
        system.row_stride *= -1, system.column_stride *= -1, x.row_stride *= -1;
    }
    for (i64 column = 0; column < x.columns; column += DELTA_LANES)
        for (i64 i = 0; i <= last; i += 4) {
            const f32 *factors[4];
            f32 sums[4][DELTA_LANES];
            _Pragma("GCC unroll 4") for (int r = 0; r < 4; r++) {
                const i64 row = i + r < last ? i + r : last;
                factors[r] = row_of(system, row);
                EACH_FLOAT(j, DELTA_LANES) sums[r][j] = row_of(x, row)[column + j];
            }
            for (i64 earlier = 0; earlier < i; earlier++) {
                const f32 *solved = row_of(x, earlier) + column;
                _Pragma("GCC unroll 4") for (int r = 0; r < 4; r++) {
                    const f32 factor = -factors[r][earlier * system.column_stride];
                    EACH_FLOAT(j, DELTA_LANES) sums[r][j] = FMA(factor, solved[j], sums[r][j]);
                }
            }
            _Pragma("GCC unroll 4") for (int r = 0; r < 4; r++) {
                if (i + r > last) break;
                _Pragma("GCC unroll 4") for (int earlier = 0; earlier < r; earlier++) {
                    const f32 factor = -factors[r][(i + earlier) * system.column_stride];
                    EACH_FLOAT(j, DELTA_LANES) sums[r][j] = FMA(factor, sums[earlier][j], sums[r][j]);
                }
                EACH_FLOAT(j, DELTA_LANES) row_of(x, i + r)[column + j] = sums[r][j];
            }
        }
}

INLINE f32 flushed(f32 decay) { return choose(decay < LEAST_DECAY, 0, decay); }

/* Finds D, a and e as running products. */
DELTA_ROUTINE void find_decays(struct delta_head *h) {
    f32 decays[DELTA_CHUNK], *row = h->between.start;
    load_tile(h, DELTA_LOG_DECAYS, h->first, per_token(h, decays));
    EACH_FLOAT(i, h->tokens) decays[i] = flushed(exp_of_negative_f32(decays[i]));
    EACH_FLOAT(j, DELTA_CHUNK) h->to_end[j] = 0;
    h->across = 1;
    for (i64 i = 0; i < h->tokens; i++, row += h->between.row_stride) {
        h->from_start[i] = h->across = flushed(h->across * decays[i]);
        EACH_FLOAT(j, DELTA_CHUNK) row[j] = h->to_end[j] = choose((i32)j == (i32)i, 1, flushed(h->to_end[j] * decays[i]));
    }
}

/* to = from * D, on the diagonal and below it, and zero above. */
DELTA_ROUTINE void apply_decays(const struct delta_head *h, struct tile from, struct tile to) {
    for (i64 i = 0; i < h->tokens; i++) {
        const f32 *source = row_of(from, i), *decays = row_of(h->between, i);
        f32 *target = row_of(to, i);
        EACH_FLOAT(j, h->tokens) target[j] = source[j] * decays[j];
    }
}

INLINE void clear_diagonal(struct tile t) {
    for (i64 i = 0; i < t.rows; i++) row_of(t, i)[i] = 0;
}

/* Begins the chunk at the token `first`: its decays, N and E, P if it `reads` the state, and U. `state` stays packed,
 * and `system` becomes beta * N. */
DELTA_ROUTINE void begin_chunk(struct delta_head *h, i64 first, struct tile state, int reads, struct tile system) {
    const i64 left = h->op->length - first, tokens = left < DELTA_CHUNK ? left : DELTA_CHUNK;
    h->first = first, h->tokens = system.rows = system.columns = tokens;
    h->queries.rows = h->keys.rows = h->errors.rows = h->updates.rows = tokens;
    h->spare_keys.rows = h->spare_values.rows = tokens;
    h->overlaps.rows = h->overlaps.columns = h->scores.rows = h->scores.columns = tokens;
    load_tile(h, DELTA_KEYS, first, h->keys);
    load_tile(h, DELTA_VALUES, first, h->spare_values);
    load_tile(h, DELTA_BETAS, first, per_token(h, h->betas));
    find_decays(h);

    pack_right(h, flipped(h->keys));
    times_right(h, h->keys, OVERWRITING, h->overlaps);
    apply_decays(h, h->overlaps, h->overlaps);
    clear_diagonal(h->overlaps);
    if (reads) {
        load_tile(h, DELTA_QUERIES, first, h->queries);
        times_right(h, h->queries, OVERWRITING, h->scores);
        apply_decays(h, h->scores, h->scores);
    }
    pack_right(h, state);
    times_right(h, h->keys, OVERWRITING, h->errors);
    for (i64 i = 0; i < tokens; i++) {
        const f32 *values = row_of(h->spare_values, i), decay = h->from_start[i], beta = h->betas[i];
        f32 *errors = row_of(h->errors, i), *updates = row_of(h->updates, i);
        EACH_FLOAT(j, h->errors.columns) updates[j] = beta * (errors[j] = values[j] - decay * errors[j]);
    }
    scale_rows(h->overlaps, 1, h->betas, system);
    solve_in_place(system, 0, h->updates);
}

/* Finds the state after the chunk, and leaves U packed. `next` may be the same tile as `state`. */
DELTA_ROUTINE void advance_state(struct delta_head *h, struct tile state, struct tile next) {
    scale_tile(state, h->across, next);
    scale_rows(h->keys, 1, h->to_end, h->spare_keys);
    pack_right(h, h->updates);
    times_right(h, flipped(h->spare_keys), ADDING, next);
}

INLINE void run_forward(struct delta_head *h) {
    const struct tile system = new_tile(h, DELTA_CHUNK, DELTA_CHUNK), state = new_tile(h, h->op->depth, h->op->width);
    clear_tile(state);
    if (h->starts[DELTA_FIRST_STATE]) load_tile(h, DELTA_FIRST_STATE, 0, state);
    for (i64 first = 0; first < h->op->length; first += DELTA_CHUNK) {
        begin_chunk(h, first, state, 1, system);
        const struct tile results = h->spare_values;
        times_right(h, h->queries, OVERWRITING, results);
        scale_rows(results, 1, h->from_start, results);
        advance_state(h, state, state);
        times_right(h, h->scores, ADDING, results);
        store_tile(h, DELTA_RESULT, first, results);
    }
    if (h->starts[DELTA_LAST_STATE]) store_tile(h, DELTA_LAST_STATE, 0, state);
}

/* The further tiles of the gradient. `by_next` is the gradient of the state after the chunk. */
struct delta_gradients { struct tile gradient, solved, by_queries, by_keys, system, by_scores, by_system, by_next; };

/* Stores the gradients of the betas and the log decays. `of_reads` has each token's terms of a, and `of_writes` its
 * terms of e. `of_across` is that of a[-1]. */
DELTA_ROUTINE void store_by_scalars(const struct delta_head *h, const struct delta_gradients *g, const f32 *of_reads,
                                    const f32 *of_writes, f32 of_across) {
    f32 by_betas[DELTA_CHUNK], by_log_decays[DELTA_CHUNK], spanning[DELTA_CHUNK], ones[DELTA_CHUNK], from_here_on = 0;
    EACH_FLOAT(j, DELTA_CHUNK) spanning[j] = j < h->tokens ? of_writes[j] : 0, ones[j] = 1;
    for (i64 i = h->tokens - 1; i >= 0; i--) {
        const f32 *by_scores = row_of(g->by_scores, i), *scores = row_of(h->scores, i), beta = h->betas[i];
        const f32 *by_system = row_of(g->by_system, i), *overlaps = row_of(h->overlaps, i);
        by_betas[i] = dot_of(row_of(g->solved, i), row_of(h->errors, i), h->op->width) - dot_of(by_system, overlaps, i);
        EACH_FLOAT(j, i) spanning[j] += by_scores[j] * scores[j] - beta * by_system[j] * overlaps[j];
        from_here_on += of_reads[i];
        by_log_decays[i] = dot_of(spanning, ones, i) + from_here_on + of_across;
    }
    store_tile(h, DELTA_BY_BETAS, h->first, per_token(h, by_betas));
    store_tile(h, DELTA_BY_LOG_DECAYS, h->first, per_token(h, by_log_decays));
}

/* Stores the gradients of a chunk that has begun, and turns `by_next` into the gradient of `state`. `by_system` has
 * the opposite sign to that in Python. */
DELTA_ROUTINE void differentiate_chunk(struct delta_head *h, struct delta_gradients g, struct tile state) {
    const i64 tokens = h->tokens, depth = h->op->depth;
    g.gradient.rows = g.solved.rows = g.by_queries.rows = g.by_keys.rows = tokens;
    g.system.rows = g.system.columns = g.by_scores.rows = g.by_scores.columns = tokens;
    g.by_system.rows = g.by_system.columns = tokens;
    const struct tile by_values = h->spare_values;
    load_tile(h, DELTA_GRADIENT, h->first, g.gradient);

    /* The gradient of U, and from that the gradients of beta * E and of the values. */
    pack_right(h, g.by_next);
    times_right(h, h->keys, OVERWRITING, g.solved);
    scale_rows(g.solved, 1, h->to_end, g.solved);
    pack_right(h, g.gradient);
    times_right(h, flipped(h->scores), ADDING, g.solved);
    solve_in_place(flipped(g.system), 1, g.solved);
    scale_rows(g.solved, 1, h->betas, by_values);
    store_tile(h, DELTA_BY_VALUES, h->first, by_values);
    pack_right(h, flipped(h->updates));
    times_right(h, g.gradient, OVERWRITING, g.by_scores);
    times_right(h, g.solved, OVERWRITING, g.by_system);

    /* What reaches the queries and keys through the state that they read, and through the one that the keys write. */
    f32 of_reads[DELTA_CHUNK] = {0}, of_writes[DELTA_CHUNK] = {0}, of_across = 0;
    scale_rows(g.gradient, 1, h->from_start, g.gradient);
    scale_rows(by_values, -1, h->from_start, by_values);
    pack_right(h, flipped(state));
    times_right(h, g.gradient, OVERWRITING, g.by_queries);
    times_right(h, by_values, OVERWRITING, g.by_keys);
    pack_right(h, flipped(g.by_next));
    times_right(h, h->updates, OVERWRITING, h->spare_keys);
    for (i64 i = 0; i < tokens; i++) {
        const f32 *keys = row_of(h->keys, i), *writing = row_of(h->spare_keys, i), decay = h->to_end[i];
        f32 *by_keys = row_of(g.by_keys, i);
        of_reads[i] = dot_of(row_of(g.by_queries, i), row_of(h->queries, i), depth) + dot_of(by_keys, keys, depth);
        of_writes[i] = decay * dot_of(writing, keys, depth);
        EACH_FLOAT(j, depth) by_keys[j] += decay * writing[j];
    }
    for (i64 i = 0; i < depth; i++) of_across += dot_of(row_of(state, i), row_of(g.by_next, i), h->op->width);
    store_by_scalars(h, &g, of_reads, of_writes, h->across * of_across);

    /* What reaches them through their products with each other. */
    apply_decays(h, g.by_scores, g.by_scores);
    apply_decays(h, g.by_system, g.by_system);
    scale_rows(g.by_system, -1, h->betas, g.by_system);
    clear_diagonal(g.by_system);
    for (i64 i = 0; i < tokens; i++)
        for (i64 j = 0; j < i; j++) row_of(g.by_system, j)[i] = row_of(g.by_system, i)[j];
    pack_right(h, h->keys);
    times_right(h, g.by_scores, ADDING, g.by_queries);
    times_right(h, g.by_system, ADDING, g.by_keys);
    pack_right(h, h->queries);
    times_right(h, flipped(g.by_scores), ADDING, g.by_keys);
    store_tile(h, DELTA_BY_QUERIES, h->first, g.by_queries);
    store_tile(h, DELTA_BY_KEYS, h->first, g.by_keys);

    if (!h->first) return;
    scale_tile(g.by_next, h->across, g.by_next);
    pack_right(h, g.gradient);
    times_right(h, flipped(h->queries), ADDING, g.by_next);
    pack_right(h, by_values);
    times_right(h, flipped(h->keys), ADDING, g.by_next);
}

INLINE void run_backward(struct delta_head *h) {
    const i64 depth = h->op->depth, width = h->op->width, last = (h->op->length - 1) / DELTA_CHUNK * DELTA_CHUNK;
    struct delta_gradients g;
    g.gradient = new_tile(h, DELTA_CHUNK, width), g.solved = new_tile(h, DELTA_CHUNK, width);
    g.by_queries = new_tile(h, DELTA_CHUNK, depth), g.by_keys = new_tile(h, DELTA_CHUNK, depth);
    g.system = new_tile(h, DELTA_CHUNK, DELTA_CHUNK), g.by_scores = new_tile(h, DELTA_CHUNK, DELTA_CHUNK);
    g.by_system = new_tile(h, DELTA_CHUNK, DELTA_CHUNK), g.by_next = new_tile(h, depth, width);
    struct tile state = new_tile(h, depth, width); /* each chunk's follows that of the one before it */
    const i64 state_floats = h->unused_scratch - state.start;
    clear_tile(state), clear_tile(g.by_next);
    for (i64 first = 0; first < last; first += DELTA_CHUNK) {
        const struct tile next = new_tile(h, depth, width);
        begin_chunk(h, first, state, 0, g.system);
        advance_state(h, state, next);
        state = next;
    }
    for (i64 first = last; first >= 0; first -= DELTA_CHUNK, state.start -= state_floats) {
        begin_chunk(h, first, state, 1, g.system);
        differentiate_chunk(h, g, state);
    }
}

/* Does the head whose number in the batch is `task`. ../delta_rule.py counts the scratch memory that this takes. */
DELTA_ROUTINE void gated_delta_rule(char *const *operands, const struct delta_rule *op, i64 task, char *scratch,
                                    struct core_f32 core) {
    struct delta_head h = {.op = op, .core = core, .unused_scratch = (f32 *)scratch};
    for (int role = 0; role < DELTA_ROLES; role++) {
        if (op->roles[role].operand < 0) continue;
        const i64 head = task % op->heads / op->roles[role].group, bytes = op->roles[role].format ? 2 : 4;
        const i64 offset = task / op->heads * op->roles[role].batch_stride + head * op->roles[role].head_stride;
        h.starts[role] = operands[op->roles[role].operand] + offset * bytes;
    }
    const i64 longest = op->depth > op->width ? op->depth : op->width;
    const i64 side = longest > DELTA_CHUNK ? longest : DELTA_CHUNK;
    h.packed_left = new_tile(&h, side, side).start, h.packed_right = new_tile(&h, side, side).start;
    h.queries = new_tile(&h, DELTA_CHUNK, op->depth), h.keys = new_tile(&h, DELTA_CHUNK, op->depth);
    h.spare_keys = new_tile(&h, DELTA_CHUNK, op->depth), h.spare_values = new_tile(&h, DELTA_CHUNK, op->width);
    h.errors = new_tile(&h, DELTA_CHUNK, op->width), h.updates = new_tile(&h, DELTA_CHUNK, op->width);
    h.between = new_tile(&h, DELTA_CHUNK, DELTA_CHUNK), h.overlaps = new_tile(&h, DELTA_CHUNK, DELTA_CHUNK);
    h.scores = new_tile(&h, DELTA_CHUNK, DELTA_CHUNK);
    if (h.starts[DELTA_GRADIENT]) run_backward(&h);
    else run_forward(&h);
}
