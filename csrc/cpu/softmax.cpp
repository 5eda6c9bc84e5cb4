// A thread owns whole rows. Only the first pass over a row reads memory; the rest find it in cache.
#include <array>

#include "kernels.h"
#include "panels.h"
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

// What a row of a bool mask hides. Padding hides only the end, which then needs no mask.
struct Visible {
  const bool* row = nullptr;
  int64_t count = 0;  // up to the last visible column
  bool has_holes = true;

  void read(const bool* next, int64_t width) {
    if (std::exchange(row, next) == next) return;
    count = width;
    while (count >= 8 && read_bytes<uint64_t>(row + count - 8) == 0) count -= 8;
    while (count > 0 && !row[count - 1]) --count;
    has_holes = std::memchr(row, 0, count) != nullptr;
  }
};

// Each pass depends on a reduction of the one before. Narrow rows take each pass in groups, which
// hides the latency of those reductions.
constexpr int64_t kMostInGroup = 8, kGroupElements = 2048;

void softmax_rows(Out out, In input, In mask, float scale, bool is_causal, int64_t begin,
                  int64_t end) {
  const int64_t width = input.size(-1);
  const int64_t group = std::clamp<int64_t>(kGroupElements / width, 1, kMostInGroup);
  Rows inputs(input), outs(out);
  MaskCursor cursor(mask, input, begin);
  const OwnedPanel scratch(group, width);
  const bool is_bool = mask && mask.dtype == DType::kBool;
  Visible visible{.count = width};
  int64_t counts[kMostInGroup];
  float row_maxima[kMostInGroup], row_sums[kMostInGroup];
  for (int64_t first = begin; first < end; first += group) {
    const int64_t rows = std::min(group, end - first);
    for (int64_t r = 0; r < rows; ++r, cursor.advance()) {
      if (is_bool) visible.read(mask.as<bool>() + cursor.offset(), width);
      counts[r] = std::min(visible.count, is_causal ? (first + r) % input.size(-2) + 1 : width);
      const float* x = inputs.read(first + r);
      const auto keep_scores = [&, scores = scratch.row(r)](auto biased) TK_LAMBDA {
        row_maxima[r] = reduce_max(counts[r], [&](int64_t i, auto part) TK_LAMBDA {
          const Vec score = biased(load(x + i, part) * scale, i, part);
          store(scores + i, score);
          return score;
        });
      };
      if (!mask || !visible.has_holes) {
        keep_scores([](Vec scaled, int64_t, auto) TK_LAMBDA { return scaled; });
      } else {
        with_mask(mask, [&](const auto* data) TK_LAMBDA {
          keep_scores([bias = data + cursor.offset()](Vec scaled, int64_t i, auto part)
                          TK_LAMBDA { return add_bias(scaled, load(bias + i, part)); });
        });
      }
    }
    for (int64_t r = 0; r < rows; ++r) {
      const float row_max = (mask || is_causal) && row_maxima[r] == -kInfinity ? 0 : row_maxima[r];
      const Prefetch next = inputs.after(first + r + group - 1), own = outs.after(first + r - 1);
      row_sums[r] = reduce_sum(counts[r], [&, scores = scratch.row(r)](int64_t i, auto) TK_LAMBDA {
        next(i), own(i);
        const Vec power = exp(load(scores + i) - row_max);
        store(scores + i, power);
        return power;
      });
    }
    for (int64_t r = 0; r < rows; ++r) {
      const float factor = row_sums[r] == 0 ? 0 : 1 / row_sums[r], *powers = scratch.row(r);
      outs.with_unstaged(first + r, [&](auto* y) TK_LAMBDA {
        for_each_vec(counts[r], [&](int64_t i, auto part)
                                    TK_LAMBDA { store(y + i, load(powers + i) * factor, part); });
        if (counts[r] == width) return;
        // Zeros, but for a row that has become NaN.
        for_each_vec(width - counts[r], [&](int64_t i, auto part) TK_LAMBDA {
          store(y + counts[r] + i, splat(0 * factor), part);
        });
      });
    }
  }
}

// The gradient of the largest probability nearly cancels against this sum, so its float32 partial
// sums are added up in doubles.
TK_INLINE float weighted_mean(const float* values, const float* weights, int64_t count) {
  typedef double Wide __attribute__((vector_size(4 * kLanes)));
  typedef float Half __attribute__((vector_size(2 * kLanes)));
  constexpr int64_t kStretch = 8 * kLanes;
  Wide wide_sum{};
  for (int64_t start = 0; start < count; start += kStretch) {
    Vec sum{};
    for_each_vec(std::min(kStretch, count - start), [&](int64_t i, auto part) TK_LAMBDA {
      sum += load(values + start + i, part) * load(weights + start + i, part);
    });
    const auto [low, high] = read_bytes<std::array<Half, 2>>(&sum);
    wide_sum += __builtin_convertvector(low, Wide) + __builtin_convertvector(high, Wide);
  }
  auto lanes = read_bytes<std::array<double, kLanes / 2>>(&wide_sum);
  TK_UNROLL for (int step = kLanes / 4; step > 0; step /= 2) {
    TK_UNROLL for (int lane = 0; lane < step; ++lane) lanes[lane] += lanes[lane + step];
  }
  return lanes[0];
}

}  // namespace

void softmax_forward(int threads, Out out, In input, In mask, float scale, bool is_causal) {
  const int64_t rows = input.rows();
  split_evenly(threads_for(threads, rows, input.numel()), rows,
               [&](int, int64_t begin, int64_t end) {
                 softmax_rows(out, input, mask, scale, is_causal, begin, end);
               });
}

void softmax_backward(int threads, Out grad_input, In grad_out, In out, float scale) {
  const int64_t width = out.size(-1), rows = out.rows();
  split_evenly(threads_for(threads, rows, rows * width), rows,
               [=](int, int64_t begin, int64_t end) {
                 Rows grad_inputs(grad_input), grad_outs(grad_out), outs(out);
                 for (int64_t row = begin; row < end; ++row) {
                   const float *dy = grad_outs.read(row), *y = outs.read(row);
                   const float mean = weighted_mean(dy, y, width);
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
