// Products with few rows, as in decoding. The weight is read once, where it lies, and each thread
// owns a range of the outputs.
#include "product_few_rows.h"

namespace tk::TK_ISA {
namespace {

constexpr int kOutputs = 48;  // weight rows at a time: whole tiles, and whole cache lines of output
constexpr int kDepth = 128;   // of the inputs at a time, which then stay in L1
constexpr int kMostDotRows = kRegisters == 16 ? 5 : 8;
constexpr int kMostTileRows = 64;
constexpr int kMostStreamRows = 16;
constexpr int kStreams = 8;           // weight rows read side by side, which the prefetcher follows
constexpr int kStreamOutputs = 2048;  // at a time, so that the sums stay in cache

// Every one of Rows inputs against a few weight rows, with the lanes along the depth.
template <int Rows, class T>
void dot_products(float* out, Panel inputs, const T* weight, int64_t stride, int64_t outputs,
                  int64_t depth) {
  constexpr int kAtOnce = std::min(4, (kRegisters - 1) / (Rows + 1));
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

// Calls body(these, next) on one share of the outputs, kOutputs at a time.
template <class Body>
void for_each_stretch(int64_t outputs, int share, int shares, Body body) {
  const Range mine = part_of(outputs, 16, share, shares);  // whole cache lines of output
  for (int64_t done = 0; done < mine.count; done += kOutputs) {
    body(mine.from(done, kOutputs), mine.from(done + kOutputs, kOutputs));
  }
}

void multiply_by_dots(int share, int shares, const Matrix& out, const Matrix& input,
                      const Matrix& weight, const float* bias) {
  const OwnedPanel inputs(input.rows, input.columns);
  read_rows(inputs, input);
  for_each_stretch(weight.rows, share, shares, [&](Range these, Range) {
    alignas(64) float sums[kMostDotRows * kOutputs];
    with_floats(weight.tensor, [&](const auto* data) {
      dot_products_of(input.rows, +sums, Panel(inputs), data + weight.with_rows(these).offset,
                      weight.stride, these.count, input.columns);
    });
    for (int64_t row = 0; row < input.rows; ++row) {
      add(sums + row * kOutputs, bias + these.begin, these.count);
    }
    write_rows(out.with_columns(these), {sums, kOutputs}, 1);
  });
}

// The transposed product: weights are broadcast, and the lanes are input rows.
void multiply_by_tiles(int share, int shares, const Matrix& out, const Matrix& input,
                       const Matrix& weight, const float* bias) {
  const int64_t depth = input.columns, vecs = ceil_div(input.rows, kLanes);
  const bool is_staged = weight.tensor.dtype != DType::kFloat32;
  const OwnedPanel inputs(depth, input.rows), sums(kOutputs, input.rows);
  const OwnedPanel staged(is_staged ? kOutputs : 0, depth);
  read_transposed(inputs, input);
  for_each_stretch(weight.rows, share, shares, [&](Range these, Range next) {
    const Matrix rows = weight.with_rows(these);
    if (is_staged) read_rows(staged, rows);
    const Panel weights =
        is_staged ? Panel(staged) : Panel{weight.tensor.as<float>() + rows.offset, rows.stride};
    Lookahead ahead(ceil_div(vecs, kTileVecs));
    expect(ahead, weight.with_rows(next));
    for (int64_t n = 0; n < these.count; ++n) {
      fill(sums.row(n), vecs * kLanes, bias[these.begin + n]);
    }
    for (int64_t k = 0; k < depth; k += kDepth) {
      multiply<false>(sums, {weights.data + k, weights.stride, 1}, inputs.from_row(k), these.count,
                      vecs, std::min<int64_t>(kDepth, depth - k), Update::add(), ahead);
    }
    write_transposed(out.with_columns(these), sums, nullptr);
  });
}

// sums (rows x outputs) += inputs (rows x Streams) @ weight (Streams x outputs).
template <int Streams, class T>
void add_streams(Panel sums, Panel inputs, int64_t rows, const T* weight, int64_t stride,
                 int64_t outputs) {
  for_each_vec(outputs, [&](int64_t i, auto part) TK_LAMBDA {
    Vec weights[Streams];
    TK_UNROLL for (int n = 0; n < Streams; ++n) weights[n] = load(weight + n * stride + i, part);
    for (int64_t row = 0; row < rows; ++row) {
      Vec sum = inputs.row(row)[0] * weights[0];
      TK_UNROLL for (int n = 1; n < Streams; ++n) sum += inputs.row(row)[n] * weights[n];
      store(sums.row(row) + i, load(sums.row(row) + i) + sum);
    }
  });
}

// For a weight whose rows run along the outputs: each is added to the sums as it streams by.
void multiply_by_streams(int share, int shares, const Matrix& out, const Matrix& input,
                         const Matrix& weight, const float* bias) {
  const Range mine = part_of(out.columns, 16, share, shares);
  const int64_t width = std::min<int64_t>(mine.count, kStreamOutputs), depth = weight.rows;
  const OwnedPanel inputs(input.rows, depth), sums(input.rows, width);
  read_rows(inputs, input);
  for (int64_t done = 0; done < mine.count; done += width) {
    const Range these = mine.from(done, width);
    for (int64_t row = 0; row < input.rows; ++row) {
      convert_padded(sums.row(row), bias + these.begin, these.count);
    }
    with_floats(weight.tensor, [&](const auto* data) {
      data += weight.with_columns(these).offset;
      for (int64_t k = 0, step; k < depth; k += step) {
        step = k + kStreams <= depth ? kStreams : 1;
        using T = std::decay_t<decltype(*data)>;
        const auto run = step == 1 ? add_streams<1, T> : add_streams<kStreams, T>;
        run(sums, {inputs.data + k, inputs.stride}, input.rows, data + k * weight.stride,
            weight.stride, these.count);
      }
    });
    write_rows(out.with_columns(these), sums, 1);
  }
}

}  // namespace

int64_t most_few_rows(DType dtype, bool is_transposed) {
  if (!is_transposed) return kMostStreamRows;
  return kHasPairs && dtype == DType::kBFloat16 ? kMostDotRows : kMostTileRows;
}

void multiply_few_rows(int threads, const Matrix& out, const Matrix& input, const Matrix& weight,
                       bool is_transposed, const float* bias) {
  const int64_t cost = weight.rows * weight.columns * (1 + input.rows / 8) / 2;
  const int shares = threads_for(threads, ceil_div(out.columns, kOutputs), cost);
  const auto run = !is_transposed               ? multiply_by_streams
                   : input.rows <= kMostDotRows ? multiply_by_dots
                                                : multiply_by_tiles;
  in_parallel(shares, [&](int share) { run(share, shares, out, input, weight, bias); });
}

}  // namespace tk::TK_ISA
