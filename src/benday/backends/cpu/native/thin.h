/* The product of a few float32 rows with a matrix that is read once, where it lies. Packing it would cost more than
 * the product. Both operands have one axis of depth, and the matrix is contiguous along that or along its columns. */

#define THIN_LINES 4 /* of the matrix, read side by side */
#define BYTES_BEYOND_LINES 2048 /* how far past the next lines the prefetches run */

typedef u16 halves_of_vector __attribute__((vector_size(VECTOR_BYTES / 2), aligned(2), may_alias));
typedef u32 bits_of_vector __attribute__((vector_size(VECTOR_BYTES)));

INLINE VECTOR vector_at(const i64 format, const void *from, i64 at) {
    if (format == AS_COMPUTED) return *(const VECTOR *)((const f32 *)from + at);
    const halves_of_vector *halves = (const void *)((const u16 *)from + at);
    if (format == BFLOAT16) {
        bits_of_vector bits;
#if defined(__AVX2__) && VECTOR_BYTES == 32 /* one shuffle, since a broadcast is only a load */
        const bits_of_vector to_high_halves = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                               0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
        __asm__("vbroadcasti128 %1, %0" : "=x"(bits) : "m"(*halves));
        __asm__("vpshufb %1, %0, %0" : "+x"(bits) : "xm"(to_high_halves));
        return (VECTOR)bits;
#elif defined(__AVX2__) /* gcc would widen each half of the vector by itself */
        __asm__("vpmovzxwd %1, %0" : "=v"(bits) : "m"(*halves));
#else
        bits = __builtin_convertvector(*halves, bits_of_vector);
#endif
        return (VECTOR)(bits << 16);
    }
    VECTOR wide;
#ifdef __F16C__
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "m"(*halves));
#else
    for (int lane = 0; lane < VECTOR_LANES; lane++) wide[lane] = from_f16((*halves)[lane]);
#endif
    return wide;
}

