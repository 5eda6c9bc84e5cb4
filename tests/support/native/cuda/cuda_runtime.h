// Enough of CUDA to run a kernel's own source on the host. Blocks run in turn, and a block's
// threads are coroutines that give way only at a barrier or a shuffle. So a missing barrier shows
// as a wrong result, and one that some threads never reach is reported as an error.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cassert>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

using cudaError_t = const char*;
using cudaStream_t = struct Stream*;
using std::max;
using std::min;
constexpr cudaError_t cudaSuccess = nullptr;

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline dim3 blockIdx, threadIdx;

namespace host {

constexpr int kWarp = 32, kMostThreads = 1024, kStackBytes = 1 << 16;

struct Barrier {
  unsigned waiting = 0, generation = 0;
};

inline ucontext_t scheduler, threads[kMostThreads];
inline Barrier block_barrier, warp_barriers[kMostThreads / kWarp];
inline unsigned block_size, finished, progress;
inline bool has_finished[kMostThreads];
inline std::function<void()> body;
inline cudaError_t failure;

inline void wait(Barrier& barrier, unsigned participants) {
  const unsigned generation = barrier.generation;
  ++progress;
  if (++barrier.waiting == participants) barrier = {0, generation + 1};
  while (barrier.generation == generation) swapcontext(&threads[threadIdx.x], &scheduler);
}

inline void run_thread() {
  body();
  has_finished[threadIdx.x] = true, ++finished, ++progress;
}

inline void run_block() {
  static std::vector<char> stacks(kMostThreads * kStackBytes);
  for (unsigned i = 0; i < block_size; ++i) {
    getcontext(&threads[i]);
    threads[i].uc_stack = {&stacks[i * kStackBytes], 0, kStackBytes};
    threads[i].uc_link = &scheduler;
    makecontext(&threads[i], run_thread, 0);
    has_finished[i] = false;
  }
  for (finished = 0; finished < block_size && !failure;) {
    progress = 0;
    for (threadIdx.x = 0; threadIdx.x < block_size; ++threadIdx.x) {
      if (!has_finished[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
    }
    if (progress == 0) failure = "threads wait at a barrier that others never reach";
  }
}

}  // namespace host

inline void __syncthreads() { host::wait(host::block_barrier, host::block_size); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  static float offered[host::kMostThreads];
  host::Barrier& warp = host::warp_barriers[threadIdx.x / host::kWarp];
  offered[threadIdx.x] = value;
  host::wait(warp, host::kWarp);
  const float received = offered[threadIdx.x ^ distance];
  host::wait(warp, host::kWarp);
  return received;
}

// The kernel goes on, as it would on a GPU built with NDEBUG, and the launch then fails.
#undef assert
#define assert(condition) (void)((condition) || (host::failure = #condition))

template <class Argument>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Argument),
                               Argument argument) {
  host::failure = cudaSuccess, host::block_size = config->blockDim.x;
  host::block_barrier = {};
  std::fill(std::begin(host::warp_barriers), std::end(host::warp_barriers), host::Barrier{});
  host::body = [=] { kernel(argument); };
  for (blockIdx.x = 0; blockIdx.x < config->gridDim.x; ++blockIdx.x) host::run_block();
  return host::failure;
}

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) { return error; }
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}
