// The activations. Each has a value at x, and a gradient there.
#pragma once

#include <string>
#include <string_view>

#include "../tensor.h"
#include "vector_math.h"

namespace tk::TK_ISA {

struct Identity {
  static TK_INLINE Vec value(Vec x) { return x; }
  static TK_INLINE Vec gradient(Vec upstream, Vec) { return upstream; }
};

struct Relu {
  static TK_INLINE Vec value(Vec x) { return max(Vec{}, x); }
  static TK_INLINE Vec gradient(Vec upstream, Vec x) { return zero_unless(~(x <= 0.0f), upstream); }
};

// x * gate(x), where gate(-x) = 1 - gate(x). Working from the small tail avoids cancellation.
template <class Gate>
struct SelfGated {
  // Past the gate's limit its tail is zero, and its polynomials might overflow.
  static TK_INLINE Vec magnitude(Vec x) { return min(splat(Gate::kLimit), abs(x)); }
  static TK_INLINE Vec value(Vec x) {
    return max(Vec{}, x) - magnitude(x) * Gate::tail(magnitude(x));
  }
  static TK_INLINE Vec gradient(Vec upstream, Vec x) {
    const Vec a = magnitude(x), tail = Gate::tail(a);
    const Vec slope_below = tail - a * Gate::density(a, tail);
    return upstream * (x < 0.0f ? slope_below : 1.0f - slope_below);
  }
};

struct NormalGate {
  static constexpr float kLimit = 16;
  static TK_INLINE Vec tail(Vec a) { return normal_tail(a); }
  static TK_INLINE Vec density(Vec a, Vec) { return exp(a * a * -0.5f) * 0.398942280f; }
};

struct LogisticGate {
  static constexpr float kLimit = 88;
  static TK_INLINE Vec tail(Vec a) {
    const Vec power = exp(-a);
    return power / (1.0f + power);
  }
  static TK_INLINE Vec density(Vec, Vec tail) { return tail * (1.0f - tail); }
};

// (1 + tanh(u)) / 2 is the logistic function of 2u, for u = sqrt(2 / pi) (x + 0.044715 x^3).
struct TanhGate {
  static constexpr float kLimit = 16, kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;
  static TK_INLINE Vec tail(Vec a) { return LogisticGate::tail(a * (a * a * kCubic + kLinear)); }
  static TK_INLINE Vec density(Vec a, Vec tail) {
    return LogisticGate::density(a, tail) * (a * a * (3 * kCubic) + kLinear);
  }
};

template <class Body>
void with_activation(std::string_view name, Body body) {
  if (name == "relu") return body(Relu{});
  if (name == "gelu") return body(SelfGated<NormalGate>{});
  if (name == "gelu_tanh") return body(SelfGated<TanhGate>{});
  if (name == "silu") return body(SelfGated<LogisticGate>{});
  if (name == "identity") return body(Identity{});
  throw ArgumentError("unknown activation '" + std::string(name) + "'");
}

}  // namespace tk::TK_ISA
