/* Causal attention of a few new tokens to the filled part of a KV cache, as ops/layers/kv_cache.py lays that out.
 *
 * Keys lie in panels of KEY_PANEL slots, so that both products are sums of multiples of vectors and none sums across
 * lanes. The queries that share a head of keys are taken QUERY_TILE at a time, and share its reads. A query's result
 * does not depend on which others are in its tile. */
#include "lanes.h"

#define KEY_PANEL 16
#define QUERY_TILE 4
#define MOST_SUM_VECTORS 4
/* So many slots stay in the nearest cache while their features are taken a few vectors at a time. */
#define VALUE_BLOCK 32

/* ../cached_attention.py fills this in. Strides count elements, and are for the batch, the head, the token and the last
 * axis. */
struct cached_attention {
    i64 key_heads, group, tokens, depth, width, capacity, window;
    i64 parts, queries_per_part; /* of the queries of one head of keys */
    i64 scale_bits, cap_bits; /* of floats. A soft cap of zero is none */
    i64 query_strides[4], result_strides[4], bias_strides[4];
    i64 score_stride, sum_stride; /* between a tile's rows in scratch memory */
};

/* One head of one row of the cache. The scales are null if it holds floats. */
struct cached_head {
    const void *keys, *values;
    const f32 *key_scales, *value_scales;
};

/* What is prefetched while a tile of queries is worked on: the rest of its keys, its values, and the first keys of the
 * next head. Nothing beyond the filled slots is fetched. */
struct prefetching {
    const char *at, *end;
    const char *const *further; /* the start and the end of each later span, and then null */
};

INLINE void prefetch_onward(struct prefetching *ahead, const int bytes) {
    if (ahead->at < ahead->end) {
        FOR_EACH(line, (bytes + 63) / 64) __builtin_prefetch(ahead->at + 64 * line, 0, 2);
        ahead->at += bytes;
    } else if (*ahead->further) {
        *ahead = (struct prefetching){ahead->further[0], ahead->further[1], ahead->further + 2};
    }
}

/* sums[query][lanes of vector] += factors[query][k] * matrix[starts[vector] + k * stride], for k below `steps`. */
INLINE void add_multiples(const int is_int16, const int queries, const int vectors, const f32 *factors,
                          i64 factor_stride, const void *matrix, const i64 *starts, i64 stride, i64 steps, f32 *sums,
                          i64 sum_stride, struct prefetching *ahead) {
    const int size = is_int16 ? sizeof(i16) : sizeof(f32);
    float_lanes tile[QUERY_TILE][MOST_SUM_VECTORS];
    FOR_EACH(query, queries) FOR_EACH(v, vectors) tile[query][v] = ((float_lanes *)(sums + query * sum_stride))[v];
    const char *line = matrix;
    struct prefetching own_ahead = *ahead; /* in registers */
    for (i64 k = 0; k < steps; k++, line += stride * size) {
        prefetch_onward(&own_ahead, vectors * LANE_COUNT * size);
        FOR_EACH(v, vectors) {
            const char *from = line + starts[v] * size;
            const float_lanes stored = is_int16 ? load_shorts_as_floats((const i16 *)from) : *(const float_lanes *)from;
            FOR_EACH(query, queries)
                tile[query][v] =
                    multiply_add_lanes(stored, in_all_lanes(factors[query * factor_stride + k]), tile[query][v]);
        }
    }
    *ahead = own_ahead;
    FOR_EACH(query, queries) FOR_EACH(v, vectors) ((float_lanes *)(sums + query * sum_stride))[v] = tile[query][v];
}

/* Sixteen registers hold eight sums beside the operands. */
#define SUM_VECTORS(queries) ((queries) > 2 && LANE_COUNT == 8 ? 2 : MOST_SUM_VECTORS)

/* scores[query][slot] = query . key, from `first` to `end` and on to whole vectors. Both are multiples of KEY_PANEL. */
INLINE void score_keys(const int is_int16, const int queries, const struct cached_attention *op, const f32 *own_queries,
                       const void *keys, i64 first, i64 end, f32 *scores, struct prefetching *ahead) {
    const int vectors = SUM_VECTORS(queries);
    for (i64 slot = first; slot < end; slot += vectors * LANE_COUNT) {
        i64 starts[MOST_SUM_VECTORS];
        FOR_EACH(v, vectors) {
            const i64 own = smaller_of(slot + v * LANE_COUNT, end - LANE_COUNT);
            starts[v] = (own - own % KEY_PANEL) * op->depth + own % KEY_PANEL;
            FOR_EACH(query, queries) ((float_lanes *)(scores + query * op->score_stride + slot))[v] = (float_lanes){0};
        }
        add_multiples(is_int16, queries, vectors, own_queries, op->depth, keys, starts, KEY_PANEL, op->depth,
                      scores + slot, op->score_stride, ahead);
    }
}

