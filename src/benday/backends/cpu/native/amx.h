/* Products on Intel's AMX, for dots.h. One instruction multiplies a tile of up to 16 rows of 16 words by half a panel.
 *
 * Tiles 0 to 3 hold a square of sums, 4 and 5 the upper and lower rows, and 6 and 7 the two halves of a panel. */

#define AMX_STEPS 16
#define AMX_ROWS 16

/* As LDTILECFG reads it. */
struct tile_shapes {
    u8 palette, first_row, reserved[14];
    u16 row_bytes[16];
    u8 rows[16];
};

#ifndef TILE_DOTS /* a test may bring instructions of its own */
#define TILE_CONFIGURE(shapes) __asm__ volatile("ldtilecfg %0" ::"m"(shapes))
#define TILE_RELEASE() __asm__ volatile("tilerelease")
#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile ::)
#define TILE_LOAD(tile, from, stride) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile ::"r"(from), "r"((i64)(stride)) : "memory")
#define TILE_STORE(tile, to, stride) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"((i64)(stride)) : "memory")
#define TILE_DOTS(sums, left, right) __asm__ volatile("tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sums ::)

/* Linux lets a process use the tiles only once it has asked: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA). */
INLINE int ask_for_tiles(void) {
    i64 status = 158;
    __asm__ volatile("syscall" : "+a"(status) : "D"((i64)0x1023), "S"((i64)18) : "rcx", "r11", "memory");
    return status == 0;
}
#endif

ROUTINE int has_tiles(void) {
    static _Atomic int answer; /* zero until it is known */
    if (!answer) answer = ask_for_tiles() ? 1 : -1;
    return answer > 0;
}

/* tile = left * right over `steps` words, which is a multiple of AMX_STEPS. Left's rows are `stride` words apart. */
ROUTINE void multiply_on_tiles(const word *left, i64 stride, i64 rows, i64 steps, const word *right, i64 packed_steps,
                               f32 *tile, i64 columns, i64 tile_stride, int accumulate) {
    const i64 groups = (rows + 2 * AMX_ROWS - 1) / (2 * AMX_ROWS), group = (rows + groups - 1) / groups;
    const i64 left_bytes = stride * sizeof(word), right_bytes = PANEL * sizeof(word), bytes = tile_stride * sizeof(f32);
    struct tile_shapes shapes __attribute__((aligned(64))) = {.palette = 1};
    for (i64 row = 0; row < rows; row += group) {
        /* With an odd number of rows, the upper and the lower tile both compute the middle one. */
        const i64 count = least(group, rows - row), height = (count + 1) / 2, lower_row = row + count - height;
        if (shapes.rows[0] != height) {
            for (int i = 0; i < 8; i++) shapes.row_bytes[i] = 64, shapes.rows[i] = i < 6 ? (u8)height : AMX_STEPS;
            TILE_CONFIGURE(shapes);
        }
        for (i64 column = 0; column < columns; column += PANEL) {
            const word *panel = right + column * packed_steps;
            f32 *upper = tile + row * tile_stride + column, *lower = tile + lower_row * tile_stride + column;
            if (accumulate) {
                TILE_LOAD(0, upper, bytes); TILE_LOAD(1, upper + PANEL / 2, bytes);
                TILE_LOAD(2, lower, bytes); TILE_LOAD(3, lower + PANEL / 2, bytes);
            } else {
                TILE_ZERO(0); TILE_ZERO(1); TILE_ZERO(2); TILE_ZERO(3);
            }
            for (i64 step = 0; step < steps; step += AMX_STEPS) {
                TILE_LOAD(4, left + row * stride + step, left_bytes);
                TILE_LOAD(6, panel + step * PANEL, right_bytes);
                TILE_DOTS(0, 4, 6);
                TILE_LOAD(7, panel + step * PANEL + PANEL / 2, right_bytes);
                TILE_DOTS(1, 4, 7);
                TILE_LOAD(5, left + lower_row * stride + step, left_bytes);
                TILE_DOTS(2, 5, 6);
                TILE_DOTS(3, 5, 7);
            }
            TILE_STORE(0, upper, bytes); TILE_STORE(1, upper + PANEL / 2, bytes);
            TILE_STORE(2, lower, bytes); TILE_STORE(3, lower + PANEL / 2, bytes);
        }
    }
    TILE_RELEASE();
}

/* Turns panels of TILE_ROWS rows, which are laid out depth first, into whole rows in the same place. */
ROUTINE void unweave(word *panels, i64 rows, i64 steps) {
    word woven[TILE_ROWS * steps];
    for (word *panel = panels; panel < panels + rows * steps; panel += TILE_ROWS * steps) {
        __builtin_memcpy(woven, panel, sizeof woven);
        for (i64 step = 0; step < steps; step++)
            UNROLLED for (int r = 0; r < TILE_ROWS; r++) panel[r * steps + step] = woven[step * TILE_ROWS + r];
    }
}
