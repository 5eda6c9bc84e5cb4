// Moves matrices between tensors and the float32 panels that `multiply` works on.
#pragma once

#include "rows.h"
#include "tile_product.h"

namespace tk::TK_ISA {

struct Range {
  int64_t begin, count;
  Range from(int64_t skipped, int64_t most) const {
    return {begin + skipped, std::clamp<int64_t>(count - skipped, 0, most)};
  }
};

// Part `index` of `parts` near-equal parts of `length`, cut at multiples of `unit`.
inline Range part_of(int64_t length, int64_t unit, int64_t index, int64_t parts) {
  const auto cut = [&](int64_t i) {
    return std::min(length, ceil_div(length, unit) * i / parts * unit);
  };
  return {cut(index), cut(index + 1) - cut(index)};
}

// Rows of a tensor of any float type, or of a mask.
struct Matrix {
  const Tensor& tensor;
  int64_t offset, stride, rows, columns;

  Matrix with_rows(Range some) const {
    return {tensor, offset + some.begin * stride, stride, some.count, columns};
  }
  Matrix with_columns(Range some) const {
    return {tensor, offset + some.begin, stride, rows, some.count};
  }
};

inline void expect(Lookahead& ahead, const Matrix& matrix) {
  const int64_t bytes = item_size(matrix.tensor.dtype);
  ahead.add(matrix.tensor.as<char>() + matrix.offset * bytes, matrix.columns * bytes,
            matrix.stride * bytes, matrix.rows);
}

class OwnedPanel : public Panel {
 public:
  OwnedPanel(int64_t rows, int64_t columns) : buffer_(rows * padded(columns)) {
    data = buffer_, stride = padded(columns);
  }

 private:
  // A column of a panel whose stride is a multiple of 256 bytes falls into too few cache sets.
  static int64_t padded(int64_t columns) {
    const int64_t whole = round_up(columns, kLanes);
    return whole % 64 == 0 && whole > 64 ? whole + 16 : whole;
  }
  Buffer buffer_;
};

// Pads each row with zeros to whole vectors.
inline void read_rows(Panel to, const Matrix& from) {
  with_floats(from.tensor, [to, from](const auto* data) {
    for (int64_t row = 0; row < from.rows; ++row) {
      convert_padded(to.row(row), data + from.offset + row * from.stride, from.columns);
    }
  });
}

inline void write_rows(const Matrix& to, Panel from, float scale) {
  with_floats(to.tensor, [to, from, scale](auto* data) {
    for (int64_t row = 0; row < to.rows; ++row) {
      auto* target = data + to.offset + row * to.stride;
      for_each_vec(to.columns, [&](int64_t i, auto part) TK_LAMBDA {
        store(target + i, load(from.row(row) + i) * scale, part);
      });
    }
  });
}

inline void write_zeros(const Matrix& to) {
  const int64_t bytes = item_size(to.tensor.dtype);
  for (int64_t row = 0; row < to.rows; ++row) {
    std::memset(to.tensor.as<char>() + (to.offset + row * to.stride) * bytes, 0,
                to.columns * bytes);
  }
}

// Panel row c receives column c, padded with zeros to whole vectors.
void read_transposed(Panel to, const Matrix& from);
// Row r receives panel column r, times factors[r] if given. `add_transposed` takes float32 only.
void write_transposed(const Matrix& to, Panel from, const float* factors);
void add_transposed(const Matrix& to, Panel from);

// For a bf16 matrix. Panel row r receives its rows 2r and 2r + 1 as pairs, padded with zeros.
void read_paired_rows(Panel to, const Matrix& from);
// For a bf16 matrix whose stride and width are even. Panel row c receives its columns 2c and 2c
// + 1.
void read_paired_columns(Panel to, const Matrix& from);

// Calls body with whether products of this dtype run on bf16 pairs, as a compile-time flag.
template <class Body>
void with_pairs(DType dtype, Body body) {
  if constexpr (kHasPairs) {
    if (dtype == DType::kBFloat16) return body(std::true_type{});
  }
  body(std::false_type{});
}

// Each two rows become one of bf16 pairs.
inline void pair_rows(Panel to, Panel from, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += 2) {
    for (int64_t i = 0; i < columns; i += kLanes) {
      const Vec second = row + 1 < rows ? load(from.row(row + 1) + i) : Vec{};
      store(to.row(row / 2) + i, pair_lanes(load(from.row(row) + i), second));
    }
  }
}

// An operand of `multiply<Pairs>`: the float32 panel itself, or a copy of it in bf16 pairs.
template <bool Pairs>
class Operand {
 public:
  static constexpr int64_t depth(int64_t count) { return Pairs ? (count + 1) / 2 : count; }

  Operand(int64_t rows, int64_t columns) : paired_(Pairs ? rows : 0, columns) {}

  // For a product that runs down the panel's rows.
  Panel down_rows(Panel from, int64_t rows, int64_t columns) const {
    if constexpr (Pairs) pair_rows(paired_, from, rows, columns);
    return Pairs ? Panel(paired_) : from;
  }

  // For a product that runs along the panel's rows.
  Panel along_rows(Panel from, int64_t rows, int64_t columns) const {
    if constexpr (Pairs) {
      for (int64_t row = 0; row < rows; ++row) {
        const auto read = [&](int64_t i) TK_LAMBDA {
          if (i >= columns) return Vec{};
          return zero_unless(kLaneIndex < int(columns - i), load(from.row(row) + i));
        };
        for (int64_t i = 0; i < columns; i += 2 * kLanes) {
          store(paired_.row(row) + i / 2, pair_neighbours(read(i), read(i + kLanes)));
        }
      }
    }
    return Pairs ? Panel(paired_) : from;
  }

 private:
  OwnedPanel paired_;
};

}  // namespace tk::TK_ISA
