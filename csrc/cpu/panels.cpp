#include "panels.h"

namespace tk::TK_ISA {
namespace {

constexpr int lanes_in(Whole) { return kLanes; }
constexpr int lanes_in(First part) { return part.count; }

// Calls put(row, column, part, values) with the panel's columns as rows.
template <class Put>
TK_INLINE void for_each_transposed(int64_t rows, int64_t columns, Panel from, const float* factors,
                                   Put put) {
  for_each_vec(rows, [&](int64_t row, auto row_part) TK_LAMBDA {
    const Vec factor = factors ? load(factors + row) : splat(1);
    for_each_vec(columns, [&](int64_t column, auto part) TK_LAMBDA {
      Vec block[kLanes];
      TK_UNROLL for (int i = 0; i < kLanes; ++i) {
        block[i] = i < lanes_in(part) ? load(from.row(column + i) + row) * factor : Vec{};
      }
      transpose(block);
      TK_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (i < lanes_in(row_part)) put(row + i, column, part, block[i]);
      }
    });
  });
}

}  // namespace

void read_transposed(Panel to, const Matrix& from) {
  with_mask(from.tensor, [to, from](const auto* data) {
    for_each_vec(from.rows, [&](int64_t row, auto row_part) TK_LAMBDA {
      const auto* source = data + from.offset + row * from.stride;
      for_each_vec(from.columns, [&](int64_t column, auto part) TK_LAMBDA {
        Vec block[kLanes];
        TK_UNROLL for (int i = 0; i < kLanes; ++i) {
          block[i] = i < lanes_in(row_part) ? load(source + i * from.stride + column, part) : Vec{};
        }
        transpose(block);
        TK_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (i < lanes_in(part)) store(to.row(column + i) + row, block[i]);
        }
      });
    });
  });
}

void read_paired_rows(Panel to, const Matrix& from) {
  const BFloat16* first = from.tensor.as<BFloat16>() + from.offset;
  for (int64_t row = 0; row < from.rows; row += 2, first += 2 * from.stride) {
    const bool has_second = row + 1 < from.rows;
    for_each_vec(from.columns, [&](int64_t i, auto part) TK_LAMBDA {
      const Vec second = has_second ? load(first + from.stride + i, part) : Vec{};
      store(to.row(row / 2) + i, (Vec)((WordVec)load(first + i, part) >> 16 | (WordVec)second));
    });
  }
}

void read_paired_columns(Panel to, const Matrix& from) {
  // A pair moves as one float32 would.
  const Tensor pairs{from.tensor.as<BFloat16>() + from.offset, DType::kFloat32};
  read_transposed(to, {pairs, 0, from.stride / 2, from.rows, from.columns / 2});
}

void write_transposed(const Matrix& to, Panel from, const float* factors) {
  with_floats(to.tensor, [to, from, factors](auto* data) {
    for_each_transposed(to.rows, to.columns, from, factors,
                        [&](int64_t row, int64_t column, auto part, Vec values) TK_LAMBDA {
                          store(data + to.offset + row * to.stride + column, values, part);
                        });
  });
}

void add_transposed(const Matrix& to, Panel from) {
  float* const data = to.tensor.as<float>() + to.offset;
  if (to.stride == 0) {  // all rows are one, and summing them first rounds less
    for (int64_t column = 0; column < to.columns; ++column) {
      data[column] += reduce_sum(
          to.rows, [&](int64_t i, auto) TK_LAMBDA { return load(from.row(column) + i); });
    }
    return;
  }
  for_each_transposed(to.rows, to.columns, from, nullptr,
                      [&](int64_t row, int64_t column, auto part, Vec values) TK_LAMBDA {
                        float* target = data + row * to.stride + column;
                        store(target, load(target, part) + values, part);
                      });
}

}  // namespace tk::TK_ISA
