/* What a kernel's text takes from CUDA, for the host's compiler. ../threads.cpp runs its threads. */

extern "C" {
struct emulated_index { unsigned x; };
extern emulated_index threadIdx, blockIdx;
int emulated_barrier(int predicate);
unsigned long long emulated_exchange(unsigned mask, unsigned long long value, int distance);
[[noreturn]] void emulated_refusal(const char *reason);

#define OF_ONE(name) float name##f(float) noexcept; double name(double) noexcept;
OF_ONE(exp) OF_ONE(log) OF_ONE(expm1) OF_ONE(log1p) OF_ONE(tanh) OF_ONE(erf) OF_ONE(sqrt) OF_ONE(fabs) OF_ONE(floor)
OF_ONE(sin) OF_ONE(cos) OF_ONE(tan) OF_ONE(asin) OF_ONE(acos) OF_ONE(atan) OF_ONE(sinh) OF_ONE(cosh) OF_ONE(asinh)
OF_ONE(acosh) OF_ONE(atanh) OF_ONE(rint)
#undef OF_ONE
float fmodf(float, float) noexcept, powf(float, float) noexcept, fmaf(float, float, float) noexcept;
double fmod(double, double) noexcept, pow(double, double) noexcept, fma(double, double, double) noexcept;
}

#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __align__(bytes)
#define __launch_bounds__(threads, blocks)
/* The array that a kernel declares becomes a pointer, to a block of the launch's size between guard pages. */
#define block_memory (*emulated_shared)

template <class To, class From> inline To emulated_bits(From x) {
    To result = {};
    __builtin_memcpy(&result, &x, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return result;
}

#define __float_as_uint emulated_bits<unsigned, float>
#define __uint_as_float emulated_bits<float, unsigned>
#define __double_as_longlong emulated_bits<long long, double>
#define __longlong_as_double emulated_bits<double, long long>
#define __syncthreads() (void)emulated_barrier(1)
#define __syncthreads_and emulated_barrier

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

inline void atomicMax(unsigned long long *place, unsigned long long x) { *place = x > *place ? x : *place; }

template <class T> inline T __shfl_xor_sync(unsigned mask, T value, int distance) {
    return emulated_bits<T>(emulated_exchange(mask, emulated_bits<unsigned long long>(value), distance));
}

template <class Parameter> Parameter emulated_parameter(void (*)(Parameter));

#define EMULATED_ENTRY(kernel)                                                             \
    typedef decltype(emulated_parameter(kernel)) emulated_type;                            \
    extern "C" const unsigned long kernel##_parameter_bytes = sizeof(emulated_type);       \
    extern "C" void kernel##_entry(const void *given) { kernel(*(const emulated_type *)given); }
