/* Half floats, computed as floats and rounded. Only a fused multiply-add is then rounded twice. */
#pragma once

struct half {
    uint16_t bits;
};

struct half2 {
    uint32_t bits;
};

__forceinline__ __m128 emu_widen(half2 h)
{
    return _mm_cvtph_ps(_mm_cvtsi32_si128(h.bits));
}

__forceinline__ half2 emu_narrow(__m128 f)
{
    return {(uint32_t)_mm_cvtsi128_si32(_mm_cvtps_ph(f, _MM_FROUND_TO_NEAREST_INT))};
}

/* clang-format off */
__forceinline__ half __float2half(float x) { return {_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)}; }
__forceinline__ float __half2float(half h) { return _cvtsh_ss(h.bits); }
__forceinline__ uint16_t __half_as_ushort(half h) { return h.bits; }
__forceinline__ half2 __float22half2_rn(float2 v) { return emu_narrow(__m128{v.x, v.y}); }
__forceinline__ half2 __float2half2_rn(float x) { return __float22half2_rn({x, x}); }
__forceinline__ float2 __half22float2(half2 h) { return {emu_widen(h)[0], emu_widen(h)[1]}; }
__forceinline__ float __low2float(half2 h) { return emu_widen(h)[0]; }
__forceinline__ half2 __low2half2(half2 h) { return {(h.bits & 0xffff) * 0x10001}; }
__forceinline__ half2 __high2half2(half2 h) { return {(h.bits >> 16) * 0x10001}; }
__forceinline__ half2 __lowhigh2highlow(half2 h) { return {h.bits << 16 | h.bits >> 16}; }
__forceinline__ half2 __habs2(half2 h) { return {h.bits & 0x7fff7fff}; }
__forceinline__ half2 operator-(half2 h) { return {h.bits ^ 0x80008000}; }
__forceinline__ half2 operator+(half2 a, half2 b) { return emu_narrow(emu_widen(a) + emu_widen(b)); }
__forceinline__ half2 operator-(half2 a, half2 b) { return emu_narrow(emu_widen(a) - emu_widen(b)); }
__forceinline__ half2 operator*(half2 a, half2 b) { return emu_narrow(emu_widen(a) * emu_widen(b)); }
__forceinline__ half2 __hmul2_rn(half2 a, half2 b) { return a * b; }
/* clang-format on */

__forceinline__ half2 __hfma2(half2 a, half2 b, half2 c)
{
    return emu_narrow(emu_widen(a) * emu_widen(b) + emu_widen(c));
}
