/* AMX as Intel's manual defines it, faults included, so that native/amx.h can run on any x86-64 processor. */
#include "dots.h"

static __thread struct {
    unsigned char shapes[64];
    union { float sums[16]; unsigned words[16]; } data[8][16];
} amx;

static int amx_rows(int tile) {
    if (amx.shapes[0] != 1 || !amx.shapes[48 + tile]) __builtin_abort();
    return amx.shapes[48 + tile];
}

static int amx_bytes(int tile) { return amx.shapes[16 + 2 * tile] | amx.shapes[17 + 2 * tile] << 8; }

static void amx_configure(const void *shapes) {
    __builtin_memset(&amx, 0, sizeof amx);
    __builtin_memcpy(amx.shapes, shapes, 64);
    for (int i = 1; i < 64; i++)
        if (amx.shapes[i] && (i < 16 || (i >= 32 && i < 48) || i >= 56)) __builtin_abort();
    for (int tile = 0; tile < 8; tile++)
        if (amx.shapes[48 + tile] > 16 || amx_bytes(tile) > 64 || !amx.shapes[48 + tile] != !amx_bytes(tile)) __builtin_abort();
}

static float amx_float(unsigned bits) { return (union { unsigned bits; float number; }){bits}.number; }

static void amx_dots(int sums, int left, int right) {
    if (amx_rows(sums) != amx_rows(left) || amx_bytes(left) != 4 * amx_rows(right)) __builtin_abort();
    if (amx_bytes(sums) != amx_bytes(right)) __builtin_abort();
    for (int m = 0; m < amx_rows(sums); m++)
        for (int k = 0; k < amx_rows(right); k++)
            for (int n = 0; n < amx_bytes(sums) / 4; n++) {
                const unsigned a = amx.data[left][m].words[k], b = amx.data[right][k].words[n];
                amx.data[sums][m].sums[n] += amx_float(a << 16) * amx_float(b << 16);
                amx.data[sums][m].sums[n] += amx_float(a & 0xffff0000u) * amx_float(b & 0xffff0000u);
            }
}

#define EACH_TILE_ROW(tile) for (int i_ = 0; i_ < amx_rows(tile); i_++)
#define TILE_CONFIGURE(shapes) amx_configure(&(shapes))
#define TILE_RELEASE() __builtin_memset(&amx, 0, sizeof amx)
#define TILE_ZERO(tile) EACH_TILE_ROW(tile) __builtin_memset(&amx.data[tile][i_], 0, 64)
#define TILE_LOAD(tile, from, stride) \
    EACH_TILE_ROW(tile) __builtin_memcpy(&amx.data[tile][i_], (const char *)(from) + i_ * (stride), amx_bytes(tile))
#define TILE_STORE(tile, to, stride) \
    EACH_TILE_ROW(tile) __builtin_memcpy((char *)(to) + i_ * (stride), &amx.data[tile][i_], amx_bytes(tile))
#define TILE_DOTS amx_dots
#define ask_for_tiles() 1
