/* What every generated kernel starts from. ../writer.py has the same numbers. */

typedef float f32;
typedef double f64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define _Alignas(bytes) /* the printer asks it of small arrays, which are registers here */

constexpr int THREADS = 256, WARP = 32, PACK = 4, CHECKING_THREADS = 8192, POSITION_BITS = 40;
constexpr u32 WHOLE_WARP = 0xffffffffu;

/* Whether a launch is to do anything. The host reads nothing during a step, so the device decides.
 *
 * words[0] is zero, or the complement of the first fault's sequence and position. Each later word says how many
 * iterations of a region may run. The values at fault lie just before the words. */
struct gate {
    u64 *words;
    i64 word, iteration, sequence;

    /* A check goes on past its own faults, since another thread may have an earlier one. */
    INLINE bool is_open() const {
        return (i64)(~words[0] >> POSITION_BITS) >= sequence && (!word || iteration < (i64)words[word]);
    }

    /* A thread may call it once, for a position that is its own number modulo CHECKING_THREADS. */
    INLINE void fail(i64 position, f64 value) const {
        ((f64 *)words)[position % CHECKING_THREADS - CHECKING_THREADS] = value;
        atomicMax(words, ~((u64)sequence << POSITION_BITS | position));
    }
};

template <int OPERANDS, int ARGUMENTS> struct parameters {
    struct gate gate;
    char *operands[OPERANDS];
    i64 arguments[ARGUMENTS];
};

/* What one block of a joined launch does. ../joining.py describes the table. */
struct member { int function, first_operand, first_argument; i64 task; };

INLINE member member_of(const i64 *table, i64 block) {
    int low = 0, high = (int)table[0] - 1;
    while (low < high) {
        const int middle = (low + high) / 2;
        if (block < table[1 + 4 * middle]) high = middle;
        else low = middle + 1;
    }
    const i64 *const row = table + 1 + 4 * low;
    return {(int)row[1], (int)row[2], (int)row[3], block - (low ? row[-4] : 0)};
}

/* Neighbours that move in one instruction. */
template <class T, int COUNT> struct alignas(COUNT * sizeof(T) < 16 ? COUNT * sizeof(T) : 16) pack { T at[COUNT]; };

template <class T> INLINE void load_pack(T *registers, const T *memory) {
    const pack<T, PACK> all = *(const pack<T, PACK> *)memory;
    UNROLLED for (int i = 0; i < PACK; i++) registers[i] = all.at[i];
}

template <class T> INLINE void store_pack(T *memory, const T *registers) {
    pack<T, PACK> all;
    UNROLLED for (int i = 0; i < PACK; i++) all.at[i] = registers[i];
    *(pack<T, PACK> *)memory = all;
}

/* How a type is computed with. low_precision.cuh adds those for which that is another type. */
template <class T> struct format {
    typedef T wide;
    static INLINE T widened(T x) { return x; }
    static INLINE T rounded(T x) { return x; }
};

template <class T> using wide = typename format<T>::wide;
template <class T> INLINE wide<T> widen(T x) { return format<T>::widened(x); }

template <class To, class From> struct conversion {
    static INLINE To of(From x) { return format<To>::rounded((wide<To>)widen(x)); }
};
template <class T> struct conversion<T, T> {
    static INLINE T of(T x) { return x; }
};
template <class To, class From> INLINE To convert(From x) { return conversion<To, From>::of(x); }

template <class T> INLINE constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T> INLINE constexpr T most(T a, T b) { return a > b ? a : b; }

/* Gives all of a team the combination of their values, in a fixed order. Its members lie STRIDE threads apart, and the
 * whole block calls it. */
template <int TEAM, int STRIDE, class T, class Combine> INLINE T over_team(T value, Combine combine, char *shared) {
    constexpr int END = TEAM * STRIDE, STEP = most(STRIDE, WARP);
    UNROLLED for (int distance = STRIDE; distance < least(END, WARP); distance *= 2)
        value = combine(value, (T)__shfl_xor_sync(WHOLE_WARP, value, distance));
    if constexpr (END > STEP) {
        T *const values = (T *)shared;
        const int first = threadIdx.x / END * END + threadIdx.x % STEP;
        values[threadIdx.x] = value;
        __syncthreads();
        value = values[first];
        UNROLLED for (int other = STEP; other < END; other += STEP) value = combine(value, values[first + other]);
        __syncthreads();
    }
    return value;
}

#include "scalar.cuh"
