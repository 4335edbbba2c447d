/* Hands a product of plain matrices to CBLAS. ../blas.py has the same numbers. */
#ifndef BENDAY_BLAS_H
#define BENDAY_BLAS_H

enum { ROW_MAJOR = 101, NOT_TRANSPOSED = 111, TRANSPOSED = 112 };
/* A 16-bit operand is widened into scratch memory, so many lines at a time. */
#define WIDENED_LINES 512

/* An operand as lines that run along the depth: the rows of the left one, or the columns of the right. */
struct lines {
    const void *start;
    i64 format, count, line_stride, depth_stride;
};

static i64 lines_at_once(struct lines all, i64 first) {
    const i64 rest = all.count - first;
    return all.format == AS_COMPUTED || rest < WIDENED_LINES ? rest : WIDENED_LINES;
}

/* Returns the lines from `first` on in float32, with the operand's order in memory. */
static struct lines in_float32(struct lines all, i64 first, i64 depth, f32 *restrict scratch) {
    if (all.format == AS_COMPUTED) return all;
    const i64 count = lines_at_once(all, first), is_along = all.depth_stride == 1;
    const i64 runs = is_along ? count : depth, length = is_along ? depth : count;
    for (i64 run = 0; run < runs; run++) {
        const u16 *from = (const u16 *)all.start + first * all.line_stride;
        from += run * (is_along ? all.line_stride : all.depth_stride);
        if (all.format == FLOAT16)
            for (i64 i = 0; i < length; i++) scratch[run * length + i] = from_f16(from[i]);
        else
            for (i64 i = 0; i < length; i++) scratch[run * length + i] = from_bf16(from[i]);
    }
    return (struct lines){scratch, AS_COMPUTED, count, is_along ? depth : 1, is_along ? 1 : count};
}

static void multiply_by_blas(const struct worker *worker, struct lines left, f32 *left_scratch, struct lines right,
                             f32 *right_scratch, i64 depth, f32 *result, i64 result_stride) {
    for (i64 column = 0; column < right.count; column += lines_at_once(right, column)) {
        const struct lines b = in_float32(right, column, depth, right_scratch);
        for (i64 row = 0; row < left.count; row += lines_at_once(left, row)) {
            const struct lines a = in_float32(left, row, depth, left_scratch);
            const int a_is_along = left.depth_stride == 1, b_is_along = right.depth_stride == 1;
            worker->sgemm(ROW_MAJOR, a_is_along ? NOT_TRANSPOSED : TRANSPOSED, b_is_along ? TRANSPOSED : NOT_TRANSPOSED,
                          (int)a.count, (int)b.count, (int)depth, 1.0f,
                          a.start, (int)(a_is_along ? a.line_stride : a.depth_stride),
                          b.start, (int)(b_is_along ? b.line_stride : b.depth_stride),
                          0.0f, result + row * result_stride + column, (int)result_stride);
        }
    }
}

#endif
