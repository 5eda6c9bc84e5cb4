// The AVX-512 intrinsics that simd.h uses, as plain loops, for hosts without them.
#pragma once

#include <bit>
#include <cstdint>

typedef float __m512 __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef uint8_t __m128i __attribute__((vector_size(16)));

constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

#define TK_BY_LANE(Result, lanes, expression)               \
  {                                                         \
    Result result = {};                                     \
    for (int i = 0; i < lanes; ++i) result[i] = expression; \
    return result;                                          \
  }
#define TK_STAND_IN inline __attribute__((noinline))

inline float widened(uint16_t bfloat16) { return std::bit_cast<float>(uint32_t{bfloat16} << 16); }
inline uint16_t rounded(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return (value == value ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

// clang-format off
TK_STAND_IN __m512 _mm512_maskz_loadu_ps(uint16_t mask, const float* from)
  TK_BY_LANE(__m512, 16, mask >> i & 1 ? from[i] : 0)
TK_STAND_IN __m512i _mm512_cvtepu8_epi32(__m128i a) TK_BY_LANE(__m512i, 16, a[i])
TK_STAND_IN __m512i _mm512_cvtepu16_epi32(__m256i a) TK_BY_LANE(__m512i, 16, a[i])
TK_STAND_IN __m512 _mm512_cvtph_ps(__m256i a)
  TK_BY_LANE(__m512, 16, std::bit_cast<_Float16>(uint16_t(a[i])))
TK_STAND_IN __m256i _mm512_cvtps_ph(__m512 a, int)
  TK_BY_LANE(__m256i, 16, std::bit_cast<uint16_t>(_Float16(a[i])))
TK_STAND_IN __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b)
  TK_BY_LANE(__m512, 16, sum[i] + widened(a[2 * i + 1]) * widened(b[2 * i + 1]) +
                             widened(a[2 * i]) * widened(b[2 * i]))
TK_STAND_IN __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low)
  TK_BY_LANE(__m512bh, 32, rounded(i < 16 ? low[i] : high[i - 16]))
TK_STAND_IN __m512bh _mm512_permutexvar_epi16(__m512i order, __m512i a)
  TK_BY_LANE(__m512bh, 32, ((__m512bh)a)[((__m512bh)order)[i] % 32])
TK_STAND_IN __m512i _mm512_madd_epi16(__m512i a, __m512i b)
  TK_BY_LANE(__m512i, 16, int16_t(a[i]) * int16_t(b[i]) + int16_t(a[i] >> 16) * int16_t(b[i] >> 16))
TK_STAND_IN void _mm512_mask_storeu_ps(float* to, uint16_t mask, __m512 a) {
  for (int i = 0; i < 16; ++i) if (mask >> i & 1) to[i] = a[i];
}
typedef uint8_t Bytes __attribute__((vector_size(32)));
TK_STAND_IN Bytes _mm256_maskz_loadu_epi8(uint32_t mask, const void* from)
  TK_BY_LANE(Bytes, 32, mask >> i & 1 ? static_cast<const uint8_t*>(from)[i] : 0)
TK_STAND_IN void _mm256_mask_storeu_epi8(void* to, uint32_t mask, __m256i a) {
  for (int i = 0; i < 32; ++i) if (mask >> i & 1) static_cast<uint8_t*>(to)[i] = ((Bytes)a)[i];
}
// clang-format on
