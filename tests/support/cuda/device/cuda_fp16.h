#pragma once

struct __half { unsigned short bits; };

inline float __half2float(__half x) { return emulated_bits<_Float16>(x); }
inline __half __float2half_rn(float x) { return emulated_bits<__half>((_Float16)x); }
inline unsigned short __half_as_ushort(__half x) { return x.bits; }
inline __half __ushort_as_half(unsigned short x) { return {x}; }
