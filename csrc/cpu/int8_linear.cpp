// activation(input @ weight.T + bias), for int8 weights that are packed in panels of 64 outputs.
//
// A task owns a block of rows and a range of panels. It rotates each group of a row's inputs as the
// weights were, and rounds it to int8 with a scale of its own. A tile sums one group in integer
// registers, and then scales that into float sums which stay in L1.
#include "activation.h"
#include "int8_dot.h"
#include "kernels.h"
#include "rows.h"

namespace tk::TK_ISA {
namespace {

constexpr int kPanel = 64, kQuad = 4, kGroup = 64;  // as in `backends/interface.py`
constexpr int kStepBytes = kPanel * kQuad;
constexpr int64_t kMostBlockRows = 96;    // their integers stay in L2 beside a panel
constexpr int64_t kFewestBlockRows = 24;  // with fewer, threads share out the weights instead
constexpr int64_t kStreamingBytesAhead = 4096;

constexpr int kGroupVecs = kGroup / kLanes;

// The Walsh-Hadamard transform: butterflies within each vector, and then between vectors.
template <int Distance = 1>
TK_INLINE void rotate(Vec (&values)[kGroupVecs]) {
  TK_UNROLL for (int i = 0; i < kGroupVecs; ++i) {
    const Vec value = values[i];
    if constexpr (Distance < kLanes) {
      const Vec signs = (kLaneIndex & Distance) == 0 ? splat(1) : splat(-1);
      values[i] = value * signs + shuffle<Partner<Distance>>(value, value);
    } else if (constexpr int kApart = Distance / kLanes; !(i & kApart)) {
      values[i] = value + values[i + kApart];
      values[i + kApart] = value - values[i + kApart];
    }
  }
  if constexpr (2 * Distance < kGroup) rotate<2 * Distance>(values);
}

struct Call {
  const Tensor &out, &input;
  const uint8_t* codes;
  const float* scales;
  Parameter::View bias;
  std::string_view activation;
  int64_t rows, columns, groups, panels, row_parts, column_parts;
};

// Fetches weights while a tile works on earlier ones.
struct Ahead {
  const uint8_t* next;
  int64_t stride;  // a quarter of what each step fetches
};

template <class Dot>
class Worker {
  using Input = typename Dot::Input;

 public:
  explicit Worker(const Call& call)
      : call_(call),
        most_rows_(ceil_div(call.rows, call.row_parts)),
        inputs_(most_rows_ * call.groups * kGroup * sizeof(Input) / sizeof(float)),
        input_scales_(most_rows_ * call.groups),
        offsets_(most_rows_),
        sums_(Dot::kRows * kPanel) {}

  void operator()(int64_t task) {
    const int64_t down = task / call_.column_parts, across = task % call_.column_parts;
    const int64_t first = call_.rows * down / call_.row_parts;
    const int64_t rows = call_.rows * (down + 1) / call_.row_parts - first;
    const int64_t tiles = ceil_div(rows, Dot::kRows), depth = call_.input.size(1);
    // Tiles are of nearly equal height, since a low one leaves the multipliers idle.
    const auto tile_start = [&](int64_t tile) { return rows * tile / tiles; };
    with_floats(call_.input, [&](auto* input) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const int64_t start = tile_start(tile), height = tile_start(tile + 1) - start;
        for (int row = 0; row < height; ++row) {
          quantize(input + (first + start + row) * depth, depth, start, row, height);
        }
      }
    });
    const int64_t panel_bytes = call_.groups * kGroup * kPanel;
    const int64_t stride = ceil_div(kStepBytes / 4, tiles);
    const int64_t end = call_.panels * (across + 1) / call_.column_parts;
    for (int64_t panel = call_.panels * across / call_.column_parts; panel < end; ++panel) {
      const uint8_t* codes = call_.codes + panel * panel_bytes;
      for (int64_t tile = 0, start = 0; tile < tiles; ++tile) {
        const int64_t height = tile_start(tile + 1) - start;
        const int64_t distance =
            tiles == 1 ? kStreamingBytesAhead : panel_bytes + panel_bytes * tile / tiles;
        multiply_rows(height, start, codes, {codes + distance, stride});
        finish(first + start, height, panel * kPanel);
        start += height;
      }
    }
  }

 private:
  // A tile's rows are interleaved a group at a time, so that one pointer serves them all.
  Input* inputs_of(int64_t start) const {
    return reinterpret_cast<Input*>(+inputs_) + start * call_.groups * kGroup;
  }
  float* scales_of(int64_t start) const { return input_scales_ + start * call_.groups; }

  template <class T>
  void quantize(const T* from, int64_t depth, int64_t start, int row, int height) {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    constexpr float kSmallest = 1e-30f;    // keeps the scale and its inverse normal numbers
    const auto larger = [](Vec a, Vec b) TK_LAMBDA {  // as integers, so that NaN wins
      return (Vec)((IntVec)a > (IntVec)b ? (IntVec)a : (IntVec)b);
    };
    Input* to = inputs_of(start) + row * kGroup;
    float* scale = scales_of(start) + row;
    Vec total{};
    T padded[kGroup];
    for (int64_t done = 0; done < depth; done += kGroup, to += height * kGroup, scale += height) {
      const T* group = from + done;
      if (depth - done < kGroup) {
        std::fill(std::copy(group, from + depth, padded), padded + kGroup, T{});
        group = padded;
      }
      Vec values[kGroupVecs], magnitudes{}, sum{};
      TK_UNROLL for (int i = 0; i < kGroupVecs; ++i) values[i] = load(group + i * kLanes);
      rotate(values);
      TK_UNROLL for (const Vec value : values) magnitudes = larger(magnitudes, abs(value));
      const float largest = std::max(reduce(magnitudes, larger), kSmallest);
      const float inverse = 127 / largest;
      TK_UNROLL for (int i = 0; i < kGroupVecs; ++i) {
        const Vec shifted = values[i] * inverse + kRounder;
        Dot::store_inputs(to + i * kLanes, (IntVec)shifted);
        sum += shifted - kRounder;
      }
      *scale = largest * (1.0f / 127 / kGroup);
      total += sum * *scale;
    }
    offsets_[start + row] = -Dot::kOffsetInSums * sum_of(total);
  }

