/* The product of a few float32 rows with a matrix that is read once, where it lies. Packing it would cost more than
 * the product. Both operands have one axis of depth, and the matrix is contiguous along that or along its columns. */

#define THIN_LINES 4 /* of the matrix, read side by side */
#define EACH_LINE UNROLLED for (int line = 0; line < THIN_LINES; line++)

typedef u16 halves_of_vector __attribute__((vector_size(VECTOR_BYTES / 2), aligned(2), may_alias));
typedef u32 bits_of_vector __attribute__((vector_size(VECTOR_BYTES)));

INLINE VECTOR vector_at(const i64 format, const void *from, i64 at) {
    if (format == AS_COMPUTED) return *(const VECTOR *)((const f32 *)from + at);
    const halves_of_vector *halves = (const void *)((const u16 *)from + at);
    if (format == BFLOAT16) return (VECTOR)(__builtin_convertvector(*halves, bits_of_vector) << 16);
    VECTOR wide;
#ifdef __F16C__
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*halves));
#else
    for (int lane = 0; lane < VECTOR_LANES; lane++) wide[lane] = from_f16((*halves)[lane]);
#endif
    return wide;
}

INLINE void fetch_ahead(const i64 format, const void *from, i64 at, i64 bytes) {
    __builtin_prefetch((const char *)from + at * (format == AS_COMPUTED ? 4 : 2) + bytes, 0, 2);
}

INLINE f32 sum_of_vector(VECTOR x) {
    const four_f32 *fours = (const four_f32 *)&x;
    four_f32 sum = fours[0];
    UNROLLED for (int part = 1; part < VECTOR_LANES / 4; part++) sum += fours[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* Each column is contiguous, so each result is a dot product. */
INLINE void thin_dots(const i64 format, const f32 *const *left, i64 rows, const void *right, i64 stride, i64 columns,
                      i64 depth, f32 *tile, i64 tile_stride) {
    const i64 ahead = 2 * THIN_LINES * stride * (format == AS_COMPUTED ? 4 : 2);
    for (i64 column = 0; column < columns; column += THIN_LINES)
        for (i64 row = 0; row < rows; row++) {
            i64 starts[THIN_LINES], k = 0;
            VECTOR sums[THIN_LINES] = {0};
            EACH_LINE starts[line] = (column + line < columns ? column + line : column) * stride;
            for (; k + VECTOR_LANES <= depth; k += VECTOR_LANES) EACH_LINE {
                fetch_ahead(format, right, starts[line] + k, ahead);
                sums[line] += *(const VECTOR *)(left[row] + k) * vector_at(format, right, starts[line] + k);
            }
            EACH_LINE {
                f32 sum = sum_of_vector(sums[line]);
                for (i64 j = k; j < depth; j++) sum += left[row][j] * element_at(format, right, starts[line] + j);
                tile[row * tile_stride + column + line] = sum;
            }
        }
}

/* Each step of depth is contiguous, so the result is a sum of multiples of those. */
INLINE void thin_multiples(const i64 format, const f32 *const *left, i64 rows, const void *right, i64 stride,
                           i64 columns, i64 depth, f32 *tile, i64 tile_stride) {
    const i64 ahead = 2 * THIN_LINES * stride * (format == AS_COMPUTED ? 4 : 2);
    for (i64 row = 0; row < rows; row++) __builtin_memset(tile + row * tile_stride, 0, columns * sizeof(f32));
    for (i64 k = 0; k < depth; k += THIN_LINES)
        for (i64 row = 0; row < rows; row++) {
            f32 factors[THIN_LINES], *sums = tile + row * tile_stride;
            i64 starts[THIN_LINES], column = 0;
            EACH_LINE factors[line] = k + line < depth ? left[row][k + line] : 0;
            EACH_LINE starts[line] = (k + line < depth ? k + line : k) * stride;
            for (; column + VECTOR_LANES <= columns; column += VECTOR_LANES) {
                VECTOR sum = *(VECTOR *)(sums + column);
                EACH_LINE fetch_ahead(format, right, starts[line] + column, ahead);
                EACH_LINE sum += factors[line] * vector_at(format, right, starts[line] + column);
                *(VECTOR *)(sums + column) = sum;
            }
            for (; column < columns; column++)
                EACH_LINE sums[column] += factors[line] * element_at(format, right, starts[line] + column);
        }
}

/* tile = left * right. Each row of the tile has room for a multiple of THIN_LINES. */
static void multiply_gemv(const f32 *left, const i64 *left_layout, i64 rows, const void *right, const i64 *layout,
                          i64 columns, f32 *tile, i64 tile_stride) {
    const struct axis across = across_axes(layout).each[0], along = depth_axes(layout).each[0];
    const f32 *starts[rows];
    for (i64 row = 0; row < rows; row++) starts[row] = left + run_at(across_axes(left_layout), row, 1).offset;
#define THIN_IN(format)                                                                                \
    if (layout[0] == format && along.stride == 1)                                                      \
        thin_dots(format, starts, rows, right, across.stride, columns, along.extent, tile, tile_stride); \
    else if (layout[0] == format)                                                                      \
        thin_multiples(format, starts, rows, right, along.stride, columns, along.extent, tile, tile_stride);
    THIN_IN(AS_COMPUTED)
    THIN_IN(BFLOAT16)
    THIN_IN(FLOAT16)
}
