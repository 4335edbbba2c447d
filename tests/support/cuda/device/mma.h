/* WMMA. Which thread holds which element is not specified, so here the first of a warp holds them all. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major { static constexpr bool BY_ROWS = true; };
struct col_major { static constexpr bool BY_ROWS = false; };
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int M, int N, int K, class T, class Order = void> struct fragment {
    static_assert(M == 16 && N == 16 && K == 16);
    float hidden[16][16];
};

inline float widened(__half x) { return __half2float(x); }
inline float widened(__nv_bfloat16 x) { return __bfloat162float(x); }

/* The whole warp must make the call, with equal arguments. */
inline bool leads(const void *start, unsigned long stride_bytes) {
    const unsigned long long own = (unsigned long)start ^ stride_bytes << 48;
    if (emulated_exchange(~0u, own, threadIdx.x % 32) != own) emulated_refusal("a warp's WMMA arguments differ");
    if ((unsigned long)start % 32 || stride_bytes % 16) emulated_refusal("a WMMA matrix is not aligned");
    return threadIdx.x % 32 == 0;
}

template <class Fragment> void fill_fragment(Fragment &into, float x) {
    for (int i = 0; i < 256 && threadIdx.x % 32 == 0; i++) into.hidden[i / 16][i % 16] = x;
}

template <class Use, class T, class Order>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Order> &into, const T *start, unsigned stride) {
    if (!leads(start, stride * sizeof(T))) return;
    for (int i = 0; i < 16; i++)
        for (int j = 0; j < 16; j++) into.hidden[i][j] = widened(start[Order::BY_ROWS ? i * stride + j : j * stride + i]);
}

typedef fragment<accumulator, 16, 16, 16, float> sums;

template <class T, class Left, class Right>
void mma_sync(sums &into, const fragment<matrix_a, 16, 16, 16, T, Left> &a,
              const fragment<matrix_b, 16, 16, 16, T, Right> &b, const sums &before) {
    if (!leads(nullptr, 0)) return;
    for (int i = 0; i < 16; i++)
        for (int j = 0; j < 16; j++) {
            float total = before.hidden[i][j];
            for (int k = 0; k < 16; k++) total += a.hidden[i][k] * b.hidden[k][j];
            into.hidden[i][j] = total;
        }
}

inline void store_matrix_sync(float *start, const sums &from, unsigned stride, layout_t layout) {
    if (!leads(start, stride * sizeof(float))) return;
    for (int i = 0; i < 16; i++)
        for (int j = 0; j < 16; j++) start[layout == mem_row_major ? i * stride + j : j * stride + i] = from.hidden[i][j];
}

}
