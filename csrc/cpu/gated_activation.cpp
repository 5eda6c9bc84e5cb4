// activation(gate) * up. Each element is read once, so rows are used in their own dtype.
#include "activation.h"
#include "dropout.h"
#include "kernels.h"
#include "rows.h"

namespace tk::TK_ISA {
namespace {

template <class T>
TK_INLINE T* row_of(const Tensor& matrix, int64_t row) {
  return matrix ? matrix.as<T>() + row * matrix.stride(0) : nullptr;
}

// Calls body(activation, a value of the element type, dropout, row) for each row of `gate`.
template <class Body>
void for_each_row(int threads, In gate, In seed, double dropout_p, std::string_view name,
                  Body body) {
  const int64_t rows = gate.size(0);
  with_activation(name, [&](auto activation) {
    with_floats(gate, [&]<class T>(T*) {
      split_evenly(threads_for(threads, rows, gate.numel()), rows,
                   [&](int, int64_t begin, int64_t end) {
                     const Dropout dropout(seed, dropout_p);
                     for (int64_t row = begin; row < end; ++row)
                       body(activation, T{}, dropout, row);
                   });
    });
  });
}

}  // namespace

void gated_activation_forward(int threads, Out out, In gate, In up, In seed, double dropout_p,
                              std::string_view name) {
  require_dtype(gate.dtype, out, up);
  const int64_t width = gate.size(1);
  for_each_row(threads, gate, seed, dropout_p, name,
               [&]<class T>(auto activation, T, const Dropout& dropout, int64_t row) {
                 const T *g = row_of<T>(gate, row), *u = row_of<T>(up, row);
                 T* y = row_of<T>(out, row);
                 const bool drops = bool(dropout);
                 const auto hash = drops ? dropout.row(row) : Dropout::Row{};
                 for_each_vec(width, [&](int64_t i, auto part) TK_LAMBDA {
                   fetch_ahead(g + i, u + i, y + i);
                   Vec value = activation.value(load(g + i, part)) * load(u + i, part);
                   if (drops) value *= dropout.factors(hash, i);
                   store(y + i, value, part);
                 });
               });
}

void gated_activation_backward(int threads, Out grad_gate, Out grad_up, Out out, In grad_out,
                               In gate, In up, In seed, double dropout_p, std::string_view name) {
  require_dtype(gate.dtype, grad_gate, grad_up, out, grad_out, up);
  const int64_t width = gate.size(1);
  for_each_row(
      threads, gate, seed, dropout_p, name,
      [&]<class T>(auto activation, T, const Dropout& dropout, int64_t row) {
        const T *dy = row_of<T>(grad_out, row), *g = row_of<T>(gate, row), *u = row_of<T>(up, row);
        T *dg = row_of<T>(grad_gate, row), *du = row_of<T>(grad_up, row), *y = row_of<T>(out, row);
        const bool drops = bool(dropout);
        const auto hash = drops ? dropout.row(row) : Dropout::Row{};
        for_each_vec(width, [&](int64_t i, auto part) TK_LAMBDA {
          fetch_ahead(dy + i, g + i, u + i, dg + i, du + i);
          const Vec x = load(g + i, part), linear = load(u + i, part);
          const Vec kept = drops ? dropout.factors(hash, i) : splat(1);
          const Vec grad = load(dy + i, part) * kept, activated = activation.value(x);
          store(dg + i, activation.gradient(grad * linear, x), part);
          store(du + i, grad * activated, part);
          if (y) store(y + i, activated * linear * kept, part);
        });
      });
}

}  // namespace tk::TK_ISA
