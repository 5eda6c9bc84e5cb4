// The vector type. Arithmetic is the compiler's vector extension; only what that cannot say well
// (partial loads, widening, half floats, bf16 dot products) is written for each instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__aarch64__)
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

#define TK_INLINE inline __attribute__((always_inline))
#define TK_LAMBDA __attribute__((always_inline))
#define TK_UNROLL _Pragma("GCC unroll 32")

namespace tk::TK_ISA {

constexpr int kLanes = TK_LANES;
constexpr int kRegisters = kLanes == 8 ? 16 : 32;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t IntVec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t WordVec __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfWordVec __attribute__((vector_size(2 * kLanes)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class To>
TK_INLINE To read_bytes(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

template <int... Lane>
constexpr IntVec lane_numbers(std::integer_sequence<int, Lane...>) {
  return IntVec{Lane...};
}
constexpr IntVec kLaneIndex = lane_numbers(std::make_integer_sequence<int, kLanes>());

#if TK_LANES == 16

TK_INLINE Vec load_first(const float* from, int count) {
  return (Vec)_mm512_maskz_loadu_ps((1u << count) - 1, from);
}
TK_INLINE void store_first(float* to, Vec value, int count) {
  _mm512_mask_storeu_ps(to, (1u << count) - 1, (__m512)value);
}
TK_INLINE WordVec widen_bytes(const void* from) {
  return (WordVec)_mm512_cvtepu8_epi32(read_bytes<__m128i>(from));
}
TK_INLINE WordVec widen(HalfWordVec value) {
  return (WordVec)_mm512_cvtepu16_epi32((__m256i)value);
}
TK_INLINE Vec from_float16(HalfWordVec value) { return (Vec)_mm512_cvtph_ps((__m256i)value); }
TK_INLINE HalfWordVec to_float16(Vec value) {
  return (HalfWordVec)_mm512_cvtps_ph((__m512)value, _MM_FROUND_TO_NEAREST_INT);
}
TK_INLINE HalfWordVec narrow(WordVec value) { return __builtin_convertvector(value, HalfWordVec); }
TK_INLINE HalfWordVec load_bytes(const void* from, int count) {
  return (HalfWordVec)_mm256_maskz_loadu_epi8((1u << count) - 1, from);
}
TK_INLINE void store_bytes(void* to, HalfWordVec value, int count) {
  _mm256_mask_storeu_epi8(to, (1u << count) - 1, (__m256i)value);
}

#elif TK_LANES == 8

TK_INLINE Vec load_first(const float* from, int count) {
  return _mm256_maskload_ps(from, (__m256i)(kLaneIndex < count));
}
// Not vmaskmovps, which is microcoded on AMD.
TK_INLINE void store_first(float* to, Vec value, int count) {
  __m128 rest = _mm256_castps256_ps128(value);
  if (count & 4) {
    _mm_storeu_ps(to, rest);
    rest = _mm256_extractf128_ps(value, 1), to += 4;
  }
  if (count & 2) {
    std::memcpy(to, &rest, 8);
    rest = _mm_movehl_ps(rest, rest), to += 2;
  }
  if (count & 1) *to = rest[0];
}
TK_INLINE WordVec widen_bytes(const void* from) {
  return (WordVec)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read_bytes<int64_t>(from)));
}
TK_INLINE WordVec widen(HalfWordVec value) {
  return (WordVec)_mm256_cvtepu16_epi32((__m128i)value);
}
TK_INLINE Vec from_float16(HalfWordVec value) { return _mm256_cvtph_ps((__m128i)value); }
TK_INLINE HalfWordVec to_float16(Vec value) {
  return (HalfWordVec)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}
TK_INLINE HalfWordVec narrow(WordVec value) {
  const __m256i words = (__m256i)value;
  return (HalfWordVec)_mm_packus_epi32(_mm256_castsi256_si128(words),
                                       _mm256_extracti128_si256(words, 1));
}

#else

TK_INLINE Vec load_first(const float* from, int count) {
  return Vec{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}
TK_INLINE void store_first(float* to, Vec value, int count) {
  to[0] = value[0];
  if (count > 1) to[1] = value[1];
  if (count > 2) to[2] = value[2];
}
TK_INLINE WordVec widen(HalfWordVec value) { return (WordVec)vmovl_u16((uint16x4_t)value); }
TK_INLINE WordVec widen_bytes(const void* from) {
  return widen((HalfWordVec)vget_low_u16(vmovl_u8(vcreate_u8(read_bytes<uint32_t>(from)))));
}
TK_INLINE Vec from_float16(HalfWordVec value) { return (Vec)vcvt_f32_f16((float16x4_t)value); }
TK_INLINE HalfWordVec to_float16(Vec value) {
  return (HalfWordVec)vcvt_f16_f32((float32x4_t)value);
}
TK_INLINE HalfWordVec narrow(WordVec value) { return (HalfWordVec)vmovn_u32((uint32x4_t)value); }

#endif

#if TK_LANES != 16
// In pieces, and not by memcpy: a call makes the loop around it save all its vector registers.
TK_INLINE HalfWordVec load_bytes(const void* from, int count) {
  const char* rest = static_cast<const char*>(from) + (count & 8);
  uint64_t bits = 0;  // of the rest, from its last piece to its first
  if (count & 1) bits = read_bytes<uint8_t>(rest + (count & 6));
  if (count & 2) bits = bits << 16 | read_bytes<uint16_t>(rest + (count & 4));
  if (count & 4) bits = bits << 32 | read_bytes<uint32_t>(rest);
  typedef uint64_t Halves __attribute__((vector_size(16)));
  const Halves halves = count & 8 ? Halves{read_bytes<uint64_t>(from), bits} : Halves{bits, 0};
  return read_bytes<HalfWordVec>(&halves);
}
// `count` is even.
TK_INLINE void store_bytes(void* to, HalfWordVec value, int count) {
  typedef uint64_t Words __attribute__((vector_size(2 * kLanes)));
  char* rest = static_cast<char*>(to);
  uint64_t bits = ((Words)value)[0];
  if (count & 8) std::memcpy(rest, &bits, 8), rest += 8, bits = ((Words)value)[kLanes / 8];
  if (count & 4) std::memcpy(rest, &bits, 4), rest += 4, bits >>= 32;
  if (count & 2) std::memcpy(rest, &bits, 2);
}
#endif

// A lane holds two bf16 numbers as a pair, the first in its low half.
#ifdef TK_BF16_DOT
constexpr bool kHasPairs = true;
TK_INLINE Vec add_pair_products(Vec sum, Vec left, Vec right) {
  return (Vec)_mm512_dpbf16_ps((__m512)sum, (__m512bh)left, (__m512bh)right);
}
// The elements of `low` and then of `high`, rounded, two neighbours to a lane.
TK_INLINE Vec pair_neighbours(Vec low, Vec high) {
  return (Vec)_mm512_cvtne2ps_pbh((__m512)high, (__m512)low);
}
// Lane i holds first[i] and second[i], rounded.
TK_INLINE Vec pair_lanes(Vec first, Vec second) {
  const IntVec order = kLaneIndex | (kLaneIndex + kLanes) << 16;
  return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)pair_neighbours(first, second));
}
#else
constexpr bool kHasPairs = false;
Vec add_pair_products(Vec, Vec, Vec);
Vec pair_neighbours(Vec, Vec);
Vec pair_lanes(Vec, Vec);
#endif

TK_INLINE Vec splat(float value) { return value - Vec{}; }
// Both give `b` if either is NaN. Given a constant, GCC would compare and blend instead.
#if defined(__AVX512F__)
TK_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
TK_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
#elif TK_LANES == 8
TK_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
TK_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
TK_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
TK_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif
TK_INLINE Vec abs(Vec a) { return (Vec)((WordVec)a & 0x7FFFFFFFu); }
TK_INLINE Vec zero_unless(IntVec keep, Vec value) { return (Vec)(keep & (IntVec)value); }

constexpr int64_t ceil_div(int64_t count, int64_t step) { return (count + step - 1) / step; }
constexpr int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

// To nearest, ties to even.
TK_INLINE HalfWordVec to_bfloat16(Vec value) {
  if constexpr (kHasPairs) {
    const Vec twice = pair_neighbours(value, value);
    return read_bytes<HalfWordVec>(&twice);
  }
  const WordVec bits = (WordVec)value;
  return narrow((value == value ? bits + 0x7FFFu + (bits >> 16 & 1u) : bits | 0x400000u) >> 16);
}

// How much of a vector lies inside a row. Loads give zeros past its end.
struct Whole {};
struct First {
  int count;  // below kLanes
};

TK_INLINE Vec load(const float* from, Whole = {}) { return read_bytes<Vec>(from); }
TK_INLINE Vec load(const BFloat16* from, Whole = {}) {
  return (Vec)(widen(read_bytes<HalfWordVec>(from)) << 16);
}
TK_INLINE Vec load(const Float16* from, Whole = {}) {
  return from_float16(read_bytes<HalfWordVec>(from));
}
// A bool mask reads as the bias it stands for.
TK_INLINE Vec load(const bool* from, Whole = {}) {
  return zero_unless(widen_bytes(from) == 0, splat(-kInfinity));
}
TK_INLINE Vec load(const float* from, First part) { return load_first(from, part.count); }
template <class T>
TK_INLINE Vec load(const T* from, First part) {
  const HalfWordVec padded = load_bytes(from, part.count * sizeof(T));
  return load(reinterpret_cast<const T*>(&padded));
}

// Typed stores, unlike memcpy, tell the compiler that no pointer or size has changed.
typedef float StoredVec __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef uint16_t StoredHalfWordVec __attribute__((vector_size(2 * kLanes), aligned(2)));

TK_INLINE void store(float* to, Vec value, Whole = {}) {
  *reinterpret_cast<StoredVec*>(to) = value;
}
TK_INLINE void store(BFloat16* to, Vec value, Whole = {}) {
  *reinterpret_cast<StoredHalfWordVec*>(to) = to_bfloat16(value);
}
TK_INLINE void store(Float16* to, Vec value, Whole = {}) {
  *reinterpret_cast<StoredHalfWordVec*>(to) = to_float16(value);
}
TK_INLINE void store(float* to, Vec value, First part) { store_first(to, value, part.count); }
template <class T>
TK_INLINE void store(T* to, Vec value, First part) {
  HalfWordVec padded;
  store(reinterpret_cast<T*>(&padded), value);
  store_bytes(to, padded, part.count * sizeof(T));
}

TK_INLINE Vec pad(Vec value, Whole, float) { return value; }
TK_INLINE Vec pad(Vec value, First part, float filler) {
  return kLaneIndex < part.count ? value : splat(filler);
}

// Calls body(offset, part) over `count` elements.
template <class Body>
TK_INLINE void for_each_vec(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, Whole{});
  if (i < count) body(i, First{int(count - i)});
}

