/* Attention and its gradient, as ops/layers/attention.py defines them. Scores exist a tile at a time.
 *
 * The gradient takes two launches, so that each sum has one owner: the first is by tiles of queries, and the second by
 * tiles of keys. Both read the softmax's statistics that the forward pass has kept. */

#include "tiles.cuh"

/* One head's share of an operand. */
template <class Stored> struct matrix {
    static constexpr bool IS_GIVEN = true;
    Stored *start;
    i64 row_stride, column_stride;

    INLINE Stored *address(int row, int column) const { return start + (row * row_stride + column * column_stride); }
    INLINE wide<Stored> get(int row, int column) const { return widen(*address(row, column)); }
    template <class T> INLINE void set(int row, int column, T x) const { *address(row, column) = convert<Stored>(x); }
};

struct absent {
    static constexpr bool IS_GIVEN = false;
    INLINE int get(int, int) const { return 0; }
    template <class T> INLINE void set(int, int, T) const {}
};

/* Queries and keys are `depth` wide, and values `width`. `number` counts the heads of the whole batch. */
struct form {
    i32 query_count, key_count, depth, width, least_ahead, most_ahead, zero_for_nan, parts, number;
    f64 scale, cap, dropout;
};

/* A key whose masks put it this far below its row's highest score has the weight zero, whatever its product is. */
constexpr f32 HOPELESS = 1e30f;

/* Loops that read masks are not written out whole, or their addresses would fill the registers. */
#define IN_FOURS _Pragma("unroll 4")

INLINE f32 exponential(f32 x) { return exp_f32(x); }
INLINE f64 exponential(f64 x) { return exp_f64(x); }
INLINE f32 squashed(f32 x) { return tanh_f32(x); }
INLINE f64 squashed(f64 x) { return tanh_f64(x); }

/* A Head is a `form` with a member for each role. Tiles of scores are TILE square and made of operands of type T, which
 * come CHUNK columns at a time, in runs of RUN. A block makes HELD chunks of each result. */
