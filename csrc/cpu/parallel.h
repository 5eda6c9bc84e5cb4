// Threads, which are torch's own OpenMP pool, and their scratch memory.
#pragma once

#include <omp.h>

#include <atomic>
#include <exception>
#include <memory>
#include <new>

#include "simd.h"

namespace tk::TK_ISA {

// Uninitialised, on a cache line, with room for whole vectors.
class Buffer {
 public:
  explicit Buffer(int64_t count = 0) {
    if (count == 0) return;
    // By hand, because aligned allocation misses the allocator's per-thread cache.
    size_t space =
        round_up(count, kCacheLineFloats) * sizeof(float) + kCacheLineFloats * sizeof(float);
    memory_.reset(new char[space]);
    void* start = memory_.get();
    data_ = static_cast<float*>(std::align(kCacheLineFloats * sizeof(float), 1, start, space));
  }
  operator float*() const { return data_; }

 private:
  static constexpr int64_t kCacheLineFloats = 16;
  std::unique_ptr<char[]> memory_;
  float* data_ = nullptr;
};

// Waking a thread costs about as much as passing over this many elements.
constexpr int64_t kGrain = 8192;

inline int threads_for(int threads, int64_t tasks, int64_t elements) {
  return std::max<int64_t>(1, std::min({int64_t{threads}, tasks, elements / kGrain}));
}

// Calls body(share) once for each share below `shares`, at the same time where OpenMP allows.
template <class Body>
void in_parallel(int shares, Body body) {
  if (shares == 1) return body(0);
  std::exception_ptr failure;
  // The whole pool starts: libgomp ends the threads that a smaller team leaves out.
#pragma omp parallel num_threads(std::max(shares, omp_get_max_threads()))
  for (int share = omp_get_thread_num(); share < shares; share += omp_get_num_threads()) {
    try {
      body(share);
    } catch (...) {
#pragma omp critical(tk_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Calls body(share, begin, end) on equal ranges, so that sums repeat bit for bit.
template <class Body>
void split_evenly(int shares, int64_t count, Body body) {
  in_parallel(shares, [&](int share) {
    body(share, count * share / shares, count * (share + 1) / shares);
  });
}

// Hands out tasks of unequal cost. Each thread calls make_worker() once, and worker(task) on it.
template <class MakeWorker>
void share_tasks(int threads, int64_t tasks, MakeWorker make_worker) {
  std::atomic<int64_t> next{0};
  const int64_t step = std::max<int64_t>(1, tasks / (8 * threads));
  in_parallel(threads, [&](int) {
    auto worker = make_worker();
    for (int64_t first; (first = next.fetch_add(step, std::memory_order_relaxed)) < tasks;) {
      for (int64_t task = first; task < std::min(first + step, tasks); ++task) worker(task);
    }
  });
}

}  // namespace tk::TK_ISA
