/* Sums of 16-bit products, through WMMA. Cards before sm_80 have none for bfloat16, and keep the plain kind. */

#include <mma.h>

#include "low_precision.cuh"
#include "tiles.cuh"

template <> struct has_tensor_cores<f16> { static constexpr bool VALUE = true; };
template <> struct has_tensor_cores<bf16> { static constexpr bool VALUE = __CUDA_ARCH__ >= 800; };

namespace wmma = nvcuda::wmma;

template <bool IS_ROW_MAJOR> struct order { typedef wmma::row_major type; };
template <> struct order<false> { typedef wmma::col_major type; };

template <class Fragment, class T> INLINE void load_fragment(Fragment &into, const T *start, int stride) {
    wmma::load_matrix_sync(into, start, stride);
}

/* For bfloat16, NVRTC does not see that the tile is in shared memory, and would load it element by element. */
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800
#define LOAD_FROM_SHARED(side, layout)                                                                            \
    INLINE void load_fragment(wmma::fragment<wmma::matrix_##side, 16, 16, 16, bf16, wmma::layout##_major> &into,  \
                              const bf16 *start, int stride) {                                                    \
        u32 *const pairs = (u32 *)into.x;                                                                         \
        asm volatile("wmma.load." #side ".sync.aligned." #layout ".m16n16k16.shared.bf16 {%0, %1, %2, %3}, [%4], %5;" \
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])                             \
                     : "r"((u32)__cvta_generic_to_shared(start)), "r"(stride)                                     \
                     : "memory");                                                                                 \
    }
LOAD_FROM_SHARED(a, row) LOAD_FROM_SHARED(a, col) LOAD_FROM_SHARED(b, row) LOAD_FROM_SHARED(b, col)
#endif

template <class T, int ROWS, int COLUMNS, bool LEFT_ALONG, bool RIGHT_ALONG>
struct sums<T, ROWS, COLUMNS, LEFT_ALONG, RIGHT_ALONG, true> {
    /* The warps stand in a grid, and each has DOWN by ACROSS fragments. A small product leaves some idle. */
    static constexpr int EDGE = 16, WARPS = THREADS / WARP;
    static constexpr int WARP_ROWS = least(ROWS / EDGE, WARPS / least(COLUMNS / EDGE, 2));
    static constexpr int WARP_COLUMNS = least(COLUMNS / EDGE, WARPS / WARP_ROWS);
    static constexpr int DOWN = ROWS / EDGE / WARP_ROWS, ACROSS = COLUMNS / EDGE / WARP_COLUMNS;
    wmma::fragment<wmma::accumulator, EDGE, EDGE, EDGE, f32> at[DOWN][ACROSS];

    static INLINE bool is_idle() { return threadIdx.x / WARP >= WARP_ROWS * WARP_COLUMNS; }
    static INLINE int row(int i) { return (threadIdx.x / WARP / WARP_COLUMNS * DOWN + i) * EDGE; }
    static INLINE int column(int j) { return (threadIdx.x / WARP % WARP_COLUMNS * ACROSS + j) * EDGE; }

    INLINE sums() {
        UNROLLED for (int i = 0; i < DOWN; i++)
            UNROLLED for (int j = 0; j < ACROSS; j++) wmma::fill_fragment(at[i][j], 0.0f);
    }

    template <int DEPTH, class Left, class Right> INLINE void add(const Left &left, const Right &right) {
        if (is_idle()) return;
        UNROLLED for (int k = 0; k < DEPTH; k += EDGE) {
            wmma::fragment<wmma::matrix_a, EDGE, EDGE, EDGE, T, typename order<LEFT_ALONG>::type> of_left[DOWN];
            wmma::fragment<wmma::matrix_b, EDGE, EDGE, EDGE, T, typename order<!RIGHT_ALONG>::type> of_right;
            UNROLLED for (int i = 0; i < DOWN; i++)
                load_fragment(of_left[i], LEFT_ALONG ? &left.at[row(i)][k] : &left.at[k][row(i)], Left::STRIDE);
            UNROLLED for (int j = 0; j < ACROSS; j++) {
                const T *const start = RIGHT_ALONG ? &right.at[column(j)][k] : &right.at[k][column(j)];
                load_fragment(of_right, start, Right::STRIDE);
                UNROLLED for (int i = 0; i < DOWN; i++) wmma::mma_sync(at[i][j], of_left[i], of_right, at[i][j]);
            }
        }
    }

    template <class Tile> INLINE void write(Tile &into) const {
        if (is_idle()) return;
        UNROLLED for (int i = 0; i < DOWN; i++)
            UNROLLED for (int j = 0; j < ACROSS; j++)
                wmma::store_matrix_sync(&into.at[row(i)][column(j)], at[i][j], Tile::STRIDE, wmma::mem_row_major);
    }
};