/* Left to itself, gcc fuses some chains of sums and not others, and a row would round differently alone. */
INLINE VECTOR plus_product(VECTOR sum, VECTOR a, VECTOR b) {
#ifdef __FMA__
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

INLINE f32 sum_of_vector(VECTOR x) {
    const four_f32 *fours = (const four_f32 *)&x;
    four_f32 sum = fours[0];
    UNROLLED for (int part = 1; part < VECTOR_LANES / 4; part++) sum += fours[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* A register tile of dot products. The matrix's lines are widened once for all its rows. Each sum has the same order in
 * any tile, so a row's results do not depend on how many rows there are. */
#if VECTOR_BYTES == 64 || defined(__aarch64__) /* which have 32 registers */
#define THIN_ROWS 4
#else
#define THIN_ROWS 2
#endif
#define LINES_BESIDE_ROWS 6 /* with fewer, the rows cannot come from the second-level cache fast enough */

INLINE void tile_of_dots(const i64 format, const int rows, const int lines, const f32 *const *left, const void *right,
                         const i64 *starts, i64 depth, const char *later, i64 later_step,
                         f32 results[][LINES_BESIDE_ROWS]) {
    VECTOR sums[THIN_ROWS][LINES_BESIDE_ROWS] = {0};
    const int step_bytes = lines * VECTOR_LANES * (format == AS_COMPUTED ? 4 : 2);
    i64 k = 0;
    for (; k + VECTOR_LANES <= depth; k += VECTOR_LANES, later += later_step) {
        UNROLLED for (int at = 0; at < step_bytes; at += 64) __builtin_prefetch(later + at, 0, 2);
        VECTOR own[THIN_ROWS];
        UNROLLED for (int row = 0; row < rows; row++) own[row] = *(const VECTOR *)(left[row] + k);
        UNROLLED for (int line = 0; line < lines; line++) {
            const VECTOR weights = vector_at(format, right, starts[line] + k);
            UNROLLED for (int row = 0; row < rows; row++)
                sums[row][line] = plus_product(sums[row][line], own[row], weights);
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int line = 0; line < lines; line++) results[row][line] = sum_of_vector(sums[row][line]);
}

/* The rest of a dot product after its whole vectors. It is one function, so that every tile rounds it alike. */
ROUTINE f32 rest_of_dot(i64 format, const f32 *left, const void *right, i64 start, i64 depth) {
    f32 sum = 0;
    for (i64 k = depth - depth % VECTOR_LANES; k < depth; k++) sum += left[k] * element_at(format, right, start + k);
    return sum;
}

/* Each column is contiguous, so each result is a dot product. While some lines are multiplied by all rows, later ones
 * are prefetched in the order of memory, at an even pace. */
INLINE void thin_dots(const i64 format, const int tile_rows, const f32 *const *left, i64 rows, const void *right,
                      i64 stride, i64 columns, i64 depth, f32 *tile, i64 tile_stride) {
    const int lines = tile_rows == 1 ? THIN_LINES : LINES_BESIDE_ROWS, size = format == AS_COMPUTED ? 4 : 2;
    const i64 passes = (rows + tile_rows - 1) / tile_rows, step = (lines * VECTOR_LANES * size + passes - 1) / passes;
    for (i64 column = 0; column < columns; column += lines) {
        const char *later = (const char *)right + (column + lines) * stride * size + BYTES_BEYOND_LINES;
        i64 starts[LINES_BESIDE_ROWS];
        UNROLLED for (int line = 0; line < lines; line++)
            starts[line] = (column + line < columns ? column + line : column) * stride;
        for (i64 first = 0; first < rows; first += tile_rows, later += step * (depth / VECTOR_LANES)) {
            const f32 *own[THIN_ROWS];
            f32 results[THIN_ROWS][LINES_BESIDE_ROWS];
            UNROLLED for (int row = 0; row < tile_rows; row++)
                own[row] = left[first + row < rows ? first + row : first];
            tile_of_dots(format, tile_rows, lines, own, right, starts, depth, later, step, results);
            for (int row = 0; row < tile_rows && first + row < rows; row++)
                for (int line = 0; line < lines && column + line < columns; line++) {
                    const f32 rest =
                        depth % VECTOR_LANES ? rest_of_dot(format, own[row], right, starts[line], depth) : 0;
                    tile[(first + row) * tile_stride + column + line] = results[row][line] + rest;
                }
        }
    }
}

/* A register tile of sums of multiples: sums[row] += left[row][k] * line k, from `first` to `end`. A sum takes its
 * terms in the order of k, in any tile. */
#define MULTIPLE_VECTORS 4

INLINE void tile_of_multiples(const i64 format, const int rows, const int vectors, const f32 *const *left,
                              const void *right, i64 column, i64 stride, i64 first, i64 end, i64 ahead,
                              f32 *const *results) {
    VECTOR sums[THIN_ROWS][MULTIPLE_VECTORS];
    UNROLLED for (int row = 0; row < rows; row++) EACH_VECTOR sums[row][v] = ((VECTOR *)(results[row] + column))[v];
    for (i64 k = first; k < end; k++) EACH_VECTOR {
        const i64 at = k * stride + column + v * VECTOR_LANES;
        if (vectors > 1) __builtin_prefetch((const char *)right + (at + ahead) * (format == AS_COMPUTED ? 4 : 2), 0, 2);
        const VECTOR weights = vector_at(format, right, at);
        UNROLLED for (int row = 0; row < rows; row++)
            sums[row][v] = plus_product(sums[row][v], left[row][k] - (VECTOR){0}, weights);
    }
    UNROLLED for (int row = 0; row < rows; row++) EACH_VECTOR ((VECTOR *)(results[row] + column))[v] = sums[row][v];
}

/* Adds the multiples of the last lines' last columns, where a whole vector would leave the matrix. */
ROUTINE void add_last_multiples(i64 format, const f32 *left, const void *right, i64 stride, i64 column, i64 columns,
                                i64 first, i64 end, f32 *sums) {
    for (i64 k = first; k < end; k++)
        for (i64 own = column; own < columns; own++)
            sums[own] = FMA(left[k], element_at(format, right, k * stride + own), sums[own]);
}

/* Each step of depth is contiguous, so the result is a sum of multiples of those. A few lines at a time are read from
 * end to end. The last vector of a line, which is all of a narrow adapter's, may run on into the next line. */
INLINE void thin_multiples(const i64 format, const int tile_rows, const f32 *const *left, i64 rows, const void *right,
                           i64 stride, i64 columns, i64 depth, f32 *tile, i64 tile_stride) {
    const i64 wide = MULTIPLE_VECTORS * VECTOR_LANES,
              padded = (columns + VECTOR_LANES - 1) / VECTOR_LANES * VECTOR_LANES;
    const i64 lines = columns <= wide ? depth : tile_rows == 1 ? THIN_LINES : 4 * THIN_LINES;
    const i64 ahead = (tile_rows == 1 ? 2 : 4) * THIN_LINES * stride;
    const i64 safe_depth = stride > 0 ? depth - (padded - columns + stride - 1) / stride : 0; /* for that last vector */
    for (i64 row = 0; row < rows; row++) __builtin_memset(tile + row * tile_stride, 0, padded * sizeof(f32));
    for (i64 k = 0; k < depth; k += lines)
        for (i64 first = 0; first < rows; first += tile_rows) {
            const i64 end = k + lines < depth ? k + lines : depth;
            const f32 *own[THIN_ROWS];
            f32 *results[THIN_ROWS]; /* a tile is filled up with its first row, whose sums are then stored twice */
            UNROLLED for (int row = 0; row < tile_rows; row++) {
                const i64 number = first + row < rows ? first + row : first;
                own[row] = left[number], results[row] = tile + number * tile_stride;
            }
            i64 column = 0;
            for (; column + wide <= columns; column += wide)
                tile_of_multiples(format, tile_rows, MULTIPLE_VECTORS, own, right, column, stride, k, end, ahead,
                                  results);
            for (; column < columns; column += VECTOR_LANES) {
                const i64 safe_end =
                    column + VECTOR_LANES <= columns || end <= safe_depth ? end : safe_depth > k ? safe_depth : k;
                tile_of_multiples(format, tile_rows, 1, own, right, column, stride, k, safe_end, ahead, results);
                for (int row = 0; safe_end < end && row < tile_rows && first + row < rows; row++)
                    add_last_multiples(format, own[row], right, stride, column, columns, safe_end, end, results[row]);
            }
        }
}

/* tile = left * right. The tile's rows have room for whole vectors. */
static void multiply_gemv(const f32 *left, const i64 *left_layout, i64 rows, const void *right, const i64 *layout,
                          i64 columns, f32 *tile, i64 tile_stride) {
    const struct axis across = across_axes(layout).each[0], along = depth_axes(layout).each[0];
    const f32 *starts[rows];
    for (i64 row = 0; row < rows; row++) starts[row] = left + run_at(across_axes(left_layout), row, 1).offset;
#define THIN_AS(routine, format, stride)                                                                  \
    if (rows == 1) routine(format, 1, starts, 1, right, stride, columns, along.extent, tile, tile_stride); \
    else routine(format, THIN_ROWS, starts, rows, right, stride, columns, along.extent, tile, tile_stride);
#define THIN_IN(format)                             \
    if (layout[0] == format && along.stride == 1) { \
        THIN_AS(thin_dots, format, across.stride)   \
    } else if (layout[0] == format) {               \
        THIN_AS(thin_multiples, format, along.stride) \
    }
    THIN_IN(AS_COMPUTED)
    THIN_IN(BFLOAT16)
    THIN_IN(FLOAT16)
}
