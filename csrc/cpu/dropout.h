// The hash of `reference/dropout.py`. Lanes may run along a row or down a column.
#pragma once

#include "../tensor.h"
#include "simd.h"

namespace tk::TK_ISA {

class Dropout {
 public:
  struct Rows {
    WordVec offset, salt;
  };

  Dropout(const Tensor& seed, double p)
      : active_(bool(seed)),
        seed_(seed ? *seed.as<uint64_t>() : 0),
        threshold_(std::min<int64_t>(p * 0x1p32, UINT32_MAX) - 0x80000000ll),
        scale_(p < 1 ? 1 / (1 - p) : 0) {}

  explicit operator bool() const { return active_; }
  float scale() const { return scale_; }

  // Lane i is row `first + i * step`.
  TK_INLINE Rows rows(int64_t first, uint32_t step) const {
    const WordVec low = uint32_t(first) + (WordVec)kLaneIndex * step;
    const WordVec high = uint32_t(first >> 32) - (WordVec)(low < uint32_t(first));
    const WordVec mixed = mix(low ^ uint32_t(seed_));
    const WordVec offset = mix(mixed + uint32_t(seed_ >> 32) + high * kGolden);
    return {offset, mix(offset ^ uint32_t(seed_)) + mixed};
  }

  // One row, where lane i is i columns further on.
  TK_INLINE Rows row(int64_t index) const {
    const Rows same = rows(index, 0);
    return {same.offset + (WordVec)kLaneIndex * kGolden, same.salt};
  }

  TK_INLINE IntVec keeps(const Rows& rows, int64_t column) const {
    const WordVec counter = rows.offset + uint32_t(column) * kGolden;
    return (IntVec)(fold((fold(counter, 16) ^ rows.salt) * kMix1, 15) * kMix2) >= threshold_;
  }

  // A product, so that a dropped NaN stays NaN as it does in torch.
  TK_INLINE Vec factors(const Rows& rows, int64_t column) const {
    return zero_unless(keeps(rows, column), splat(scale_));
  }

 private:
  static constexpr uint32_t kGolden = 0x9E3779B9, kMix1 = 0x7FEB352D, kMix2 = 0x846CA68B;

  static TK_INLINE WordVec fold(WordVec words, int shift) { return words ^ words >> shift; }
  static TK_INLINE WordVec mix(WordVec words) {
    return fold(fold(fold(words, 16) * kMix1, 15) * kMix2, 16);
  }

  bool active_;
  uint64_t seed_;
  int32_t threshold_;
  float scale_;
};

}  // namespace tk::TK_ISA