  template <int Height = Dot::kRows>
  void multiply_rows(int height, int64_t start, const uint8_t* codes, Ahead ahead) {
    if constexpr (Height > 1) {
      if (height < Height) return multiply_rows<Height - 1>(height, start, codes, ahead);
    }
    // One row has registers to spare for more of the panel's width.
    constexpr int kVecs = Height == 1 ? kPanel / kLanes : Dot::kVecs;
    for (int column = 0; column < kPanel; column += kVecs * kLanes) {
      multiply_tile<Height, kVecs>(sums_ + column, inputs_of(start), scales_of(start),
                                   offsets_ + start, codes + column * kQuad, call_.groups, ahead);
    }
  }

  template <int Height, int Vecs>
  [[gnu::noinline]] static void multiply_tile(float* sums, const Input* inputs, const float* scales,
                                              const float* offsets, const uint8_t* codes,
                                              int64_t groups, Ahead& ahead) {
    const uint8_t* next = ahead.next;
    const int64_t stride = ahead.stride;
    TK_UNROLL for (int row = 0; row < Height; ++row) {
      TK_UNROLL for (int i = 0; i < Vecs; ++i) {
        store(sums + row * kPanel + i * kLanes, splat(offsets[row]));
      }
    }
    for (; groups > 0; --groups, inputs += Height * kGroup, scales += Height) {
      IntVec dots[Height][Vecs];
      TK_UNROLL for (int row = 0; row < Height; ++row) {
        TK_UNROLL for (int i = 0; i < Vecs; ++i) dots[row][i] = IntVec{};
      }
      for (int k = 0; k < kGroup; k += kQuad, codes += kStepBytes) {
        typename Dot::Weights weights[Vecs];
        TK_UNROLL for (int i = 0; i < Vecs; ++i) {
          weights[i] = Dot::load_weights(codes + i * kLanes * kQuad);
        }
        TK_UNROLL for (int line = 0; line < Vecs * kLanes / 16; ++line, next += stride) {
          __builtin_prefetch(next, 0, 2);
        }
        TK_UNROLL for (int row = 0; row < Height; ++row) {
          const auto quad = Dot::load_inputs(inputs + row * kGroup + k);
          TK_UNROLL for (int i = 0; i < Vecs; ++i) {
            dots[row][i] = Dot::add(dots[row][i], weights[i], quad);
          }
        }
      }
      TK_UNROLL for (int row = 0; row < Height; ++row) {
        const Vec scale = splat(scales[row]);
        TK_UNROLL for (int i = 0; i < Vecs; ++i) {
          float* sum = sums + row * kPanel + i * kLanes;
          store(sum, load(sum) + __builtin_convertvector(dots[row][i], Vec) * scale);
        }
      }
      asm volatile("" ::: "memory");  // or the compiler would hold the float sums too, and spill
    }
    ahead.next = next;
  }

  void finish(int64_t first_row, int height, int64_t column) const {
    const int64_t columns = call_.columns;
    const float *sums = sums_, *scales = call_.scales + column;
    const Parameter::View bias = call_.bias;
    with_activation(call_.activation, [&](auto activation) {
      with_floats(call_.out, [&](auto* data) {
        auto* out = data + first_row * columns + column;
        const int64_t width = std::min<int64_t>(kPanel, columns - column);
        for_each_vec(width, [&](int64_t i, auto part) TK_LAMBDA {
          const Vec scale = load(scales + i, part), shift = bias.at(column + i, part);
          for (int row = 0; row < height; ++row) {
            const Vec value = load(sums + row * kPanel + i) * scale + shift;
            store(out + row * columns + i, activation.value(value), part);
          }
        });
      });
    });
  }

  const Call& call_;
  const int64_t most_rows_;
  Buffer inputs_, input_scales_, offsets_, sums_;
};

}  // namespace

void int8_linear(int threads, Out out, In input, In codes, In scales, In bias,
                 std::string_view activation) {
  require_floats(out, input, bias);
  require_dtype(DType::kUInt8, codes);
  require_dtype(DType::kFloat32, scales);
  const int64_t rows = out.size(0), columns = out.size(1);
  const int64_t groups = ceil_div(input.size(1), kGroup), panels = ceil_div(columns, kPanel);
  if (codes.numel() != panels * kPanel * groups * kGroup || scales.numel() != columns) {
    throw ArgumentError("the int8 weight does not have the shape of this product");
  }
  const Parameter biases(bias, 0);
  threads = threads_for(threads, rows * panels, (rows + 3) * codes.numel() / 32);
  const int64_t across = std::min(panels, ceil_div(threads, ceil_div(rows, kFewestBlockRows)));
  const int64_t down =
      std::min(rows, round_up(ceil_div(rows, kMostBlockRows), ceil_div(threads, across)));
  const Call call{out,
                  input,
                  codes.as<uint8_t>(),
                  scales.as<float>(),
                  biases.view(),
                  activation,
                  rows,
                  columns,
                  groups,
                  panels,
                  down,
                  across};
  with_int8_dot([&](auto dot) {
    share_tasks(std::min<int64_t>(threads, down * across), down * across,
                [&] { return Worker<decltype(dot)>(call); });
  });
}

}  // namespace tk::TK_ISA