template <class T, int TILE, int CHUNK, int HELD, int RUN, class Head> struct attention {
    typedef wide<T> Wide;
    /* A team shares a row of the tile, and its members take the columns in turn. */
    static constexpr int TEAM = THREADS / TILE, EACH = TILE / TEAM;
    typedef Wide Row[EACH];
    template <bool BY_QUERY> using Sums = sums<T, TILE, CHUNK, BY_QUERY, false>;
    /* Of a query: its highest score, the reciprocal of its softmax's sum, and the mean of its weights' gradients. */
    struct statistics { Wide highest, share, mean; };
    /* A block's own rows, of the queries and the gradient or of the keys and values, stay while the others pass. With
     * wide types, there is room for only one tile of those. */
    static constexpr int OWN_TILES = sizeof(T) == 2 ? 2 : 1;
    struct memory {
        tile<T, TILE, CHUNK> staying[OWN_TILES], passing;
        tile<Wide, TILE, TILE> results; /* and, as a tile of T, the weights */
    };
    static_assert(sizeof(memory) <= SHARED_BYTES);

    const Head head;
    memory &at;
    const int first_column; /* of the results */
    const int row = threadIdx.x / TEAM, member = threadIdx.x % TEAM;
    int first_query = 0, first_key = 0;
    bool holds_own[2] = {};

    INLINE attention(const Head &head, char *shared, int group)
        : head(head), at(*(memory *)shared), first_column(group * HELD * CHUNK) {}

    static INLINE Wide lowest() { return -__builtin_inff(); }
    static INLINE Wide finite(Wide highest) { return highest == lowest() ? 0 : highest; }
    static INLINE int within(int rest, int limit) { return least(rest, limit); }
    static INLINE Wide team_sum(Wide x) { return over_team<TEAM, 1>(x, [](Wide a, Wide b) { return a + b; }, nullptr); }
    /* A select, so that a NaN which is not kept is gone. */
    static INLINE Wide scaled_or_zero(Wide x, Wide factor) { return factor != 0 ? x * factor : 0; }

    /* Past the end, these give the last one, so that masks can be read. */
    INLINE int query() const { return least(first_query + row, head.query_count - 1); }
    INLINE int key(int j) const { return least(first_key + j * TEAM + member, head.key_count - 1); }
    INLINE bool has_query() const { return first_query + row < head.query_count; }
    INLINE bool has_key(int j) const { return first_key + j * TEAM + member < head.key_count; }

    /* The positions from `start` up to `end`. */
    struct span { int start, end; };

    /* The whole block calls it, before it uses shared memory for anything else. */
    template <bool IS_LEAST> INLINE int over_block(int x) const {
        return over_team<THREADS, 1>(x, [](int a, int b) { return IS_LEAST ? least(a, b) : most(a, b); }, (char *)&at);
    }

    /* The segments, from `low` to `high`, that a query belongs to or that see a key. */
    struct segments { int low, high; };
    INLINE segments of_query(int i) const { return {head.query_segments.get(i, 0), head.query_segments.get(i, 0)}; }
    INLINE segments of_key(int i) const {
        const int first = head.key_segments.get(0, i);
        return {first, head.last_segments.IS_GIVEN ? head.last_segments.get(0, i) : first};
    }

    /* Otherwise the band is measured between indices, and so bounds the tiles. */
    INLINE bool has_positions() const { return head.query_positions.IS_GIVEN || head.key_positions.IS_GIVEN; }

    /* Leaves out the leading and trailing positions whose segments lie outside those of a tile on the other side. */
    template <class Own, class Other>
    INLINE span within_segments(span all, int tile_start, int count, Own own_segments, Other other_segments) const {
        const segments own = own_segments(least(tile_start + (int)threadIdx.x % TILE, count - 1));
        const int low = over_block<true>(own.low), high = over_block<false>(own.high);
        span found = {all.end, all.start};
        for (int position = all.start + threadIdx.x; position < all.end; position += THREADS) {
            const segments other = other_segments(position);
            if (low <= other.high && other.low <= high) found = {least(found.start, position), position + 1};
        }
        return {over_block<true>(found.start), over_block<false>(found.end)};
    }

    /* The keys that the band and the segments leave to the tile's queries. The scores' gradient needs all of them. */
    INLINE span visible_keys() const {
        span band = {0, head.key_count};
        if (head.by_scores.IS_GIVEN) return band;
        if (!has_positions())
            band = {most(first_query + head.least_ahead, 0), least(first_query + TILE + head.most_ahead, head.key_count)};
        if (!head.key_segments.IS_GIVEN) return band;
        return within_segments(band, first_query, head.query_count, [&](int i) { return of_query(i); },
                               [&](int i) { return of_key(i); });
    }

    /* The queries that can see any of the tile's keys. */
    INLINE span seeing_queries() const {
        span band = {0, head.query_count};
        if (!has_positions())
            band = {most(first_key - head.most_ahead, 0), least(first_key + TILE - head.least_ahead, head.query_count)};
        if (!head.key_segments.IS_GIVEN) return band;
        return within_segments(band, first_key, head.key_count, [&](int i) { return of_key(i); },
                               [&](int i) { return of_query(i); });
    }

    template <class Stored>
    INLINE void load(tile<T, TILE, CHUNK> &into, const matrix<Stored> &from, int first, int count, int column,
                     int columns) const {
        fetched<Stored, TILE, CHUNK, RUN> runs;
        runs.read(within(count - first, TILE), within(columns - column, CHUNK),
                  [&](int down, int across) { return run_from<RUN>(from.address(first + down, column + across)); });
        runs.write(into);
    }

    INLINE Wide &own(int j) const { return at.results.at[row][j * TEAM + member]; }

    /* Makes `results` the products of the tile's rows of `left`, by query, and of `right`, by key. The block's own rows
     * are those of `left` if it goes BY_QUERY, and they are its first or second such operand. */
    template <bool BY_QUERY, int WHICH, class Left, class Right>
    INLINE void multiply(const Left &left, const Right &right, int depth) {
        sums<T, TILE, TILE, true, true> total;
        tile<T, TILE, CHUNK> &of_left = BY_QUERY ? at.staying[WHICH % OWN_TILES] : at.passing;
        tile<T, TILE, CHUNK> &of_right = BY_QUERY ? at.passing : at.staying[WHICH % OWN_TILES];
        for (int column = 0; column < depth; column += CHUNK) {
            __syncthreads();
            if (!BY_QUERY || !holds_own[WHICH]) load(of_left, left, first_query, head.query_count, column, depth);
            if (BY_QUERY || !holds_own[WHICH]) load(of_right, right, first_key, head.key_count, column, depth);
            __syncthreads();
            total.template add<CHUNK>(of_left, of_right);
        }
        holds_own[WHICH] = depth <= CHUNK && (OWN_TILES == 2 || !head.gradient.IS_GIVEN);
        total.write(at.results);
        __syncthreads();
    }

    /* Adds the weighted rows of `right`: those of the keys for each query, or the other way round. */
    template <bool BY_QUERY, class Right>
    INLINE void accumulate(Sums<BY_QUERY> (&totals)[HELD], const Row &weights, const Right &right, int columns) const {
        tile<T, TILE, TILE> &all = *(tile<T, TILE, TILE> *)&at.results;
        __syncthreads();
        UNROLLED for (int j = 0; j < EACH; j++) all.at[row][j * TEAM + member] = convert<T>(weights[j]);
        UNROLLED for (int chunk = 0; chunk < HELD; chunk++) {
            if (chunk) __syncthreads();
            load(at.passing, right, BY_QUERY ? first_key : first_query, BY_QUERY ? head.key_count : head.query_count,
                 first_column + chunk * CHUNK, columns);
            __syncthreads();
            totals[chunk].template add<TILE>(all, at.passing);
        }
    }

    template <class Total> INLINE void lay_out(const Total &total) const {
        __syncthreads();
        total.write(at.results);
        __syncthreads();
    }

    template <class Into> INLINE void store(const Into &into, int first, int count, int chunk, int columns) const {
        const int column = first_column + chunk * CHUNK;
        each_run<TILE, CHUNK, 1>(count - first, columns - column, [&](int down, int across) {
            into.set(first + down, column + across, at.results.at[down][across]);
        });
    }

    template <class Total, class Into>
    INLINE void store_all(const Total (&totals)[HELD], const Into &into, int first, int count, int columns) const {
        UNROLLED for (int chunk = 0; chunk < HELD * Into::IS_GIVEN; chunk++) {
            lay_out(totals[chunk]);
            store(into, first, count, chunk, columns);
        }
    }

    INLINE bool is_filled(int j) const { return head.mask.IS_GIVEN && !head.mask.get(query(), key(j)); }

    INLINE Wide masked(Wide product, int j) const {
        Wide score = product;
        const int down = query(), across = key(j);
        const int ahead = (head.key_positions.IS_GIVEN ? head.key_positions.get(0, across) : across) -
                          (head.query_positions.IS_GIVEN ? head.query_positions.get(down, 0) : down);
        if (head.bias.IS_GIVEN) score += head.bias.get(down, across);
        if (head.offset.IS_GIVEN) score += head.offset.get(down, across);
        if (is_filled(j)) score = head.fill.get(down, across) + (Head::ADDS_FILL ? product : 0);
        const int segment = of_query(down).low;
        const bool is_apart = segment < of_key(across).low || segment > of_key(across).high;
        return !has_key(j) || is_apart || ahead < head.least_ahead || ahead > head.most_ahead ? lowest() : score;
    }

    /* The tile's scores, and the cap's slope at each. Returns a bit for each one that is a fill. */
    template <bool BY_QUERY> INLINE u32 score(Row &scores, Row &slopes) {
        const Wide scale = (Wide)head.scale, cap = (Wide)head.cap;
        u32 filled = 0;
        multiply<BY_QUERY, 0>(head.queries, head.keys, head.depth);
        UNROLLED for (int j = 0; j < EACH; j++) {
            const Wide share = Head::IS_CAPPED ? own(j) = squashed(own(j) * (scale / cap)) : 0;
            slopes[j] = 1 - share * share;
        }
        IN_FOURS for (int j = 0; j < EACH; j++) {
            own(j) = masked(own(j) * (Head::IS_CAPPED ? cap : scale), j);
            filled |= (!Head::ADDS_FILL && is_filled(j)) << j;
        }
        UNROLLED for (int j = 0; j < EACH; j++) scores[j] = own(j);
        return filled;
    }

    /* A bit for each weight that is kept after the softmax. It draws as ops/arrays/random.py does. */
    INLINE u32 kept_keys() const {
        if (!head.keep.IS_GIVEN && !head.key.IS_GIVEN) return ~0u;
        const u64 seed = head.key.get(0, 0);
        const u32 own_row = (u32)head.number * head.query_count + query();
        const u32 start = (head.dropout_rows.IS_GIVEN ? (u32)head.dropout_rows.get(query(), 0) : own_row) * head.key_count;
        u32 kept = 0;
        IN_FOURS for (int j = 0; j < EACH; j++) {
            const f32 draw = (f32)(i32)(random_bits(start + key(j), (u32)seed, (u32)(seed >> 32)) >> 8) * 0x1p-24f;
            const bool is_drawn = !head.key.IS_GIVEN || draw >= (f32)head.dropout;
            kept |= (is_drawn && (!head.keep.IS_GIVEN || head.keep.get(query(), key(j)))) << j;
        }
        return kept;
    }

    INLINE Wide dropped(Wide x, u32 kept, int j) const {
        return kept >> j & 1 ? x * (head.key.IS_GIVEN ? 1 / (1 - (Wide)head.dropout) : 1) : 0;
    }

    /* Whether masks leave the whole tile no weight. A fully masked row has no key below another, so it keeps them. */
    INLINE bool is_hopeless(Wide highest) const {
        const bool has_masks = head.bias.IS_GIVEN || head.mask.IS_GIVEN || head.key_segments.IS_GIVEN || has_positions();
        if (!has_masks || head.by_scores.IS_GIVEN) return false;
        bool are_all_below = true;
        IN_FOURS for (int j = 0; j < EACH; j++) are_all_below &= masked(0, j) < highest - HOPELESS;
        return __syncthreads_and(are_all_below || !has_query());
    }

    /* The tile's weights, relative to the highest score so far. Returns the factor on sums of earlier ones. */
    INLINE Wide weigh(Row &weights, Wide &highest, Wide &total) {
        const Wide before = highest;
        const auto higher = [](Wide a, Wide b) { return b > a ? b : a; };
        Row slopes;
        score<true>(weights, slopes);
        UNROLLED for (int j = 0; j < EACH; j++) highest = higher(highest, weights[j]);
        highest = over_team<TEAM, 1>(highest, higher, nullptr);
        const Wide shrinking = exponential(before - finite(highest));
        total *= shrinking;
        UNROLLED for (int j = 0; j < EACH; j++) total += weights[j] = exponential(weights[j] - finite(highest));
        return shrinking;
    }

    /* The factor that makes weights add up to one. For a row that has none it is NaN, or zero with `zero_for_nan`. */
    INLINE Wide share_of(Wide own_total) const {
        const Wide total = team_sum(own_total);
        return total > 0 ? 1 / total : head.zero_for_nan ? 0 : __builtin_nanf("");
    }

    INLINE void attend(int query_tile) {
        Wide highest = lowest(), total = 0, results[HELD][CHUNK / TEAM] = {};
        bool has_kept = !head.keep.IS_GIVEN;
        first_query = query_tile * TILE;
        const span keys = visible_keys();
        for (first_key = keys.start; first_key < keys.end; first_key += TILE) {
            if (is_hopeless(highest)) continue;
            Row weights;
            const Wide shrinking = weigh(weights, highest, total);
            const u32 kept = kept_keys();
            has_kept |= kept != 0;
            UNROLLED for (int j = 0; j < EACH; j++) weights[j] = dropped(weights[j], kept, j);
            Sums<true> parts[HELD];
            accumulate<true>(parts, weights, head.values, head.width);
            UNROLLED for (int chunk = 0; chunk < HELD; chunk++) {
                lay_out(parts[chunk]);
                UNROLLED for (int j = 0; j < CHUNK / TEAM; j++)
                    results[chunk][j] = multiply_add(results[chunk][j], shrinking, own(j));
            }
        }
        const Wide whole_share = share_of(total), share = scaled_or_zero(whole_share, team_sum(has_kept) != 0);
        if (!member && !first_column && has_query()) {
            head.statistics.set(query(), 0, highest);
            head.statistics.set(query(), 1, whole_share);
        }
        UNROLLED for (int chunk = 0; chunk < HELD; chunk++) {
            __syncthreads();
            UNROLLED for (int j = 0; j < CHUNK / TEAM; j++) own(j) = scaled_or_zero(results[chunk][j], share);
            __syncthreads();
            store(head.result, first_query, head.query_count, chunk, head.width);
        }
    }

    /* The tile's weights, and the gradient of its products. */
    template <bool BY_QUERY> INLINE void differentiate(Row &weights, Row &by, const statistics &of, bool stores_scores) {
        Row slopes;
        const u32 filled = score<BY_QUERY>(weights, slopes), kept = kept_keys();
        multiply<BY_QUERY, 1>(head.gradient, head.values, head.width);
        UNROLLED for (int j = 0; j < EACH; j++) {
            const bool is_real = has_query() && has_key(j);
            const Wide weight = is_real ? scaled_or_zero(exponential(weights[j] - finite(of.highest)), of.share) : 0;
            const Wide by_weight = dropped(own(j), kept, j);
            /* A fully masked row is NaN, and the model then discards it: it must pass on zeros. */
            const Wide by_score = !is_real || (weight != weight && by_weight == 0) ? 0 : weight * (by_weight - of.mean);
            if (stores_scores && is_real) head.by_scores.set(query(), key(j), by_score);
            by[j] = filled >> j & 1 ? 0 : scaled_or_zero(by_score, slopes[j]) * (Wide)head.scale;
            weights[j] = dropped(weight, kept, j);
        }
    }

    INLINE Wide &mean_in(Wide *means) const { return means[(i64)head.number * head.query_count + query()]; }

    INLINE statistics with_mean(Wide mean) const {
        return {head.statistics.get(query(), 0), head.statistics.get(query(), 1), mean};
    }

    /* It leaves each query's mean for `differentiate_keys`. That is the product of its result and its gradient. */
    INLINE void differentiate_queries(int query_tile, Wide *means) {
        first_query = query_tile * TILE;
        Wide product = 0;
        IN_FOURS for (int column = member; column < head.width; column += TEAM)
            product += head.result.get(query(), column) * head.gradient.get(query(), column);
        const statistics found = with_mean(team_sum(product));
        if (!member && !first_column && has_query()) mean_in(means) = found.mean;
        if (!head.by_queries.IS_GIVEN && !head.by_scores.IS_GIVEN) return;

        Row weights, by;
        const span keys = visible_keys();
        Sums<true> totals[HELD];
        for (first_key = keys.start; first_key < keys.end; first_key += TILE) {
            if (is_hopeless(found.highest)) continue;
            differentiate<true>(weights, by, found, !first_column);
            if (head.by_queries.IS_GIVEN) accumulate<true>(totals, by, head.keys, head.depth);
        }
        store_all(totals, head.by_queries, first_query, head.query_count, head.depth);
    }

    struct key_gradients { Sums<false> by_keys[HELD], by_values[HELD]; };

    /* Adds this head's share to the gradients, and stores them if it is the last of the heads that the block sums over.
     * The parts take the tiles of queries in turn. */
    INLINE void differentiate_keys(int key_tile, int part, Wide *means, key_gradients &sums, bool is_last) {
        auto &[by_keys, by_values] = sums;
        first_key = key_tile * TILE;
        __syncthreads();
        const span queries = seeing_queries();
        for (first_query = queries.start + part * TILE; first_query < queries.end; first_query += head.parts * TILE) {
            const statistics found = with_mean(mean_in(means));
            if (is_hopeless(found.highest)) continue;
            Row weights, by;
            differentiate<false>(weights, by, found, false);
            if (head.by_values.IS_GIVEN) accumulate<false>(by_values, weights, head.gradient, head.width);
            if (head.by_keys.IS_GIVEN) accumulate<false>(by_keys, by, head.queries, head.depth);
        }
        if (!is_last) return;
        store_all(by_keys, head.by_keys, first_key, head.key_count, head.depth);
        store_all(by_values, head.by_values, first_key, head.key_count, head.width);
    }
};
