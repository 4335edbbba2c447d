/* The matmul core and the routines around it, for the type that matmul.h is given. Each type's is built by itself,
 * when an executable first needs it. */
#include "matmul.h"

#include "attention.h"
#if defined(DOUBLES) || defined(ROUNDS_OPERANDS) || defined(INTEGERS)
#define multiply_gemv 0
#define decode 0
#else
#include "thin.h"
#include "blocks.h"
#endif

#ifdef ROUNDS_OPERANDS
EXPORTED const struct core_f32 benday_core_bf16 = {pack, multiply, attention, multiply_gemv, decode};
#elif defined(INTEGERS)
EXPORTED const struct core_f32 benday_core_i16 = {pack, multiply, attention, multiply_gemv, decode, complete};
#else
EXPORTED const struct NAMED(core) NAMED(benday_core) = {pack, multiply, attention, multiply_gemv, decode};
#endif
