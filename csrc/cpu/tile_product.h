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

// What a thread will read next. `multiply` fetches a little of it with every tile, so that the
// loads overlap the arithmetic.
class Lookahead {
 public:
  // The fetching is spread over this many passes of `multiply` over as many bytes.
  explicit Lookahead(int64_t passes = 1) : pace_(1024 / passes + 1) {}
  void clear() { count_ = current_ = 0, offset_ = 0; }
  void add(const char* start, int64_t row_bytes, int64_t stride, int64_t rows) {
    if (stride == row_bytes) row_bytes *= rows, rows = 1;
    if (rows > 0 && row_bytes > 0 && count_ < kRegions)
      regions_[count_++] = {start, row_bytes, stride, rows};
  }
  TK_INLINE void fetch(int64_t bytes_read) {
    int64_t cache_lines = 1 + bytes_read * pace_ / (1024 * kCacheLineBytes);
    while (cache_lines > 0 && current_ < count_) {
      Region& region = regions_[current_];
      const int64_t end = std::min(region.row_bytes, offset_ + cache_lines * kCacheLineBytes);
      for (; offset_ < end; offset_ += kCacheLineBytes, --cache_lines)
        __builtin_prefetch(region.row + offset_, 0, 2);
      if (offset_ < region.row_bytes) return;
      offset_ = 0, region.row += region.stride, current_ += --region.rows == 0;
    }
  }

 private:
  static constexpr int kRegions = 8, kCacheLineBytes = 64;
  struct Region {
    const char* row;
    int64_t row_bytes, stride, rows;
  } regions_[kRegions];
  int count_ = 0, current_ = 0;
  int64_t offset_ = 0, pace_;
};

// How a product lands in its output.
struct Update {
  bool accumulates;
  float scale;
  const float* by_column;

  // out = product * scale
  static Update assign(float scale = 1) { return {false, scale, nullptr}; }
  // out = product + offsets
  static Update offset(const float* offsets) { return {false, 1, offsets}; }
  // out = out * factors + product
  static Update add(const float* factors = nullptr) { return {true, 1, factors}; }
};

// out (rows x vecs vectors) from left (rows x depth) and right (depth x vecs vectors).
// With Pairs, each element of both operands is two bf16 numbers along the depth.
template <bool Pairs>
void multiply(Panel out, Left left, Panel right, int64_t rows, int64_t vecs, int64_t depth,
              Update update, Lookahead& ahead);

}  // namespace tk::TK_ISA
