// A thread owns whole rows. Only the first pass over a row reads memory; the rest find it in cache.
#include "kernels.h"
#include "rows.h"
#include "vector_math.h"

namespace tk::TK_ISA {
namespace {

// Follows the input's rows through a mask that broadcasts to it.
class MaskCursor {
 public:
  MaskCursor(const Tensor& mask, const Tensor& input, int64_t row)
      : mask_(mask), input_(input), index_(mask ? input.ndim - 1 : 0) {
    for (int dim = int(index_.size()) - 1; dim >= 0; row /= input.size(dim--)) {
      index_[dim] = row % input.size(dim);
      offset_ += index_[dim] * mask.stride(dim);
    }
  }
  int64_t offset() const { return offset_; }
  void advance() {
    for (int dim = int(index_.size()) - 1; dim >= 0; --dim) {
      offset_ += mask_.stride(dim);
      if (++index_[dim] < input_.size(dim)) return;
      offset_ -= std::exchange(index_[dim], 0) * mask_.stride(dim);
    }
  }

 private:
  const Tensor &mask_, &input_;
  std::vector<int64_t> index_;
  int64_t offset_ = 0;
};

}  // namespace

void softmax_forward(int threads, Out out, In input, In mask, float scale, bool is_causal) {
  const int64_t width = input.size(-1), rows = input.rows();
  const bool hides = mask || is_causal, is_plain = !mask && scale == 1;
  split_evenly(
      threads_for(threads, rows, rows * width), rows, [=](int, int64_t begin, int64_t end) {
        Rows inputs(input), outs(out);
        MaskCursor cursor(mask, input, begin);
        const Buffer buffer(width);
        float* const scratch = buffer;
        for (int64_t row = begin; row < end; ++row, cursor.advance()) {
          const int64_t count = is_causal ? std::min(width, row % input.size(-2) + 1) : width;
          const float* x = inputs.read(row);
          const auto keep_scores = [&](auto score) TK_LAMBDA {
            return row_max(count, [&](int64_t i, auto part) TK_LAMBDA {
              const Vec value = score(load(x + i, part) * scale, i, part);
              store(scratch + i, value);
              return value;
            });
          };
          float top;
          if (is_plain) {
            top = row_max(count, [&](int64_t i, auto part) TK_LAMBDA { return load(x + i, part); });
          } else if (!mask) {
            top = keep_scores([](Vec scaled, int64_t, auto) TK_LAMBDA { return scaled; });
          } else {
            with_mask(mask, [&](const auto* data) TK_LAMBDA {
              const auto* bias = data + cursor.offset();
              top = keep_scores([&](Vec scaled, int64_t i, auto part)
                                    TK_LAMBDA { return add_bias(scaled, load(bias + i, part)); });
            });
          }
          if (hides && top == -kInfinity) top = 0;

          const float* scores = is_plain ? x : scratch;
          const Prefetch next_input = inputs.after(row), this_out = outs.after(row - 1);
          const float total = row_sum(count, [&](int64_t i, auto part) TK_LAMBDA {
            next_input(i), this_out(i);
            const Vec power = exp(load(scores + i, part) - top);
            store(scratch + i, power);
            return power;
          });

          const float factor = total == 0 ? 0 : 1 / total;
          float* y = outs.begin_write(row);
          for_each_vec(count, [&](int64_t i, auto part)
                                  TK_LAMBDA { store(y + i, load(scratch + i) * factor, part); });
          if (count < width) fill(y + count, width - count, 0);
          outs.end_write(row);
        }
      });
}

void softmax_backward(int threads, Out grad_input, In grad_out, In out, float scale) {
  const int64_t width = out.size(-1), rows = out.rows();
  split_evenly(threads_for(threads, rows, rows * width), rows,
               [=](int, int64_t begin, int64_t end) {
                 Rows grad_inputs(grad_input), grad_outs(grad_out), outs(out);
                 for (int64_t row = begin; row < end; ++row) {
                   const float *dy = grad_outs.read(row), *y = outs.read(row);
                   const float mean = row_sum(width, [&](int64_t i, auto part) TK_LAMBDA {
                     return load(dy + i, part) * load(y + i, part);
                   });
                   float* dx = grad_inputs.begin_write(row);
                   const Prefetch next_dy = grad_outs.after(row), next_y = outs.after(row);
                   for_each_vec(width, [&](int64_t i, auto part) TK_LAMBDA {
                     next_dy(i), next_y(i);
                     store(dx + i, (load(dy + i, part) - mean) * load(y + i, part) * scale, part);
                   });
                   grad_inputs.end_write(row);
                 }
               });
}

}  // namespace tk::TK_ISA
