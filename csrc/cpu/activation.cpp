// The one pass that follows a linear layer's product: bias, activation and dropout.
#include <string>

#include "dropout.h"
#include "kernels.h"
#include "rows.h"
#include "vector_math.h"

namespace tk::TK_ISA {
namespace {

// Each has a value, and a gradient given what forward saved and the bias.
struct Identity {
  static TK_INLINE Vec value(Vec x) { return x; }
  static TK_INLINE Vec gradient(Vec upstream, Vec, Vec) { return upstream; }
};

struct Relu {
  static TK_INLINE Vec value(Vec x) { return max(Vec{}, x); }
  static TK_INLINE Vec gradient(Vec upstream, Vec out, Vec) {
    return zero_unless(~(out <= 0.0f), upstream);
  }
};

// x * gate(x), where gate(-x) = 1 - gate(x). Working from the small tail avoids cancellation.
template <class Gate>
struct Gated {
  // Past this both tails are zero, and their polynomials might overflow.
  static TK_INLINE Vec magnitude(Vec x) { return min(splat(16), abs(x)); }
  static TK_INLINE Vec value(Vec x) {
    return max(Vec{}, x) - magnitude(x) * Gate::tail(magnitude(x));
  }
  static TK_INLINE Vec gradient(Vec upstream, Vec product, Vec bias) {
    const Vec x = product + bias, a = magnitude(x), tail = Gate::tail(a);
    const Vec slope_below = tail - a * Gate::density(a, tail);
    return upstream * (x < 0.0f ? slope_below : 1.0f - slope_below);
  }
};

struct NormalGate {
  static TK_INLINE Vec tail(Vec a) { return normal_tail(a); }
  static TK_INLINE Vec density(Vec a, Vec) { return exp(a * a * -0.5f) * 0.398942280f; }
};

// (1 + tanh(u)) / 2 is the logistic function of 2u, for u = sqrt(2 / pi) (x + 0.044715 x^3).
struct TanhGate {
  static constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;
  static TK_INLINE Vec tail(Vec a) {
    const Vec power = exp(a * (a * a * -kCubic - kLinear));
    return power / (1.0f + power);
  }
  static TK_INLINE Vec density(Vec a, Vec tail) {
    return tail * (1.0f - tail) * (a * a * (3 * kCubic) + kLinear);
  }
};

template <class Body>
void with_activation(std::string_view name, bool drops, Body body) {
  with_flag(drops, [&](auto flag) {
    if (name == "relu") return body(Relu{}, flag);
    if (name == "gelu") return body(Gated<NormalGate>{}, flag);
    if (name == "gelu_tanh") return body(Gated<TanhGate>{}, flag);
    if (name == "identity") return body(Identity{}, flag);
    throw ArgumentError("unknown activation '" + std::string(name) + "'");
  });
}

}  // namespace

void activation_forward(int threads, Out out, In input, In bias, In seed, double dropout_p,
                        std::string_view name) {
  const int64_t width = input.size(-1), rows = input.rows();
  const Parameter biases(bias, 0);
  const auto shift = biases.view();
  with_activation(name, bool(seed), [&](auto activation, auto drops) {
    split_evenly(threads_for(threads, rows, rows * width), rows,
                 [=](int, int64_t begin, int64_t end) {
                   const Dropout dropout(seed, dropout_p);
                   Rows inputs(input), outs(out);
                   for (int64_t row = begin; row < end; ++row) {
                     const float* x = inputs.read(row);
                     float* y = outs.begin_write(row);
                     const auto hash = drops ? dropout.row(row) : Dropout::Row{};
                     for_each_vec(width, [&](int64_t i, auto part) TK_LAMBDA {
                       const Vec value = activation.value(load(x + i, part) + shift.at(i, part));
                       store(y + i, drops ? value * dropout.factors(hash, i) : value, part);
                     });
                     outs.end_write(row);
                   }
                 });
  });
}

void activation_backward(int threads, Out grad_input, Out grad_bias, In grad_out, In saved, In bias,
                         In seed, double dropout_p, std::string_view name) {
  const int64_t width = grad_out.size(-1), rows = grad_out.rows();
  const int shares = threads_for(threads, rows, rows * width);
  const Parameter biases(bias, 0);
  const auto shift = biases.view();
  ColumnSums bias_sums(shares, width);
  with_activation(name, bool(seed), [&](auto activation, auto drops) {
    split_evenly(shares, rows, [=, &bias_sums](int share, int64_t begin, int64_t end) {
      const Dropout dropout(seed, dropout_p);
      Rows grad_inputs(grad_input), grad_outs(grad_out), saveds(saved);
      float* grad_shift = bias_sums.start(share);
      for (int64_t row = begin; row < end; ++row) {
        const float *dy = grad_outs.read(row), *x = saved ? saveds.read(row) : dy;
        float* dx = grad_inputs.begin_write(row);
        const auto hash = drops ? dropout.row(row) : Dropout::Row{};
        for_each_vec(width, [&](int64_t i, auto part) TK_LAMBDA {
          Vec grad = load(dy + i, part);
          if (drops) grad *= dropout.factors(hash, i);
          grad = activation.gradient(grad, load(x + i, part), shift.at(i, part));
          store(dx + i, grad, part);
          store(grad_shift + i, load(grad_shift + i) + grad);
        });
        grad_inputs.end_write(row);
        bias_sums.finish_row(share, row, end);
      }
    });
  });
  bias_sums.write(grad_bias);
}

}  // namespace tk::TK_ISA
