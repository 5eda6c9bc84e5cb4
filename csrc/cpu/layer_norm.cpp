// A thread owns whole rows. Only the first pass over a row reads memory; the rest find it in cache.
#include <cmath>
#include <tuple>

#include "dropout.h"
#include "kernels.h"
#include "rows.h"

namespace tk::TK_ISA {
namespace {

// A wider row would push out of cache the row that is in use.
constexpr int64_t kWidestPrefetched = 8192;

// The interface of `Rows`, for rows that are used in their own 16-bit type with no buffer.
template <class T>
class NativeRows {
 public:
  explicit NativeRows(const Tensor& tensor)
      : data_(tensor.as<T>()), width_(tensor ? tensor.size(-1) : 0) {}
  TK_INLINE const T* read(int64_t row) const { return begin_write(row); }
  TK_INLINE T* begin_write(int64_t row) const { return data_ + row * width_; }
  TK_INLINE void end_write(int64_t) const {}
  template <class Body>
  TK_INLINE void with_unstaged(int64_t row, Body body) const {
    body(begin_write(row));
  }
  TK_INLINE Prefetch after(int64_t row) const {
    return {reinterpret_cast<const char*>(read(row + 1)), sizeof(T)};
  }

 private:
  T* const data_;
  const int64_t width_;
};

// Calls body<R>(), where R is the fastest kind of rows that serves all of these tensors.
template <class Body, class... Tensors>
void with_rows(Body body, const Tensor& first, const Tensors&... others) {
  const bool is_uniform = ((!others || others.dtype == first.dtype) && ...);
  if (is_uniform && first.dtype == DType::kBFloat16)
    return body.template operator()<NativeRows<BFloat16>>();
  if (is_uniform && first.dtype == DType::kFloat16)
    return body.template operator()<NativeRows<Float16>>();
  body.template operator()<Rows>();
}

template <class T>
TK_INLINE Vec rounded_to(Vec value) {
  T rounded[kLanes];
  store(rounded, value);
  return load(rounded);
}

}  // namespace

void layer_norm_forward(int threads, Out out, Out total, Out stats, In input, In residual,
                        In weight, In bias, In seed, double dropout_p, float eps, bool rms) {
  const int64_t width = input.size(-1), rows = input.rows();
  const Parameter weights(weight, 1), biases(bias, 0);
  const auto gain = weights.view(), shift = biases.view();
  const bool prefetches = width <= kWidestPrefetched;
  const auto normalize = [=]<class R>() {
    split_evenly(
        threads_for(threads, rows, rows * width), rows, [=](int, int64_t begin, int64_t end) {
          const Dropout dropout(seed, dropout_p);
          const float per_element = 1.0f / width;
          R inputs(input), residuals(residual), totals(total);
          Rows outs(out);
          using T = std::remove_pointer_t<decltype(totals.begin_write(0))>;
          const Buffer unsaved_total(residual && !total ? width : 0);
          for (int64_t row = begin; row < end; ++row) {
            const T* x = inputs.read(row);
            const auto moments = [&](float centre, auto value_at) TK_LAMBDA {
              const auto [sum, squares] = reduce_sums(width, [&](int64_t i, auto part) TK_LAMBDA {
                const Vec offset = value_at(i, part) - centre;
                return TwoVecs{offset, offset * offset};
              });
              const float shift = rms ? 0 : sum * per_element;
              return std::pair(centre + shift, squares * per_element - shift * shift);
            };
            const auto stored = [&](int64_t i, auto part) TK_LAMBDA { return load(x + i, part); };
            float mean, variance;
            if (residual) {
              const T* skip = residuals.read(row);
              T* sum = total ? totals.begin_write(row) : reinterpret_cast<T*>(+unsaved_total);
              const Prefetch next_out = outs.after(row - 1);
              with_flag(bool(dropout), [&](auto drops) TK_LAMBDA {
                const auto hash = drops ? dropout.row(row) : Dropout::Row{};
                std::tie(mean, variance) = moments(0, [&](int64_t i, auto part) TK_LAMBDA {
                  if (prefetches) next_out(i);
                  Vec value = load(x + i, part);
                  if (drops) value *= dropout.factors(hash, i);
                  value += load(skip + i, part);
                  store(sum + i, value, part);
                  // Backward reads the rounded sum, so the statistics must be that sum's too.
                  return rounded_to<T>(value);
                });
              });
              totals.end_write(row);
              x = sum;
            } else {
              std::tie(mean, variance) = moments(0, stored);
            }
            // Moments about zero lose the variance to cancellation when the mean is large.
            if (!(4 * mean * mean <= variance)) std::tie(mean, variance) = moments(mean, stored);
            const float inverse = 1 / std::sqrt(std::max(variance, 0.0f) + eps);
            if (stats) stats.as<float>()[2 * row] = mean, stats.as<float>()[2 * row + 1] = inverse;

            const Prefetch next_input = inputs.after(row),
                           next_other = residual ? residuals.after(row) : outs.after(row);
            outs.with_unstaged(row, [&](auto* y) TK_LAMBDA {
              for_each_vec(width, [&](int64_t i, auto part) TK_LAMBDA {
                if (prefetches) next_input(i), next_other(i);
                const Vec normal = (load(x + i, part) - mean) * inverse;
                store(y + i, normal * gain.at(i, part) + shift.at(i, part), part);
              });
            });
          }
        });
  };
  // The sum has 16 bits only if both its terms have the same 16 bits, and so only in native rows.
  with_rows(normalize, input, residual, total);
}

void layer_norm_backward(int threads, Out grad_input, Out grad_residual, Out grad_weight,
                         Out grad_bias, In grad_out, In grad_total, In total, In stats, In weight,
                         In seed, double dropout_p, bool rms) {
  const int64_t width = total.size(-1), rows = total.rows();
  const int shares = threads_for(threads, rows, rows * width);
  const Parameter weights(weight, 1);
  ColumnSums weight_sums(shares, width), bias_sums(shares, width);
  const auto differentiate = [&]<class R>() {
    split_evenly(
        shares, rows,
        [=, &weights, &weight_sums, &bias_sums](int share, int64_t begin, int64_t end) {
          const Dropout dropout(seed, dropout_p);
          const float per_element = 1.0f / width;
          const auto gain = weights.view();
          const bool prefetches = width <= kWidestPrefetched;
          const bool sums_weight = bool(grad_weight), sums_bias = bool(grad_bias);
          R grad_inputs(grad_input), grad_residuals(grad_residual);
          R grad_outs(grad_out), grad_totals(grad_total), totals(total);
          float *grad_gain = weight_sums.start(share), *grad_shift = bias_sums.start(share);
          for (int64_t row = begin; row < end; ++row) {
            const auto *dy = grad_outs.read(row), *x = totals.read(row);
            const float mean = stats.as<float>()[2 * row], inverse = stats.as<float>()[2 * row + 1];
            // Each pass fetches what the next one takes from memory.
            const Prefetch this_dx = grad_inputs.after(row - 1);
            const Prefetch this_extra = (grad_total ? grad_totals : grad_inputs).after(row - 1);
            const Prefetch next_dy = grad_outs.after(row), next_x = totals.after(row);
            const auto sums = reduce_sums(width, [&](int64_t i, auto part) TK_LAMBDA {
              if (prefetches) this_dx(i), this_extra(i);
              const Vec grad = load(dy + i, part), scale = gain.at(i, part);
              const Vec weighted = grad * ((load(x + i, part) - mean) * inverse);
              if (sums_weight) store(grad_gain + i, load(grad_gain + i) + weighted);
              if (sums_bias) store(grad_shift + i, load(grad_shift + i) + grad);
              return TwoVecs{weighted * scale, grad * scale};
            });
            const float along_normal = sums.first * per_element;
            const float along_ones = rms ? 0 : sums.second * per_element;

            const auto* extra = grad_totals.read(row);
            auto *dx = grad_inputs.begin_write(row), *dskip = grad_residuals.begin_write(row);
            with_flag(bool(dropout), [&](auto drops) TK_LAMBDA {
              const auto hash = drops ? dropout.row(row) : Dropout::Row{};
              for_each_vec(width, [&](int64_t i, auto part) TK_LAMBDA {
                if (prefetches) next_dy(i), next_x(i);
                const Vec normal = (load(x + i, part) - mean) * inverse;
                Vec grad = load(dy + i, part) * gain.at(i, part) - along_ones;
                grad = (grad - normal * along_normal) * inverse;
                if (extra) grad += load(extra + i, part);
                if (dskip) store(dskip + i, grad, part);
                store(dx + i, drops ? grad * dropout.factors(hash, i) : grad, part);
              });
            });
            grad_inputs.end_write(row), grad_residuals.end_write(row);
            if (sums_weight) weight_sums.finish_row(share, row, end);
            if (sums_bias) bias_sums.finish_row(share, row, end);
          }
        });
  };
  with_rows(differentiate, total, grad_input, grad_residual, grad_out, grad_total);
  weight_sums.write(grad_weight);
  bias_sums.write(grad_bias);
}

}  // namespace tk::TK_ISA
