// The most arithmetic that this instruction set can do, for benchmarks to measure themselves
// against.
#include "kernels.h"
#include "parallel.h"

namespace tk::TK_ISA {

void spin_arithmetic(int threads, Out flops, int64_t rounds, bool bfloat16) {
  constexpr int kSums = 12;  // more than the latency times the number of units, on any core
  const bool pairs = kHasPairs && bfloat16;
  in_parallel(threads, [&](int) {
    volatile float unknown = 0.5f;
    const Vec factor = splat(unknown);
    Vec sums[kSums];
    TK_UNROLL for (Vec& sum : sums) sum = splat(unknown);
    for (int64_t round = 0; round < rounds && !pairs; ++round) {
      TK_UNROLL for (Vec& sum : sums) sum = sum * factor + factor;
    }
    if constexpr (kHasPairs) {
      for (int64_t round = 0; round < rounds && pairs; ++round) {
        TK_UNROLL for (Vec& sum : sums) sum = add_pair_products(sum, factor, factor);
      }
    }
    TK_UNROLL for (const Vec& sum : sums) unknown = sum_of(sum);
  });
  *flops.as<int64_t>() = threads * rounds * kSums * kLanes * (pairs ? 4 : 2);
}

}  // namespace tk::TK_ISA
