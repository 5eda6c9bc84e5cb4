// The activations. Each has a value at x, and a gradient there.
#pragma once

#include <string>
#include <string_view>

#include "../tensor.h"
#include "vector_math.h"

namespace tk::TK_ISA {

// At 89 the exponential is infinite, which closes the gate exactly.
TK_INLINE Vec logistic(Vec x) { return 1.0f / (1.0f + exp(min(splat(89), -x))); }

struct Identity {
  static TK_INLINE Vec value(Vec x) { return x; }
  static TK_INLINE Vec gradient(Vec upstream, Vec) { return upstream; }
};

struct Relu {
  static TK_INLINE Vec value(Vec x) { return max(Vec{}, x); }
  static TK_INLINE Vec gradient(Vec upstream, Vec x) { return zero_unless(~(x <= 0.0f), upstream); }
};

// x times the normal distribution function. Working from its small tail avoids cancellation.
struct Gelu {
  // Past this the tail is zero, and its polynomial might overflow.
  static TK_INLINE Vec magnitude(Vec x) { return min(splat(16), abs(x)); }
  static TK_INLINE Vec value(Vec x) {
    return max(Vec{}, x) - magnitude(x) * normal_tail(magnitude(x));
  }
  static TK_INLINE Vec gradient(Vec upstream, Vec x) {
    const Vec a = magnitude(x), density = exp(a * a * -0.5f) * 0.398942280f;
    const Vec slope_below = normal_tail(a) - a * density;
    return upstream * (x < 0.0f ? slope_below : 1.0f - slope_below);
  }
};

struct Silu {
  static TK_INLINE Vec value(Vec x) { return x * logistic(x); }
  static TK_INLINE Vec gradient(Vec upstream, Vec x) {
    const Vec gate = logistic(x);
    return upstream * (gate + x * gate * (1.0f - gate));
  }
};

// (1 + tanh(u)) / 2 is the logistic function of 2u, for u = sqrt(2 / pi) (x + 0.044715 x^3).
struct GeluTanh {
  static constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;
  static TK_INLINE Vec gate(Vec x) { return logistic(x * (x * x * kCubic + kLinear)); }
  static TK_INLINE Vec value(Vec x) { return x * gate(x); }
  static TK_INLINE Vec gradient(Vec upstream, Vec x) {
    // Where the gate is flat, this factor comes first and is zero, so no power of x overflows.
    const Vec flat = x * gate(x) * (1.0f - gate(x));
    return upstream * (gate(x) + flat * kLinear + flat * x * x * (3 * kCubic));
  }
};

template <class Body>
void with_activation(std::string_view name, Body body) {
  if (name == "relu") return body(Relu{});
  if (name == "gelu") return body(Gelu{});
  if (name == "gelu_tanh") return body(GeluTanh{});
  if (name == "silu") return body(Silu{});
  if (name == "identity") return body(Identity{});
  throw ArgumentError("unknown activation '" + std::string(name) + "'");
}

}  // namespace tk::TK_ISA
