"""What every generated file starts with."""

_PREAMBLE = r"""#ifndef TK_PREAMBLE
#define TK_PREAMBLE
#include <math.h>
#include <stdint.h>
#include <string.h>

/* The fast loops are in GNU assembly. Define TK_PORTABLE to build without them. */
#if defined(__GNUC__) && defined(__thumb2__) && !defined(__ARM_BIG_ENDIAN) && !defined(TK_PORTABLE)
#define TK_THUMB 1
#pragma GCC diagnostic ignored "-Woverlength-strings"
#else
#define TK_THUMB 0
#endif
#if TK_THUMB && defined(__ARM_FEATURE_MVE)
#include <arm_mve.h>
#define TK_HELIUM 1
#else
#define TK_HELIUM 0
#endif
#if TK_THUMB && defined(__ARM_FEATURE_DSP) && defined(__ARM_FEATURE_UNALIGNED)
#include <arm_acle.h>
#define TK_DSP 1
#else
#define TK_DSP 0
#endif

/* Flash is scarce, so the compiler is told not to copy a layer or to unroll a loop. */
#if defined(__clang__)
#define TK_NOINLINE __attribute__((noinline))
#define TK_LOOP _Pragma("nounroll")
#elif defined(__GNUC__) && __GNUC__ >= 8
#define TK_NOINLINE __attribute__((noipa))
#define TK_LOOP _Pragma("GCC unroll 1")
#else
#define TK_NOINLINE
#define TK_LOOP
#endif
/* GCC copies the body of a short loop even so, unless it cannot see the count. */
#define TK_HIDE(x) __asm__("" : "+r"(x))
#if defined(__GNUC__)
#define TK_INLINE static inline __attribute__((always_inline, unused))
#define TK_ALIGNED __attribute__((aligned(4)))
#define TK_MAY_ALIAS __attribute__((may_alias))
#else
#define TK_INLINE static inline
#define TK_ALIGNED
#define TK_MAY_ALIAS
#endif

/* The same bytes of the arena hold tensors of different types, one after another. */
typedef int16_t TK_MAY_ALIAS tk_int16;
typedef int32_t TK_MAY_ALIAS tk_int32;
typedef int64_t TK_MAY_ALIAS tk_int64;
typedef float TK_MAY_ALIAS tk_float;

TK_INLINE int32_t tk_min(int32_t a, int32_t b) { return a < b ? a : b; }
TK_INLINE int32_t tk_max(int32_t a, int32_t b) { return a > b ? a : b; }

#if TK_DSP
#define TK_SATURATE(x, bits) ((int32_t)__builtin_arm_ssat(x, bits))
#else
#define TK_SATURATE(x, bits) tk_min(tk_max(x, -(1 << (bits - 1))), (1 << (bits - 1)) - 1)
#endif

/* TOSA leaves a division by zero, or one that overflows, undefined. Neither may trap. */
TK_INLINE int32_t tk_divide(int32_t a, int32_t b) {
    return b == 0 ? 0 : b == -1 ? (int32_t)(0u - (uint32_t)a) : a / b;
}

TK_INLINE int32_t tk_leading_zeros(int32_t x) {
#if defined(__GNUC__)
    return x ? __builtin_clz((uint32_t)x) : 32;
#else
    int32_t count = 32;
    for (uint32_t rest = (uint32_t)x; rest; rest >>= 1) count--;
    return count;
#endif
}

/* Rounds to the nearest integer, with ties to even, and saturates. */
TK_INLINE int32_t tk_round(float x) {
    if (x >= 2147483648.0f) return INT32_MAX;
    return x > -2147483648.0f ? (int32_t)rintf(x) : x < 0.0f ? INT32_MIN : 0;
}

#if TK_HELIUM
TK_INLINE int32x4_t tk_lanes(void) {
    static const int32_t lanes[4] = {0, 1, 2, 3};
    return vldrwq_s32(lanes);
}
#endif

/* Copies a number of bytes that is known when compiling, between places that do not overlap. */
TK_INLINE void tk_copy(void *to, const void *from, int32_t bytes) {
#if TK_HELIUM
    int8_t *d = (int8_t *)to;
    const int8_t *s = (const int8_t *)from;
    if (bytes > 64) {
        __asm__ volatile(
            "dlstp.8 lr, %[bytes]\n"
            "1: vldrb.8 q0, [%[s]], #16\n"
            "vstrb.8 q0, [%[d]], #16\n"
            "letp lr, 1b\n"
            : [d] "+r"(d), [s] "+r"(s) : [bytes] "r"(bytes) : "lr", "d0", "d1", "memory");
    } else if (bytes >= 16) {
        if (bytes > 16) vstrbq_s8(d, vldrbq_s8(s));
        if (bytes > 32) vstrbq_s8(d + 16, vldrbq_s8(s + 16));
        if (bytes > 48) vstrbq_s8(d + 32, vldrbq_s8(s + 32));
        vstrbq_s8(d + bytes - 16, vldrbq_s8(s + bytes - 16));
    } else
#endif
    memcpy(to, from, (size_t)bytes);
}

TK_INLINE void tk_fill(void *to, int32_t byte, int32_t bytes) {
#if TK_HELIUM
    if (bytes >= 16) {
        int8_t *d = (int8_t *)to;
        const int8x16_t bytes16 = vdupq_n_s8((int8_t)byte);
        TK_LOOP for (int32_t i = 0; i < bytes - 16; i += 16) vstrbq_s8(d + i, bytes16);
        vstrbq_s8(d + bytes - 16, bytes16);
    } else
#endif
    memset(to, byte, (size_t)bytes);
}
#endif
"""


def preamble() -> str:
    """The includes and shared helpers, which a C file needs once."""
    return _PREAMBLE