/* sums[query][feature] += weights[query][slot] * values[slot][feature], from `first` to `end`. */
INLINE void mix_values(const int is_int16, const int queries, const struct cached_attention *op, const f32 *weights,
                       const void *values, i64 first, i64 end, f32 *sums, struct prefetching *ahead) {
    const int vectors = SUM_VECTORS(queries);
    const i64 width = op->width, in_vectors = width - width % LANE_COUNT;
    for (i64 slot = first; slot < end; slot += VALUE_BLOCK)
        for (i64 feature = 0; feature < in_vectors; feature += vectors * LANE_COUNT) {
            i64 starts[MOST_SUM_VECTORS];
            FOR_EACH(v, vectors)
                starts[v] = slot * width + smaller_of(feature + v * LANE_COUNT, in_vectors - LANE_COUNT);
            add_multiples(is_int16, queries, vectors, weights + slot, op->score_stride, values, starts, width,
                          smaller_of(VALUE_BLOCK, end - slot), sums + feature, op->sum_stride, ahead);
        }
    for (i64 feature = in_vectors; feature < width; feature++)
        for (int query = 0; query < queries; query++) {
            f32 sum = 0;
            for (i64 slot = first, at = first * width + feature; slot < end; slot++, at += width)
                sum += weights[query * op->score_stride + slot] *
                       (is_int16 ? ((const i16 *)values)[at] : ((const f32 *)values)[at]);
            sums[query * op->sum_stride + feature] = sum;
        }
}

/* Turns one query's scores into the factors of the values, and returns the sum that divides the result. The query sees
 * the slots from `first` to `end`. The others from `tile_first` to `tile_end` get zero. */
SHARED_ROUTINE f32 weigh_scores(f32 *scores, f32 scale, f32 cap, struct cached_head head, const f32 *bias,
                                i64 bias_stride, i64 first, i64 end, i64 tile_first, i64 tile_end) {
#define EACH_SEEN_SLOT _Pragma("omp simd") for (i64 slot = first; slot < end; slot++)
    if (head.key_scales) {
        EACH_SEEN_SLOT scores[slot] *= head.key_scales[slot] * scale;
    } else {
        EACH_SEEN_SLOT scores[slot] *= scale;
    }
    if (cap != 0) {
        EACH_SEEN_SLOT scores[slot] = cap * tanh_f32(scores[slot] / cap);
    }
    if (bias)
        for (i64 slot = first; slot < end; slot++) scores[slot] += bias[slot * bias_stride];
    for (i64 slot = tile_first; slot < first; slot++) scores[slot] = -__builtin_inff();
    for (i64 slot = end; slot < tile_end; slot++) scores[slot] = -__builtin_inff();

    float_lanes *const vectors = (float_lanes *)(scores + tile_first);
    const i64 count = (tile_end - tile_first) / LANE_COUNT;
    float_lanes tops = vectors[0], sums = {0};
    for (i64 v = 1; v < count; v++)
        tops = (float_lanes)choose_lanes(vectors[v] > tops, (word_lanes)vectors[v], (word_lanes)tops);
    f32 top = tops[0], sum = 0;
    FOR_EACH(lane, LANE_COUNT) top = tops[lane] > top ? tops[lane] : top;
#pragma omp simd
    for (i64 slot = tile_first; slot < tile_end; slot++) scores[slot] = exp_f32(scores[slot] - top);
    for (i64 v = 0; v < count; v++) sums += vectors[v];
    FOR_EACH(lane, LANE_COUNT) sum += sums[lane];
    if (head.value_scales) {
        EACH_SEEN_SLOT scores[slot] *= head.value_scales[slot];
    }
    return sum;
#undef EACH_SEEN_SLOT
}

INLINE i64 query_offset(const i64 *strides, i64 batch, i64 head, i64 token) {
    return batch * strides[0] + head * strides[1] + token * strides[2];
}

INLINE i64 first_seen_slot(const struct cached_attention *op, i64 own) {
    return own > op->window ? own - op->window : 0;
}

/* Does one part of the queries of one head of keys, in one entry of the batch. Those are numbered by token, and then
 * by head. `slots` is [batch, tokens]. */
