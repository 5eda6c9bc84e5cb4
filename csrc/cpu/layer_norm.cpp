// A thread owns whole rows. Only the first pass over a row reads memory; the rest find it in cache.
#include <cmath>
#include <tuple>

#include "dropout.h"
#include "kernels.h"
#include "rows.h"

namespace tk::TK_ISA {

// A wider row would push out of cache the row that is in use.
constexpr int64_t kWidestPrefetched = 2048;

static void round_like(const Tensor& like, float* row, int64_t width) {
  with_floats(like, [&](auto* data) {
    for_each_vec(width, [&](int64_t i, auto part) TK_LAMBDA {
      std::remove_pointer_t<decltype(data)> rounded[kLanes];
      store(rounded, load(row + i, part));
      store(row + i, load(rounded), part);
    });
  });
}

void layer_norm_forward(int threads, Out out, Out total, Out stats, In input, In residual,
                        In weight, In bias, In seed, double dropout_p, float eps, bool rms) {
  const int64_t width = input.size(-1), rows = input.rows();
  const Parameter weights(weight, 1), biases(bias, 0);
  const auto gain = weights.view(), shift = biases.view();
  // Backward reads the rounded sum, so the statistics must be that sum's too.
  const bool sum_has_16_bits =
      residual && residual.dtype == input.dtype && input.dtype != DType::kFloat32;
  split_evenly(
      threads_for(threads, rows, rows * width), rows, [=](int, int64_t begin, int64_t end) {
        const Dropout dropout(seed, dropout_p);
        const float per_element = 1.0f / width;
        Rows inputs(input), residuals(residual), totals(total), outs(out);
        const Buffer unsaved_total(residual && !total ? width : 0);
        for (int64_t row = begin; row < end; ++row) {
          const float* x = inputs.read(row);
          if (residual) {
            const float* skip = residuals.read(row);
            float* sum = total ? totals.begin_write(row) : unsaved_total;
            with_flag(bool(dropout), [&](auto drops) TK_LAMBDA {
              const auto hash = drops ? dropout.row(row) : Dropout::Row{};
              for_each_vec(width, [&](int64_t i, auto part) TK_LAMBDA {
                Vec value = load(x + i, part);
                if (drops) value *= dropout.factors(hash, i);
                store(sum + i, value + load(skip + i, part), part);
              });
            });
            if (sum_has_16_bits) round_like(input, sum, width);
            totals.end_write(row);
            x = sum;
          }

          const auto moments_around = [&](float centre) TK_LAMBDA {
            const auto [sum, squares] = reduce_sums(width, [&](int64_t i, auto part) TK_LAMBDA {
              const Vec offset = load(x + i, part) - centre;
              return TwoVecs{offset, offset * offset};
            });
            const float shift = rms ? 0 : sum * per_element;
            return std::pair(centre + shift, squares * per_element - shift * shift);
          };
          float mean, variance;
          std::tie(mean, variance) = moments_around(0);
          // Moments about zero lose the variance to cancellation when the mean is large.
          if (!(4 * mean * mean <= variance)) std::tie(mean, variance) = moments_around(mean);
          const float inverse = 1 / std::sqrt(std::max(variance, 0.0f) + eps);
          if (stats) stats.as<float>()[2 * row] = mean, stats.as<float>()[2 * row + 1] = inverse;

          const Prefetch next_input = inputs.after(row),
                         next_other = (residual ? residuals : outs).after(row);
          outs.with_unstaged(row, [&](auto* y) TK_LAMBDA {
            for_each_vec(width, [&](int64_t i, auto part) TK_LAMBDA {
              if (width <= kWidestPrefetched) next_input(i), next_other(i);
              const Vec normal = (load(x + i, part) - mean) * inverse;
              store(y + i, normal * gain.at(i, part) + shift.at(i, part), part);
            });
          });
        }
      });
}

void layer_norm_backward(int threads, Out grad_input, Out grad_residual, Out grad_weight,
                         Out grad_bias, In grad_out, In grad_total, In total, In stats, In weight,
                         In seed, double dropout_p, bool rms) {
  const int64_t width = total.size(-1), rows = total.rows();
  const int shares = threads_for(threads, rows, rows * width);
  const Parameter weights(weight, 1);
  ColumnSums weight_sums(shares, width), bias_sums(shares, width);
  split_evenly(
      shares, rows, [=, &weights, &weight_sums, &bias_sums](int share, int64_t begin, int64_t end) {
        const Dropout dropout(seed, dropout_p);
        const float per_element = 1.0f / width;
        const auto gain = weights.view();
        Rows grad_inputs(grad_input), grad_residuals(grad_residual);
        Rows grad_outs(grad_out), grad_totals(grad_total), totals(total);
        float *grad_gain = weight_sums.start(share), *grad_shift = bias_sums.start(share);
        for (int64_t row = begin; row < end; ++row) {
          const float *dy = grad_outs.read(row), *x = totals.read(row);
          const float mean = stats.as<float>()[2 * row], inverse = stats.as<float>()[2 * row + 1];
          const Prefetch next_dy = grad_outs.after(row), next_x = totals.after(row);
          const auto sums = reduce_sums(width, [&](int64_t i, auto part) TK_LAMBDA {
            if (width <= kWidestPrefetched) next_dy(i);
            const Vec grad = load(dy + i, part), scale = gain.at(i, part);
            const Vec weighted = grad * ((load(x + i, part) - mean) * inverse);
            store(grad_gain + i, load(grad_gain + i) + weighted);
            store(grad_shift + i, load(grad_shift + i) + grad);
            return TwoVecs{weighted * scale, grad * scale};
          });
          const float along_normal = sums.first * per_element;
          const float along_ones = rms ? 0 : sums.second * per_element;

          const float* extra = grad_totals.read(row);
          float *dx = grad_inputs.begin_write(row), *dskip = grad_residuals.begin_write(row);
          with_flag(bool(dropout), [&](auto drops) TK_LAMBDA {
            const auto hash = drops ? dropout.row(row) : Dropout::Row{};
            for_each_vec(width, [&](int64_t i, auto part) TK_LAMBDA {
              if (width <= kWidestPrefetched) next_x(i);
              const Vec normal = (load(x + i, part) - mean) * inverse;
              Vec grad = load(dy + i, part) * gain.at(i, part) - along_ones;
              grad = (grad - normal * along_normal) * inverse;
              if (extra) grad += load(extra + i, part);
              if (dskip) store(dskip + i, grad, part);
              store(dx + i, drops ? grad * dropout.factors(hash, i) : grad, part);
            });
          });
          grad_inputs.end_write(row), grad_residuals.end_write(row);
          weight_sums.finish_row(share, row, end), bias_sums.finish_row(share, row, end);
        }
      });
  weight_sums.write(grad_weight);
  bias_sums.write(grad_bias);
}

}  // namespace tk::TK_ISA
