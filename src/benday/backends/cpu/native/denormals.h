/* Denormal floats can cost a hundred cycles each, and the moments of idle weights decay into them. Training treats
 * them as zero, on every thread alike. */
#ifndef BENDAY_DENORMALS_H
#define BENDAY_DENORMALS_H

#include "kernel.h"

#if defined(__GNUC__) && defined(__x86_64__)
#define FLUSH_DENORMALS 0x8040
INLINE u64 float_mode(void) { u32 mode; __asm__ volatile("stmxcsr %0" : "=m"(mode)); return mode; }
INLINE void set_float_mode(u64 mode) { __asm__ volatile("ldmxcsr %0" : : "m"((u32){(u32)mode}) : "memory"); }
#elif defined(__GNUC__) && defined(__aarch64__)
#define FLUSH_DENORMALS (1 << 24)
INLINE u64 float_mode(void) { u64 mode; __asm__ volatile("mrs %0, fpcr" : "=r"(mode)); return mode; }
INLINE void set_float_mode(u64 mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#define FLUSH_DENORMALS 0
INLINE u64 float_mode(void) { return 0; }
INLINE void set_float_mode(u64 mode) { (void)mode; }
#endif

#endif