INLINE void attend_to_cache(const int is_int16, const struct cached_attention *op, i64 unit, const f32 *queries,
                            struct cached_head cache, const i64 *rows, const i64 *slots, const f32 *bias, f32 *result,
                            f32 *scratch) {
    const i64 part = unit % op->parts, key_head = unit / op->parts % op->key_heads,
              batch = unit / op->parts / op->key_heads;
    const i64 head_start = (rows[batch] * op->key_heads + key_head) * op->capacity,
              size = is_int16 ? sizeof(i16) : sizeof(f32);
    const struct cached_head head = {(const char *)cache.keys + head_start * op->depth * size,
                                     (const char *)cache.values + head_start * op->width * size,
                                     is_int16 ? cache.key_scales + head_start : 0,
                                     is_int16 ? cache.value_scales + head_start : 0};
    f32 *const scores = scratch, *const sums = scores + QUERY_TILE * op->score_stride;
    f32 *const own_queries = sums + QUERY_TILE * op->sum_stride;
    const f32 scale = float_of((u32)op->scale_bits), cap = float_of((u32)op->cap_bits);

    const i64 end_query = smaller_of((part + 1) * op->queries_per_part, op->tokens * op->group);
    for (i64 first_query = part * op->queries_per_part; first_query < end_query; first_query += QUERY_TILE) {
        const i64 count = smaller_of(QUERY_TILE, end_query - first_query), padded = count > 2 ? QUERY_TILE : 2;
        i64 heads[QUERY_TILE], tokens[QUERY_TILE], own_slots[QUERY_TILE], earliest = op->capacity, latest = 0;
        for (i64 query = 0; query < padded; query++) { /* a tile is filled up with copies of its last query */
            const i64 number = first_query + smaller_of(query, count - 1);
            tokens[query] = number / op->group, heads[query] = key_head * op->group + number % op->group;
            const i64 own = own_slots[query] = slots[batch * op->tokens + tokens[query]];
            earliest = smaller_of(earliest, own), latest = own > latest ? own : latest;
            const f32 *from = queries + query_offset(op->query_strides, batch, heads[query], tokens[query]);
            f32 *const to = own_queries + query * op->depth;
            if (op->query_strides[3] == 1) __builtin_memcpy(to, from, op->depth * sizeof(f32));
            else for (i64 k = 0; k < op->depth; k++) to[k] = from[k * op->query_strides[3]];
        }
        const i64 first = first_seen_slot(op, earliest), end = latest + 1;
        const i64 tile_first = first - first % KEY_PANEL, tile_end = (end + KEY_PANEL - 1) / KEY_PANEL * KEY_PANEL;
        const i64 key_bytes = op->depth * size, value_bytes = op->width * size;
        const i64 lead_end = smaller_of(tile_first + MOST_SUM_VECTORS * LANE_COUNT, tile_end); /* of the first pass */
        const char *const keys = head.keys, *const values = head.values,
                          *const next_keys = keys + op->capacity * key_bytes;
        const char *const spans[] = {values + first * value_bytes, values + end * value_bytes,
                                     next_keys + tile_first * key_bytes, next_keys + lead_end * key_bytes, 0};
        struct prefetching ahead = {keys + lead_end * key_bytes, keys + tile_end * key_bytes, spans};

        if (padded == 2) score_keys(is_int16, 2, op, own_queries, head.keys, tile_first, tile_end, scores, &ahead);
        else score_keys(is_int16, QUERY_TILE, op, own_queries, head.keys, tile_first, tile_end, scores, &ahead);
        f32 totals[QUERY_TILE];
        for (i64 query = 0; query < padded; query++) {
            const f32 *own_bias = bias ? bias + query_offset(op->bias_strides, batch, heads[query], tokens[query]) : 0;
            totals[query] =
                weigh_scores(scores + query * op->score_stride, scale, cap, head, own_bias, op->bias_strides[3],
                             first_seen_slot(op, own_slots[query]), own_slots[query] + 1, tile_first, tile_end);
        }
        __builtin_memset(sums, 0, padded * op->sum_stride * sizeof(f32));
        if (padded == 2) mix_values(is_int16, 2, op, scores, head.values, first, end, sums, &ahead);
        else mix_values(is_int16, QUERY_TILE, op, scores, head.values, first, end, sums, &ahead);
        for (i64 query = 0; query < count; query++) {
            f32 *to = result + query_offset(op->result_strides, batch, heads[query], tokens[query]);
            const f32 reciprocal = 1.0f / totals[query], *own_sums = sums + query * op->sum_stride;
            const i64 width = op->width, step = op->result_strides[3];
            if (step == 1) {
#pragma omp simd
                for (i64 k = 0; k < width; k++) to[k] = own_sums[k] * reciprocal;
            } else {
                for (i64 k = 0; k < width; k++) to[k * step] = own_sums[k] * reciprocal;
            }
        }
    }
}

#define CACHED_ATTENTION(type, is_int16)                                                                              \
    SHARED_ROUTINE void attend_to_cache_of_##type(const void *op, i64 unit, const f32 *queries, const void *keys,     \
                                                  const void *values, const i64 *rows, const i64 *slots,              \
                                                  const f32 *key_scales, const f32 *value_scales, const f32 *bias,    \
                                                  f32 *result, f32 *scratch) {                                        \
        const struct cached_head cache = {keys, values, key_scales, value_scales};                                    \
        attend_to_cache(is_int16, op, unit, queries, cache, rows, slots, bias, result, scratch);                      \
    }

CACHED_ATTENTION(i16, 1)
CACHED_ATTENTION(f32, 0)