// For reductions: calls body(offset, part, chain), where consecutive calls name different chains,
// so that one addition need not wait for the last.
constexpr int kChains = 4;
template <class Body>
TK_INLINE void for_each_vec_chained(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
    TK_UNROLL for (int chain = 0; chain < kChains; ++chain)
        body(i + chain * kLanes, Whole{}, chain);
  }
  for_each_vec(count - i, [&](int64_t rest, auto part) TK_LAMBDA { body(i + rest, part, 0); });
}

// Lane i of the result is lane Pick::lane(i) of `a` followed by `b`.
template <class Pick, int... Lane>
TK_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(Lane)...);
#else
  return __builtin_shuffle(a, b, IntVec{Pick::lane(Lane)...});
#endif
}
template <class Pick>
TK_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>());
}

// Within each group of `Group` lanes, interleaves runs of `Run` lanes from one half of a and of b.
template <int Run, int Group, int Half>
struct Interleave {
  static constexpr int lane(int i) {
    const int run = i % Group / Run;
    return run % 2 * kLanes + i / Group * Group + Half * Group / 2 + run / 2 * Run + i % Run;
  }
};

template <int Run, int Group, int Distance>
TK_INLINE void interleave_rows(Vec (&rows)[kLanes]) {
  TK_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & Distance) continue;
    const Vec a = rows[i], b = rows[i + Distance];
    rows[i] = shuffle<Interleave<Run, Group, 0>>(a, b);
    rows[i + Distance] = shuffle<Interleave<Run, Group, 1>>(a, b);
  }
}

