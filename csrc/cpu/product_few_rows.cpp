// Products with few rows, as in decoding. The weight is read once, where it lies, and each thread
// owns a range of the outputs.
#include "product_few_rows.h"

namespace tk::TK_ISA {
namespace {

constexpr int kOutputs = 48;  // weight rows at a time: whole tiles, and whole cache lines of output
constexpr int kDepth = 128;   // of the inputs at a time, which then stay in L1
constexpr int kMostDotRows = kRegisters == 16 ? 5 : 8;
constexpr int64_t kMostInputBytes = 24 << 10, kPartBytes = 18 << 10;
constexpr int64_t kMostStretchBytes = 200 << 10;  // two of them share L2 with the inputs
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

// Where `dot_products` fetches later weights, in bytes.
struct Fetching {
  int64_t start, by_output;  // from the weight's first element
  int64_t by_row, by_vec;    // among the rows that are read together; zero `by_vec` goes on in line

  // In the order of the addresses, which memory serves fastest.
  static Fetching in_line(int64_t row, int64_t vec) { return {4 * row + kBytesAhead, row, vec, 0}; }
  // Each pass over a stretch fetches its share of the next, so that memory never idles.
  static Fetching next_stretch(int64_t row, int64_t step, int64_t outputs, int pass, int passes) {
    return {outputs * row * (passes + pass) / passes, row / passes, step, 0};
  }
  // For a part of the depth.
  static Fetching down_rows(int64_t row, int64_t vec) { return {6 * row, row, row, vec}; }
};

// Every one of Rows inputs against a few weight rows, with the lanes along the depth. With Pairs,
// each element of both is two bf16 numbers.
template <int Rows, bool Pairs, class T>
void dot_products(float* out, Panel inputs, const T* weight, int64_t stride, int64_t outputs,
                  int64_t depth, const Fetching fetching) {
  constexpr int kAtOnce = std::min(4, (kRegisters - 1) / (Rows + 1));
  const int64_t by_vec = fetching.by_vec ? fetching.by_vec : kAtOnce * fetching.by_row;
  for (int64_t first = 0; first < outputs; first += kAtOnce) {
    const T* rows[kAtOnce];
    TK_UNROLL for (int n = 0; n < kAtOnce; ++n) rows[n] =
        weight + std::min(first + n, outputs - 1) * stride;
    const char* ahead =
        reinterpret_cast<const char*>(weight) + fetching.start + first * fetching.by_output;
    Vec sums[Rows][4] = {};
    for_each_vec(depth, [&](int64_t i, auto part) TK_LAMBDA {
      Vec weights[kAtOnce];
      TK_UNROLL for (int n = 0; n < kAtOnce; ++n) {
        __builtin_prefetch(ahead + n * fetching.by_row);
        weights[n] = load(rows[n] + i, part);
      }
      ahead += by_vec;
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

// The inputs pass over a stretch of the weight a few at a time, while that stays in cache.
template <bool Pairs>
class Dots {
 public:
  Dots(const Matrix& out, const Matrix& input)
      : out_(out),
        input_(input),
        widened_(Pairs ? 0 : input.rows, input.columns),
        groups_(ceil_div(input.rows, kMostDotRows)) {
    if (!Pairs) read_rows(widened_, input);
    // While memory is the limit, a load that misses L1 queues behind the prefetches. So a
    // group takes the depth in parts that fit there.
    const int64_t bytes =
        std::min<int64_t>(input.rows, kMostDotRows) * input.columns * (Pairs ? 2 : 4);
    parts_ = bytes > kMostInputBytes ? ceil_div(bytes, kPartBytes) : 1;
  }

  void multiply_stretch(const Matrix& weight, Range these, const float* bias) const {
    const int64_t item = item_size(weight.tensor.dtype), row = weight.stride * item;
    const int64_t vec = kLanes * (Pairs ? 4 : item);
    for (int64_t group = 0; group < groups_; ++group) {
      const Range rows = part_of(input_.rows, 1, group, groups_);
      alignas(64) float sums[kMostDotRows * kOutputs], later[kMostDotRows * kOutputs];
      for (int64_t part = 0; part < parts_; ++part) {
        const Range inner = part_of(input_.columns, 2 * kLanes, part, parts_);
        const Fetching fetching =
            groups_ > 1  ? Fetching::next_stretch(row, vec / groups_, these.count,
                                                  group * parts_ + part, groups_ * parts_)
            : parts_ > 1 ? Fetching::down_rows(row, vec)
                         : Fetching::in_line(row, vec);
        multiply_part(part ? later : sums, weight.with_rows(these), rows, inner, fetching);
        for (int64_t r = 0; r < rows.count; ++r) {
          add(sums + r * kOutputs, part ? later + r * kOutputs : bias + these.begin, these.count);
        }
      }
      write_rows(out_.with_rows(rows).with_columns(these), {sums, kOutputs}, 1);
    }
  }

 private:
  void multiply_part(float* sums, const Matrix& stretch, Range rows, Range inner,
                     const Fetching& fetching) const {
    const Matrix weights = stretch.with_columns(inner);
    if constexpr (Pairs) {
      const Panel pairs = as_pairs(weights);
      dot_products_of<true>(rows.count, sums, as_pairs(input_.with_rows(rows).with_columns(inner)),
                            pairs.data, pairs.stride, weights.rows, inner.count / 2, fetching);
    } else {
      const Panel inputs{widened_.row(rows.begin) + inner.begin, widened_.stride};
      with_floats(weights.tensor, [&](const auto* data) {
        dot_products_of<false>(rows.count, sums, inputs, data + weights.offset, weights.stride,
                               weights.rows, inner.count, fetching);
      });
    }
  }

  const Matrix out_, input_;
  const OwnedPanel widened_;
  const int64_t groups_;
  int64_t parts_;
};

// The transposed product: weights are broadcast, and the lanes are input rows.
class Tiles {
 public:
  Tiles(const Matrix& out, const Matrix& input)
      : out_(out),
        depth_(input.columns),
        vecs_(ceil_div(input.rows, kLanes)),
        is_staged_(input.tensor.dtype != DType::kFloat32),
        inputs_(depth_, input.rows),
        sums_(kOutputs, input.rows),
        staged_(is_staged_ && vecs_ ? kOutputs : 0, depth_) {
    read_transposed(inputs_, input);
  }

  void multiply_stretch(const Matrix& weight, Range these, Range next, const float* bias) const {
    if (vecs_ == 0) return;
    const Matrix rows = weight.with_rows(these);
    if (is_staged_) read_rows(staged_, rows);
    const Panel weights =
        is_staged_ ? Panel(staged_) : Panel{weight.tensor.as<float>() + rows.offset, rows.stride};
    Lookahead ahead(ceil_div(vecs_, kTileVecs));
    expect(ahead, weight.with_rows(next));
    for (int64_t n = 0; n < these.count; ++n) {
      fill(sums_.row(n), vecs_ * kLanes, bias[these.begin + n]);
    }
    for (int64_t k = 0; k < depth_; k += kDepth) {
      multiply<false>(sums_, {weights.data + k, weights.stride, 1}, inputs_.from_row(k),
                      these.count, vecs_, std::min<int64_t>(kDepth, depth_ - k), Update::add(),
                      ahead);
    }
    write_transposed(out_.with_columns(these), sums_, nullptr);
  }

 private:
  const Matrix out_;
  const int64_t depth_, vecs_;
  const bool is_staged_;
  const OwnedPanel inputs_, sums_, staged_;
};

// Dots take the rest, which would leave much of a vector idle.
int64_t rows_for_tiles(const Matrix& input) {
  const int64_t rest = input.rows % kLanes;
  const bool is_small = input.rows * input.columns * 4 <= kMostInputBytes;
  if (input.rows <= std::max(8, is_small ? kLanes * 3 / 4 : 0)) return 0;
  return rest <= kLanes / 2 ? input.rows - rest : input.rows;
}

// For a weight whose rows run along the depth.
template <bool Pairs>
void multiply_by_stretches(int share, int shares, const Matrix& out, const Matrix& input,
                           const Matrix& weight, const float* bias) {
  const int64_t tiled = Pairs ? 0 : rows_for_tiles(input);
  const Range first{0, tiled}, second{tiled, input.rows - tiled};
  const Tiles tiles(out.with_rows(first), input.with_rows(first));
  const Dots<Pairs> dots(out.with_rows(second), input.with_rows(second));
  const Range mine = part_of(weight.rows, 16, share, shares);  // whole cache lines of output
  const int64_t stretch =
      kOutputs * weight.columns * item_size(weight.tensor.dtype) > kMostStretchBytes ? 16
                                                                                     : kOutputs;
  for (int64_t done = 0; done < mine.count; done += stretch) {
    const Range these = mine.from(done, stretch);
    tiles.multiply_stretch(weight, these, mine.from(done + stretch, stretch), bias);
    dots.multiply_stretch(weight, these, bias);
  }
}

// sums (rows x outputs) += inputs (rows x Streams) @ weight (Streams x outputs).
template <int Streams, class T>
void add_streams(Panel sums, Panel inputs, int64_t rows, const T* weight, int64_t stride,
                 int64_t outputs) {
  for_each_vec(outputs, [&](int64_t i, auto part) TK_LAMBDA {
    Vec weights[Streams];
    TK_UNROLL for (int n = 0; n < Streams; ++n) {
      __builtin_prefetch(weight + (n + Streams) * stride + i);
      weights[n] = load(weight + n * stride + i, part);
    }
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
  const auto run = !is_transposed ? multiply_by_streams
                   : is_paired    ? multiply_by_stretches<kHasPairs>
                                  : multiply_by_stretches<false>;
  in_parallel(shares, [&](int share) { run(share, shares, out, input, weight, bias); });
}

}  // namespace tk::TK_ISA
