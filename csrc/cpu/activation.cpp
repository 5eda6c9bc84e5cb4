// The one pass that follows a linear layer's product: bias, activation and dropout.
#include "activation.h"

#include "dropout.h"
#include "kernels.h"
#include "rows.h"

namespace tk::TK_ISA {

template <class Body>
static void with_options(std::string_view name, bool drops, Body body) {
  with_activation(
      name, [&](auto activation) { with_flag(drops, [&](auto flag) { body(activation, flag); }); });
}

void activation_forward(int threads, Out out, In input, In bias, In seed, double dropout_p,
                        std::string_view name) {
  const int64_t width = input.size(-1), rows = input.rows();
  const Parameter biases(bias, 0);
  const auto shift = biases.view();
  with_options(name, bool(seed), [&](auto activation, auto drops) {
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
  with_options(name, bool(seed), [&](auto activation, auto drops) {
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
          Vec at = load(x + i, part);
          // ReLU saved its output, which holds the bias already.
          if (!std::is_same_v<decltype(activation), Relu>) at += shift.at(i, part);
          grad = activation.gradient(grad, at);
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