// Transposes each 4 x 4 block, and then moves whole blocks: every step is one instruction.
TK_INLINE void transpose(Vec (&rows)[kLanes]) {
  interleave_rows<1, 4, 2>(rows);
  interleave_rows<1, 4, 1>(rows);
  if constexpr (kLanes >= 8) interleave_rows<4, std::min(kLanes, 8), 4 % kLanes>(rows);
  if constexpr (kLanes >= 16) interleave_rows<8, kLanes, 8 % kLanes>(rows);
}

template <int Distance>
struct Partner {
  static constexpr int lane(int i) { return i ^ Distance; }
};

template <int Distance = kLanes / 2, class Combine>
TK_INLINE float reduce(Vec value, Combine combine) {
  value = combine(value, shuffle<Partner<Distance>>(value, value));
  if constexpr (Distance == 1) {
    return value[0];
  } else {
    return reduce<Distance / 2>(value, combine);
  }
}
TK_INLINE float sum_of(Vec value) {
  return reduce(value, [](Vec a, Vec b) TK_LAMBDA { return a + b; });
}
TK_INLINE float max_of(Vec value) {
  return reduce(value, [](Vec a, Vec b) TK_LAMBDA { return max(a, b); });
}

// The first four lanes receive the sums of these vectors, in a third of the steps of four sums.
TK_INLINE Vec sums_of_four(const Vec (&four)[4]) {
  const auto fold = []<int Run>(Vec a, Vec b) TK_LAMBDA {
    return shuffle<Interleave<Run, 4, 0>>(a, b) + shuffle<Interleave<Run, 4, 1>>(a, b);
  };
  Vec sums = fold.operator()<2>(fold.operator()<1>(four[0], four[1]),
                                fold.operator()<1>(four[2], four[3]));
  if constexpr (kLanes >= 16) sums += shuffle<Partner<8 % kLanes>>(sums, sums);
  if constexpr (kLanes >= 8) sums += shuffle<Partner<4 % kLanes>>(sums, sums);
  return sums;
}

}  // namespace tk::TK_ISA
