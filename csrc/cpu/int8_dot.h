// Dot products of bytes, four to a lane. A weight arrives as its integer plus 128.
//
// Each kind says how it holds four weights a lane, and four inputs that all lanes share. The
// instructions that only some CPUs of an instruction set have are chosen at run time.
#pragma once

#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "simd.h"

namespace tk::TK_ISA {

constexpr int kWeightOffset = 128;

struct ByteInputs {
  using Input = int8_t;
  using Inputs = IntVec;
  static TK_INLINE void store_inputs(Input* to, IntVec values) {
    typedef int8_t Stored __attribute__((vector_size(kLanes), aligned(1)));
#if defined(__AVX512F__)  // GCC would narrow one lane at a time
    *reinterpret_cast<Stored*>(to) = (Stored)_mm512_cvtepi32_epi8((__m512i)values);
#else
    *reinterpret_cast<Stored*>(to) = __builtin_convertvector(narrow((WordVec)values), Stored);
#endif
  }
  static TK_INLINE Inputs load_inputs(const Input* from) {
    return IntVec{} + read_bytes<int32_t>(from);
  }
};

#if defined(__aarch64__)

template <bool HasSdot>
struct NeonDot : ByteInputs {
  static constexpr int kRows = 5, kVecs = 4, kOffsetInSums = 0;
  using Weights = int8x16_t;
  static TK_INLINE Weights load_weights(const uint8_t* from) {
    return (Weights)veorq_u8(vld1q_u8(from), vdupq_n_u8(kWeightOffset));
  }
  static TK_INLINE IntVec add(IntVec sums, Weights weights, Inputs inputs) {
    if constexpr (HasSdot) {
      asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
          : "+w"(sums)
          : "w"(weights), "w"(inputs));
      return sums;
    }
    // Inputs stop at 127, so the sum of two products fits 16 bits.
    const int8x16_t bytes = (int8x16_t)inputs;
    const int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8(bytes));
    return (IntVec)vpadalq_s16((int32x4_t)sums, vpaddq_s16(low, vmull_high_s8(weights, bytes)));
  }
};

template <class Body>
void with_int8_dot(Body body) {
  getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? body(NeonDot<true>{}) : body(NeonDot<false>{});
}

#else

// In 16 bits, since the older product of bytes saturates: the even bytes, and then the odd ones.
struct WideDot {
  static constexpr int kRows = kLanes == 8 ? 4 : 5, kVecs = kLanes == 8 ? 2 : 4;
  static constexpr int kOffsetInSums = kWeightOffset;
  struct Halves {
    IntVec even, odd;
  };
  struct EvenFirst {
    static constexpr int lane(int i) { return (i & ~3) | (i & 1) << 1 | (i & 2) >> 1; }
  };
  using Input = int16_t;
  using Inputs = Halves;
  using Weights = Halves;

  static TK_INLINE void store_inputs(Input* to, IntVec values) {
    const WordVec ordered = (WordVec)shuffle<EvenFirst>((Vec)values, (Vec)values);
    *reinterpret_cast<StoredHalfWordVec*>(to) = narrow(ordered & 0xFFFFu);
  }
  static TK_INLINE Inputs load_inputs(const Input* from) {
    return {IntVec{} + read_bytes<int32_t>(from), IntVec{} + read_bytes<int32_t>(from + 2)};
  }
  static TK_INLINE Weights load_weights(const uint8_t* from) {
    typedef uint16_t Pairs __attribute__((vector_size(4 * kLanes)));
    const Pairs pairs = read_bytes<Pairs>(from);
    return {(IntVec)(pairs & 0xFF), (IntVec)(pairs >> 8)};
  }
  static TK_INLINE IntVec multiply_pairs(IntVec a, IntVec b) {
#if TK_LANES == 16
    return (IntVec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#else
    return (IntVec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
  }
  static TK_INLINE IntVec add(IntVec sums, Weights weights, Inputs inputs) {
    return sums + multiply_pairs(weights.even, inputs.even) +
           multiply_pairs(weights.odd, inputs.odd);
  }
};

#ifdef __AVX512F__
struct VnniDot : ByteInputs {
  static constexpr int kRows = 6, kVecs = 4, kOffsetInSums = kWeightOffset;
  using Weights = IntVec;
  static TK_INLINE Weights load_weights(const uint8_t* from) { return read_bytes<IntVec>(from); }
  static TK_INLINE IntVec add(IntVec sums, Weights weights, Inputs inputs) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
  }
};
#endif

template <class Body>
void with_int8_dot(Body body) {
#ifdef __AVX512F__
  if (__builtin_cpu_supports("avx512vnni")) return body(VnniDot{});
#endif
  body(WideDot{});
}

#endif

}  // namespace tk::TK_ISA
