#include "tile_product.h"

namespace tk::TK_ISA {
namespace {

// As many rows as the registers hold beside the operands; past 8, addressing them spills instead.
constexpr int tile_rows(int vecs) { return std::min(8, (kRegisters - vecs - 1) / vecs); }

// Prefetches wait once a few dozen are in flight, so they are spread along the depth.
constexpr int64_t kStretch = 32;

template <bool Pairs, int Rows, int Vecs>
TK_INLINE void multiply_tile(Panel out, Left left, Panel right, int64_t depth, Update update,
                             Lookahead& ahead) {
  Vec sums[Rows][Vecs] = {};
  const float *a = left.data, *b = right.data;
  for (int64_t rest = depth; rest > 0; rest -= kStretch) {
    const int64_t stretch = std::min(rest, kStretch);
    ahead.fetch(stretch * Rows * sizeof(float));
    _Pragma("GCC unroll 2") for (int64_t k = stretch; k > 0; --k) {
      Vec columns[Vecs];
      TK_UNROLL for (int v = 0; v < Vecs; ++v) columns[v] = load(b + v * kLanes);
      TK_UNROLL for (int r = 0; r < Rows; ++r) {
        const float* element = a + r * left.row_stride;
        TK_UNROLL for (int v = 0; v < Vecs; ++v) {
          if constexpr (Pairs) {
            const WordVec pair = read_bytes<uint32_t>(element) + WordVec{};
            sums[r][v] = add_pair_products(sums[r][v], (Vec)pair, columns[v]);
          } else {
            sums[r][v] += *element * columns[v];
          }
        }
      }
      a += left.depth_stride, b += right.stride;
    }
  }
  const auto finish = [&](auto combine) TK_LAMBDA {
    TK_UNROLL for (int r = 0; r < Rows; ++r) {
      TK_UNROLL for (int v = 0; v < Vecs; ++v) {
        float* to = out.row(r) + v * kLanes;
        store(to, combine(sums[r][v], to, v * kLanes));
      }
    }
  };
  if (!update.accumulates && update.by_column) {
    finish([&](Vec sum, const float*, int column)
               TK_LAMBDA { return sum + load(update.by_column + column); });
  } else if (!update.accumulates) {
    finish([&](Vec sum, const float*, int) TK_LAMBDA { return sum * update.scale; });
  } else if (!update.by_column) {
    finish([&](Vec sum, const float* old, int) TK_LAMBDA { return load(old) + sum; });
  } else {
    finish([&](Vec sum, const float* old, int column)
               TK_LAMBDA { return load(old) * load(update.by_column + column) + sum; });
  }
}

// Tiles of Rows rows, and then smaller ones for what is left.
template <bool Pairs, int Vecs, int Rows = tile_rows(Vecs)>
__attribute__((noinline)) void multiply_strip(const Panel& out, const Left& left,
                                              const Panel& right, int64_t row, int64_t rows,
                                              int64_t depth, const Update& update,
                                              Lookahead& ahead) {
  for (; row + Rows <= rows; row += Rows) {
    const Left these{left.data + row * left.row_stride, left.row_stride, left.depth_stride};
    multiply_tile<Pairs, Rows, Vecs>(out.from_row(row), these, right, depth, update, ahead);
  }
  if constexpr (Rows > 1) {
    constexpr int kFewer = Rows > 4 ? 4 : Rows / 2;
    if (row < rows)
      multiply_strip<Pairs, Vecs, kFewer>(out, left, right, row, rows, depth, update, ahead);
  }
}

}  // namespace

template <bool Pairs>
void multiply(Panel out, Left left, Panel right, int64_t rows, int64_t vecs, int64_t depth,
              Update update, Lookahead& ahead) {
  while (vecs > 0) {
    // A strip one vector wide is slow, so leave two instead.
    const int64_t strip =
        vecs == kTileVecs + 1 ? kTileVecs - 1 : std::min<int64_t>(vecs, kTileVecs);
    const auto run = strip == 1   ? multiply_strip<Pairs, 1>
                     : strip == 2 ? multiply_strip<Pairs, 2>
                     : strip == 3 ? multiply_strip<Pairs, 3>
                                  : multiply_strip<Pairs, kTileVecs>;
    run(out, left, right, 0, rows, depth, update, ahead);
    vecs -= strip, out.data += strip * kLanes, right.data += strip * kLanes;
    if (update.by_column) update.by_column += strip * kLanes;
  }
}

template void multiply<false>(Panel, Left, Panel, int64_t, int64_t, int64_t, Update, Lookahead&);
#ifdef TK_BF16_DOT
template void multiply<true>(Panel, Left, Panel, int64_t, int64_t, int64_t, Update, Lookahead&);
#endif

}  // namespace tk::TK_ISA
