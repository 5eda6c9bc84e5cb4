// The hash of `reference/dropout.py`. Lanes may run along a row or down a column.
#pragma once

#include "../tensor.h"
#include "simd.h"

namespace tk::TK_ISA {

class Dropout {
 public:
  // Lanes that are rows share a column, whose hash is then scalar work.
  struct Rows {
    WordVec hashes;
  };
  // Lane i is i columns further on.
  struct Row {
    WordVec hash, counters;
  };

  Dropout(const Tensor& seed, double p)
      : active_(bool(seed)),
        seed_(seed ? *seed.as<uint64_t>() : 0),
        column_offset_(mix(uint32_t(seed_)) + uint32_t(seed_ >> 32)),
        threshold_(std::min<int64_t>(p * 0x1p32, UINT32_MAX) - 0x80000000ll),
        scale_(p < 1 ? 1 / (1 - p) : 0) {}

  explicit operator bool() const { return active_; }
  float scale() const { return scale_; }

  // Lane i is row `first + i * step`.
  TK_INLINE Rows rows(int64_t first, uint32_t step) const {
    const WordVec low = uint32_t(first) + (WordVec)kLaneIndex * step;
    const WordVec high = uint32_t(first >> 32) - (WordVec)(low < uint32_t(first));
    return {row_hash(low, high)};
  }

  TK_INLINE Row row(int64_t index) const {
    const uint32_t hash = row_hash(uint32_t(index), uint32_t(index >> 32));
    return {WordVec{} + hash, column_offset_ + (WordVec)kLaneIndex * kGolden};
  }

  TK_INLINE IntVec keeps(const Rows& rows, int64_t column) const {
    return passes(rows.hashes, column_offset_ + uint32_t(column) * kGolden);
  }

  TK_INLINE IntVec keeps(const Row& row, int64_t column) const {
    return passes(row.hash, row.counters + uint32_t(column) * kGolden);
  }

  // A product, so that a dropped NaN stays NaN as it does in torch.
  template <class Hashed>
  TK_INLINE Vec factors(const Hashed& rows, int64_t column) const {
    return zero_unless(keeps(rows, column), splat(scale_));
  }

 private:
  static constexpr uint32_t kGolden = 0x9E3779B9, kMix1 = 0x7FEB352D, kMix2 = 0x846CA68B;

  template <class Words>
  static TK_INLINE Words fold(Words words, int shift) {
    return words ^ words >> shift;
  }
  template <class Words>
  static TK_INLINE Words mix(Words words) {
    return fold(fold(fold(words, 16) * kMix1, 15) * kMix2, 16);
  }
  template <class Words>
  TK_INLINE Words row_hash(Words low, Words high) const {
    return mix(mix(low ^ uint32_t(seed_)) + uint32_t(seed_ >> 32) + high * kGolden);
  }
  template <class Words>
  TK_INLINE IntVec passes(WordVec row_hashes, Words counter) const {
    const Words column_hash = fold(counter, 16) * kMix1;
    return (IntVec)(row_hashes * (fold(column_hash, 15) | 1) + column_hash) >= threshold_;
  }

  bool active_;
  uint64_t seed_;
  uint32_t column_offset_;
  int32_t threshold_;
  float scale_;
};

}  // namespace tk::TK_ISA
