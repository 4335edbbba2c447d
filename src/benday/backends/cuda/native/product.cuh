/* One block's tile of a product. An element's address is the sum of an offset across and one along the depth, each of
 * which may stand for several axes. So a convolution's windows are read where they lie, with no im2col buffer. */

#include "tiles.cuh"

/* Its elements lie in runs of RUN, which are ALONG the depth or across it. The block has `count` of its EXTENT.
 * `run_at` loads the run at an offset, or decodes it from a quantized matrix. */
template <int EXTENT, bool ALONG, int RUN, class Stored, class Read, class Across, class Along> struct operand {
    static constexpr int SIZE = EXTENT;
    static constexpr bool IS_ALONG = ALONG;
    template <class T, int DEPTH> using Tile = tile<T, ALONG ? EXTENT : DEPTH, ALONG ? DEPTH : EXTENT>;
    template <int DEPTH> using Fetched = fetched<Stored, ALONG ? EXTENT : DEPTH, ALONG ? DEPTH : EXTENT, RUN>;
    template <int DEPTH> struct Offsets { i64 across[EXTENT], along[DEPTH]; };

    Read run_at;
    int count;
    Across across;
    Along along;

    template <int DEPTH> INLINE void fetch(Fetched<DEPTH> &into, const Offsets<DEPTH> &offsets, int deep) const {
        into.read(ALONG ? count : deep, ALONG ? deep : count, [&](int row, int column) {
            return run_at(offsets.across[ALONG ? row : column] + offsets.along[ALONG ? column : row]);
        });
    }
};

template <int EXTENT, bool ALONG, int RUN, class Stored, class Read, class Across, class Along>
INLINE operand<EXTENT, ALONG, RUN, Stored, Read, Across, Along> side(Read run_at, i64 count, Across across, Along along) {
    return {run_at, (int)least<i64>(count, EXTENT), across, along};
}

/* Sums from `first` to `end` of the depth, in tiles of type T, and leaves the tile of sums at `shared`. The next tiles
 * are on their way while the last are multiplied. */
template <class T, int DEPTH, class Left, class Right>
INLINE void multiply(char *shared, const Left left, const Right right, i64 first, i64 end) {
    struct memory {
        typename Left::template Tile<T, DEPTH> left;
        typename Right::template Tile<T, DEPTH> right;
        typename Left::template Offsets<DEPTH> left_offsets;
        typename Right::template Offsets<DEPTH> right_offsets;
    };
    typedef tile<wide<T>, Left::SIZE, Right::SIZE> Result;
    static_assert(sizeof(memory) <= SHARED_BYTES && sizeof(Result) <= SHARED_BYTES);
    memory &at = *(memory *)shared;
    const int thread = threadIdx.x;
    typename Left::template Fetched<DEPTH> next_left;
    typename Right::template Fetched<DEPTH> next_right;
    sums<T, Left::SIZE, Right::SIZE, Left::IS_ALONG, Right::IS_ALONG> total;

    const auto fetch = [&](i64 depth) {
        const int deep = (int)least<i64>(end - depth, DEPTH);
        if (thread < deep) {
            at.left_offsets.along[thread] = left.along(depth + thread);
            at.right_offsets.along[thread] = right.along(depth + thread);
        }
        __syncthreads();
        left.template fetch<DEPTH>(next_left, at.left_offsets, deep);
        right.template fetch<DEPTH>(next_right, at.right_offsets, deep);
    };

    if (thread < left.count) at.left_offsets.across[thread] = left.across(thread);
    if (thread < right.count) at.right_offsets.across[thread] = right.across(thread);
    fetch(first);
    for (i64 depth = first; depth < end; depth += DEPTH) {
        __syncthreads();
        next_left.write(at.left);
        next_right.write(at.right);
        fetch(depth + DEPTH);
        total.template add<DEPTH>(at.left, at.right);
    }
    __syncthreads();
    total.write(*(Result *)shared);
    __syncthreads();
}
