#pragma once

struct __nv_bfloat16 { unsigned short bits; };

inline float __bfloat162float(__nv_bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }
inline unsigned short __bfloat16_as_ushort(__nv_bfloat16 x) { return x.bits; }
inline __nv_bfloat16 __ushort_as_bfloat16(unsigned short x) { return {x}; }

inline __nv_bfloat16 __float2bfloat16_rn(float x) {
    const unsigned high = __float_as_uint(x) >> 16, low = __float_as_uint(x) & 0xffff;
    return {(unsigned short)(x != x ? 0x7fff : high + (low > 0x8000 || (low == 0x8000 && high % 2)))};
}
