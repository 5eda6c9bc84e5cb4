// The register-tiled matrix product inside the fused kernels.
#pragma once

#include "simd.h"

namespace tk::TK_ISA {

// The widest tile, in vectors. With its rows it fills the registers: 4 x 3 of 16, or 6 x 4 of 32.
constexpr int kTileVecs = kRegisters == 16 ? 3 : 4;

// The left operand is broadcast an element at a time, so it needs no packing and may be transposed.
struct Left {
  const float* data;
  int64_t row_stride, depth_stride;
};

// Rows of whole vectors.
struct Panel {
  float* data;
  int64_t stride;

  float* row(int64_t index) const { return data + index * stride; }
  Panel from_row(int64_t index) const { return {row(index), stride}; }
  Left as_left() const { return {data, stride, 1}; }
  Left transposed() const { return {data, 1, stride}; }
};

// How a product lands in its output.
struct Update {
  bool accumulates;
  float scale;
  const float* column_factors;

  static Update assign(float scale = 1) { return {false, scale, nullptr}; }
  // out = out * column_factors + product
  static Update add(const float* column_factors = nullptr) { return {true, 1, column_factors}; }
};

// out (rows x vecs vectors) from left (rows x depth) and right (depth x vecs vectors).
// With Pairs, each element of both operands is two bf16 numbers along the depth.
template <bool Pairs>
void multiply(Panel out, Left left, Panel right, int64_t rows, int64_t vecs, int64_t depth,
              Update update);

}  // namespace tk::TK_ISA
