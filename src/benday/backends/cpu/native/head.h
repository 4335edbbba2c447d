/* One head of an attention op: where its operands lie. ../attention.py describes the op as a `struct attention`. */

#define LANES 16        /* partial results along a row. It is fixed, so that sums do not depend on the vector width */
#define KEY_MULTIPLE 32 /* every register tile's columns divide it */
/* A key whose mask is this far below its row's highest has the weight zero, whatever finite scores a model makes. */
#define HOPELESS 1e30
/* Over a strip's keys and on to a whole number of lanes, for which every row in scratch memory has room. With no code
 * for a remainder, this file compiles in half the time. */
#define EACH_KEY(s) EACH_SPAN(s) for (i64 run = span->first, stop = span->end; run < stop; run += LANES) EACH_LANE
#define EACH_SPAN(s) for (const struct span *span = (s).spans; span < (s).spans + (s).span_count; span++)
#define EACH_LANE _Pragma("omp simd") for (i64 lane = 0; lane < LANES; lane++)
#define KEY (run + lane)

enum { TRUTH = BFLOAT16 + 1, INTEGER }; /* formats, beside those of kernel.h */
enum {
    QUERIES, KEYS, VALUES, BIAS, OFFSET, MASK, FILL, QUERY_SEGMENTS, KEY_SEGMENTS, LAST_SEGMENTS, QUERY_POSITIONS,
    KEY_POSITIONS, KEEP, RANDOM_KEY, DROPOUT_ROWS, GRADIENT,
    RESULT, BY_QUERIES, BY_KEYS, BY_VALUES, BY_SCORES, ROLES
};
/* The arrays in scratch memory. The gradient alone has those of the second line. The third line holds integers, and
 * all but SPANS there are for segments and positions. A mask has the last. */
enum {
    PACKED_KEYS, PACKED_VALUES, PACKED_LEFT, WEIGHTS, PRODUCTS, FACTOR_ROW, MASK_ROW, SPARE_ROW, SLOPE_ROW,
    KEYS_BY_DEPTH, BY_WEIGHTS, PACKED_STRIP, KEY_SUMS, VALUE_SUMS,
    SPANS, FIRST_SEGMENT_ROW, LAST_SEGMENT_ROW, POSITION_ROW, SEEN_ROW,
    FILL_ROW, ARRAYS
};

struct attention {
    i64 queries, keys, depth, width; /* a head's sizes: its queries and keys are `depth` wide, and its values `width` */
    i64 strip, key_block, stride;    /* `stride` is that of the rows of a strip's scores */
    i64 parts;                       /* tasks for each head, which take its strips in turn */
    i64 least_ahead, most_ahead, zero_for_nan, adds_fill;
    i64 masks_vary; /* from one query to the next */
    f64 scale, cap, dropout;
    i64 arrays[ARRAYS];
    struct { i64 operand, format, row_stride, column_stride; } roles[ROLES]; /* an absent one's operand is -1 */
    i64 rank;
    struct { i64 extent, strides[ROLES]; } axes[];
};

/* One head's share of an operand. Its start is null if the op has no such operand. */
struct matrix { char *start; i64 format, bytes, row_stride, column_stride; };

struct head {
    const struct attention *op;
    struct matrix of[ROLES];
    void *arrays[ARRAYS];
    i64 number;
};

/* Consecutive keys. `first` is a multiple of KEY_MULTIPLE, and so is `end` unless the span is a strip's last. */
struct span { i64 first, end; };

/* A strip of queries, and the keys that matter to them: those of its spans, which reach from `first` to `end`. There
 * are gaps between spans where rows share a prefix. Nothing is computed for a gap, and its scores are never read. */
struct strip { i64 row, rows, first, end, span_count; const struct span *spans; };

ROUTINE struct head head_of(char *const *operands, const struct attention *op, i64 task, char *scratch) {
    struct head head = {.op = op, .number = task / op->parts};
    for (int array = 0; array < ARRAYS; array++) head.arrays[array] = scratch + op->arrays[array];
    for (int role = 0; role < ROLES; role++) {
        if (op->roles[role].operand < 0) continue;
        i64 format = op->roles[role].format, offset = 0;
        i64 bytes = format == AS_COMPUTED ? (i64)sizeof(TYPE) : format == TRUTH ? 1 : format == INTEGER ? 4 : 2;
        for (i64 axis = op->rank - 1, rest = task; axis >= 0; rest /= op->axes[axis--].extent)
            offset += rest % op->axes[axis].extent * op->axes[axis].strides[role];
        head.of[role] = (struct matrix){operands[op->roles[role].operand] + offset * bytes, format, bytes,
                                        op->roles[role].row_stride, op->roles[role].column_stride};
    }
    return head;
}

INLINE struct matrix from_row(struct matrix m, i64 row) { return m.start += row * m.row_stride * m.bytes, m; }

INLINE struct matrix transposed(struct matrix m) {
    return (struct matrix){m.start, m.format, m.bytes, m.column_stride, m.row_stride};
}

INLINE f32 select_f32(i32 condition, f32 yes, f32 no) { return choose(condition, yes, no); }
INLINE f64 select_f64(i32 condition, f64 yes, f64 no) { return condition ? yes : no; }

/* As the matmul core reads a matrix: its rows across, and its columns as the depth. */
#define LAYOUT(m, rows, depth) (const i64[]){(m).format, 1, 1, rows, (m).row_stride, depth, (m).column_stride}
