// Transcendental functions. The polynomials are minimax fits.
#pragma once

#include "simd.h"

namespace tk::TK_ISA {

// e^x for x up to 88, within about 1 ulp. NaN stays NaN, and anything below -88 gives exactly 0.
TK_INLINE Vec exp(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer in the low bits; 127 more makes it a float's exponent.
  constexpr float kRounder = 12582912.0f + 127;
  x = max(splat(-88.0f), x);
  const Vec rounded = x * 1.44269504f + kRounder;
  const Vec r = x - (rounded - kRounder) * 0.693147181f;
  Vec p = r * 1.381446685e-3f + 8.368780548e-3f;
  p = p * r + 4.166839422e-2f;
  p = p * r + 1.666652011e-1f;
  p = p * r + 4.999999341e-1f;
  p = p * r + 1.0f;
  p = p * r + 1.0f;
  return p * (Vec)((WordVec)rounded << 23);
}

// Within 2 ulp. Near zero, where 1 - e^-2x would cancel, it is a polynomial.
TK_INLINE Vec tanh(Vec x) {
  const Vec square = x * x, power = exp(abs(x) * -2.0f);
  Vec p = square * -5.704042525e-3f + 2.063786149e-2f;
  p = p * square - 5.373915650e-2f;
  p = p * square + 1.333143175e-1f;
  p = p * square - 3.333328128e-1f;
  const Vec large = (1.0f - power) / (1.0f + power);
  return abs(x) < 0.625f ? x + x * square * p : x < 0.0f ? -large : large;
}

// The probability that a standard normal exceeds a >= 0, within 1e-7.
TK_INLINE Vec normal_tail(Vec a) {
  Vec p = a * -1.634099459e-6f + 2.349670903e-5f;
  p = p * a - 1.118887229e-4f;
  p = p * a - 1.339566400e-4f;
  p = p * a + 4.943374260e-3f;
  p = p * a - 3.641744464e-2f;
  p = p * a - 3.182901886e-1f;
  p = p * a - 7.978861604e-1f;
  return exp(p * a - 0.693147181f);
}

// What a softmax subtracts: the largest score, unless all are hidden.
TK_INLINE Vec finite_or_zero(Vec row_max) { return zero_unless(row_max != -kInfinity, row_max); }
TK_INLINE Vec reciprocal_or_zero(Vec row_sum) {
  return zero_unless(row_sum != 0.0f, 1.0f / row_sum);
}
// A bias of -inf replaces the score, since adding it to a NaN would leave the NaN.
TK_INLINE Vec add_bias(Vec scores, Vec bias) { return bias == -kInfinity ? bias : scores + bias; }

}  // namespace tk::TK_ISA
