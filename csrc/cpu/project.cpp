// input @ weight.T + bias for few rows, as in decoding. A library spends that time rearranging the
// weight; here it is read once, where it lies, and each thread owns a range of its rows.
#include "kernels.h"
#include "panels.h"

namespace tk::TK_ISA {
namespace {

constexpr int kOutputs = 48;  // weight rows a task: whole tiles, and whole cache lines of output
constexpr int kPanelRows = kTileVecs * kLanes;
constexpr int kDepth = 96;  // of a panel at a time, which then stays in L1
constexpr int kMostDotRows = 5;

// Every one of Rows inputs against two weight rows, with the lanes along the depth.
template <int Rows, class T>
void dot_products(float* out, Panel inputs, const T* weight, int64_t stride, int64_t outputs,
                  int64_t depth) {
  constexpr int kAtOnce = Rows <= 2 ? 4 : 2;
  for (int64_t first = 0; first < outputs; first += kAtOnce) {
    const T* rows[kAtOnce];
    TK_UNROLL for (int n = 0; n < kAtOnce; ++n) rows[n] =
        weight + std::min(first + n, outputs - 1) * stride;
    Vec sums[Rows][kAtOnce] = {};
    for_each_vec(depth, [&](int64_t i, auto part) TK_LAMBDA {
      TK_UNROLL for (int n = 0; n < kAtOnce; ++n) {
        __builtin_prefetch(rows[n] + kAtOnce * stride + i);
        const Vec weights = load(rows[n] + i, part);
        TK_UNROLL for (int r = 0; r < Rows; ++r) sums[r][n] += weights * load(inputs.row(r) + i);
      }
    });
    TK_UNROLL for (int r = 0; r < Rows; ++r) {
      TK_UNROLL for (int n = 0; n < kAtOnce; ++n) out[r * kOutputs + first + n] =
          sum_of(sums[r][n]);
    }
  }
}

template <int Rows = kMostDotRows, class... Args>
void dot_products_of(int64_t rows, Args... args) {
  if (rows == Rows) return dot_products<Rows>(args...);
  if constexpr (Rows > 1) dot_products_of<Rows - 1>(rows, args...);
}

void project_by_dots(int threads, Out out, In input, In weight, const float* bias) {
  const int64_t rows = input.size(0), depth = input.size(1), outputs = weight.size(0);
  const OwnedPanel inputs(rows, depth);
  read_rows(inputs, {input, 0, input.stride(0), rows, depth});
  split_evenly(threads, ceil_div(outputs, kOutputs), [&](int, int64_t begin, int64_t end) {
    alignas(64) float sums[kMostDotRows * kOutputs];
    for (int64_t first = begin * kOutputs; first < std::min(outputs, end * kOutputs);
         first += kOutputs) {
      const int64_t count = std::min<int64_t>(kOutputs, outputs - first), stride = weight.stride(0);
      with_floats(weight, [&](const auto* data) {
        dot_products_of(rows, +sums, Panel(inputs), data + first * stride, stride, count, depth);
      });
      for (int64_t row = 0; row < rows; ++row) add(sums + row * kOutputs, bias + first, count);
      write_rows({out, first, outputs, rows, count}, {sums, kOutputs}, 1);
    }
  });
}

// The transposed product: weights are broadcast, and the lanes are input rows.
void project_by_tiles(int threads, Out out, In input, In weight, const float* bias) {
  const int64_t rows = input.size(0), depth = input.size(1), outputs = weight.size(0);
  const int64_t vecs = ceil_div(rows, kLanes), panels = ceil_div(vecs, kTileVecs);
  const auto first_row = [&](int64_t panel) {
    return std::min(rows, vecs * panel / panels * kLanes);
  };
  const OwnedPanel inputs(panels * depth, kPanelRows);
  split_evenly(threads_for(threads, panels, rows * depth), panels,
               [&](int, int64_t begin, int64_t end) {
                 for (int64_t panel = begin; panel < end; ++panel) {
                   const int64_t row = first_row(panel), count = first_row(panel + 1) - row;
                   read_transposed(inputs.from_row(panel * depth),
                                   {input, row * input.stride(0), input.stride(0), count, depth});
                 }
               });
  const bool is_staged = weight.dtype != DType::kFloat32;
  split_evenly(threads, ceil_div(outputs, kOutputs), [&](int, int64_t begin, int64_t end) {
    const OwnedPanel sums(kOutputs, kPanelRows), staged(is_staged ? kOutputs : 0, depth);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task * kOutputs, count = std::min<int64_t>(kOutputs, outputs - first);
      const Matrix mine{weight, first * weight.stride(0), weight.stride(0), count, depth};
      if (is_staged) read_rows(staged, mine);
      Lookahead ahead(panels);
      const int64_t following = std::min<int64_t>(kOutputs, outputs - first - count);
      expect(ahead, {weight, mine.offset + count * mine.stride, mine.stride, following, depth});
      const Panel weights =
          is_staged ? Panel(staged) : Panel{weight.as<float>() + mine.offset, mine.stride};
      for (int64_t panel = 0; panel < panels; ++panel) {
        const int64_t row = first_row(panel), these = first_row(panel + 1) - row;
        for (int64_t n = 0; n < count; ++n) fill(sums.row(n), kPanelRows, bias[first + n]);
        for (int64_t k = 0; k < depth; k += kDepth) {
          multiply<false>(sums, {weights.data + k, weights.stride, 1},
                          inputs.from_row(panel * depth + k), count, ceil_div(these, kLanes),
                          std::min<int64_t>(kDepth, depth - k), Update::add(), ahead);
        }
        write_transposed({out, row * outputs + first, outputs, these, count}, sums, nullptr);
      }
    }
  });
}

}  // namespace

void project(int threads, Out out, In input, In weight, In bias) {
  const Parameter biases(bias, weight.size(0), 0);
  const int64_t cost = weight.numel() * (1 + input.size(0) / 8) / 2;
  const auto run = input.size(0) <= kMostDotRows ? project_by_dots : project_by_tiles;
  run(threads_for(threads, ceil_div(weight.size(0), kOutputs), cost), out, input, weight, biases);
}

}  // namespace tk::TK_ISA
