// Products with few rows, as in decoding. The weight is read once, where it lies, and each thread
// owns a range of the outputs.
#include "product_few_rows.h"

namespace tk::TK_ISA {
namespace {

constexpr int kOutputs = 48;  // weight rows at a time: whole tiles, and whole cache lines of output
constexpr int kDepth = 128;   // of the inputs at a time, which then stay in L1
constexpr int kMostDotRows = kRegisters == 16 ? 5 : 8;
constexpr int kBytesAhead = 4096;  // covers the memory's latency at one core's bandwidth
constexpr int kMostPairRows = 48;
constexpr int kMostTileRows = 64;
constexpr int kMostStreamRows = 16;
constexpr int kStreams = 8;           // weight rows read side by side, which the prefetcher follows
constexpr int kStreamOutputs = 2048;  // at a time, so that the sums stay in cache

// GCC would otherwise load it again for each use, and the loads would crowd out the prefetches.
TK_INLINE Vec in_register(Vec value) {
#if defined(__AVX512F__) || TK_LANES == 8
  asm("" : "+v"(value));
#endif
  return value;
}

// The first four lanes receive the sums of these vectors, in a third of the steps of four sums.
TK_INLINE Vec sums_of_four(const Vec (&four)[4]) {
  const auto fold = []<int Run>(Vec a, Vec b) TK_LAMBDA {
    return shuffle<Interleave<Run, 4, 0>>(a, b) + shuffle<Interleave<Run, 4, 1>>(a, b);
  };
  Vec sums = fold.operator()<2>(fold.operator()<1>(four[0], four[1]),
                                fold.operator()<1>(four[2], four[3]));
  if constexpr (kLanes >= 16) sums += shuffle<Partner<8 % kLanes>>(sums, sums);
  if constexpr (kLanes >= 8) sums += shuffle<Partner<4 % kLanes>>(sums, sums);
  return sums;
}

// Every one of Rows inputs against a few weight rows, with the lanes along the depth. With Pairs,
// each element of both is two bf16 numbers.
template <int Rows, bool Pairs, class T>
void dot_products(float* out, Panel inputs, const T* weight, int64_t stride, int64_t outputs,
                  int64_t depth) {
  constexpr int kAtOnce = std::min(4, (kRegisters - 1) / (Rows + 1));
  for (int64_t first = 0; first < outputs; first += kAtOnce) {
    const T* rows[kAtOnce];
    TK_UNROLL for (int n = 0; n < kAtOnce; ++n) rows[n] =
        weight + std::min(first + n, outputs - 1) * stride;
    // Later rows are fetched in the order of their addresses, which memory serves fastest.
    const T* ahead = rows[0] + kAtOnce * stride + kBytesAhead / sizeof(T);
    Vec sums[Rows][4] = {};
    for_each_vec(depth, [&](int64_t i, auto part) TK_LAMBDA {
      Vec weights[kAtOnce];
      TK_UNROLL for (int n = 0; n < kAtOnce; ++n) {
        __builtin_prefetch(ahead + i * kAtOnce + n * kLanes);
        weights[n] = load(rows[n] + i, part);
      }
      TK_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec input = in_register(load(inputs.row(r) + i, part));
        TK_UNROLL for (int n = 0; n < kAtOnce; ++n) {
          if constexpr (Pairs) {
            sums[r][n] = add_pair_products(sums[r][n], weights[n], input);
          } else {
            sums[r][n] += weights[n] * input;
          }
        }
      }
    });
    TK_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec totals = sums_of_four(sums[r]);
      std::memcpy(out + r * kOutputs + first, &totals, kAtOnce * sizeof(float));
    }
  }
}

template <bool Pairs, int Rows = kMostDotRows, class... Args>
void dot_products_of(int64_t rows, Args... args) {
  if (rows == Rows) return dot_products<Rows, Pairs>(args...);
  if constexpr (Rows > 1) dot_products_of<Pairs, Rows - 1>(rows, args...);
}

// Whether the matrix can be read where it lies, as bf16 pairs.
bool has_whole_pairs(const Matrix& matrix) {
  const uintptr_t start = uintptr_t(matrix.tensor.data) / 2 + matrix.offset;
  return kHasPairs && matrix.tensor.dtype == DType::kBFloat16 &&
         (start | matrix.stride | matrix.columns) % 2 == 0;
}

Panel as_pairs(const Matrix& matrix) {
  return {reinterpret_cast<float*>(matrix.tensor.as<BFloat16>() + matrix.offset),
          matrix.stride / 2};
}

// Calls body(these, next) on one share of the outputs, kOutputs at a time.
template <class Body>
void for_each_stretch(int64_t outputs, int share, int shares, Body body) {
  const Range mine = part_of(outputs, 16, share, shares);  // whole cache lines of output
  for (int64_t done = 0; done < mine.count; done += kOutputs) {
    body(mine.from(done, kOutputs), mine.from(done + kOutputs, kOutputs));
  }
}

// A stretch of the weight stays in cache while the inputs pass over it, a few at a time.
template <bool Pairs>
void multiply_by_dots(int share, int shares, const Matrix& out, const Matrix& input,
                      const Matrix& weight, const float* bias) {
  const OwnedPanel widened(Pairs ? 0 : input.rows, input.columns);
  if (!Pairs) read_rows(widened, input);
  const int64_t groups = ceil_div(input.rows, kMostDotRows);
  for_each_stretch(weight.rows, share, shares, [&](Range these, Range) {
    const Matrix weights = weight.with_rows(these);
    for (int64_t group = 0; group < groups; ++group) {
      const Range rows = part_of(input.rows, 1, group, groups);
      alignas(64) float sums[kMostDotRows * kOutputs];
      if constexpr (Pairs) {
        const Panel pairs = as_pairs(weights);
        dot_products_of<true>(rows.count, +sums, as_pairs(input.with_rows(rows)), pairs.data,
                              pairs.stride, these.count, input.columns / 2);
      } else {
        with_floats(weight.tensor, [&](const auto* data) {
          dot_products_of<false>(rows.count, +sums, widened.from_row(rows.begin),
                                 data + weights.offset, weight.stride, these.count, input.columns);
        });
      }
      for (int64_t row = 0; row < rows.count; ++row) {
        add(sums + row * kOutputs, bias + these.begin, these.count);
      }
      write_rows(out.with_rows(rows).with_columns(these), {sums, kOutputs}, 1);
    }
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
  return kHasPairs && dtype == DType::kBFloat16 ? kMostPairRows : kMostTileRows;
}

void multiply_few_rows(int threads, const Matrix& out, const Matrix& input, const Matrix& weight,
                       bool is_transposed, const float* bias) {
  const int64_t cost = weight.rows * weight.columns * (1 + input.rows / 8) / 2;
  const int shares = threads_for(threads, ceil_div(out.columns, kOutputs), cost);
  const bool is_paired = has_whole_pairs(input) && has_whole_pairs(weight);
  const auto run = !is_transposed               ? multiply_by_streams
                   : is_paired                  ? multiply_by_dots<kHasPairs>
                   : input.rows <= kMostDotRows ? multiply_by_dots<false>
                                                : multiply_by_tiles;
  in_parallel(shares, [&](int share) { run(share, shares, out, input, weight, bias); });
}

}  // namespace tk::TK_ISA
