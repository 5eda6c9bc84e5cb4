// New tokens against a cache. Reading the cache is the whole cost, so tensor cores are not used.
//
// A block owns one split of one key head's positions, for one token of up to four of the query
// heads that share it. Within the block a team of lanes owns every n-th key, each lane eight of its
// elements, and keeps its own online softmax. Teams are merged once, at the end.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cassert>
#include <cmath>

#include "decode_attention.h"

namespace tk::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kPerLane = 8;   // 16 bytes of a 16-bit type; a warp then covers a head of 256
constexpr int kInFlight = 4;  // keys that a team loads before it uses the first
constexpr float kLog2E = 1.44269504f;

struct Strided {
  void* data;
  int64_t by_row, by_head, by_position;

  template <class T>
  __device__ T* at(int64_t row, int64_t head, int64_t position = 0) const {
    return static_cast<T*>(data) + row * by_row + head * by_head + position * by_position;
  }
};

struct Problem {
  Strided out, query, key_cache, value_cache, key, value;
  Strided cache_index;  // by sequence and, in `by_head`, by position
  Strided alibi_slopes;
  const float *sinks, *bias;
  const int32_t *lengths, *starts;
  float* partials;
  int rows, capacity, kv_heads, group, dim, value_dim, splits, team_size;
  int tokens, left, right, distances;
  int block_size;  // 0 unless the cache is paged
  float scale, softcap;
};

template <class T>
struct alignas(16) Piece {
  T elements[kPerLane];
};

// Zeros past `dim`. Wide needs every row to start on 16 bytes and `dim` to be whole pieces.
template <bool Wide, class T>
__device__ Piece<T> load_piece(const T* row, int first, int dim) {
  Piece<T> piece = {};
  if constexpr (Wide) {
    if (first < dim) piece = *reinterpret_cast<const Piece<T>*>(row + first);
  } else {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (first + i < dim) piece.elements[i] = row[first + i];
    }
  }
  return piece;
}

__device__ float finite_or_zero(float row_max) { return row_max == -INFINITY ? 0.0f : row_max; }

// An online softmax in powers of two, for one element of the output.
struct Running {
  float row_max = -INFINITY, row_sum = 0, acc = 0;

  __device__ void merge(float other_max, float other_sum, float other_acc) {
    const float new_max = fmaxf(row_max, other_max), base = finite_or_zero(new_max);
    const float mine = exp2f(row_max - base), theirs = exp2f(other_max - base);
    row_max = new_max, row_sum = row_sum * mine + other_sum * theirs,
    acc = acc * mine + other_acc * theirs;
  }
  __device__ float result() const { return row_sum == 0 ? 0.0f : acc / row_sum; }
};

// In powers of two.
__device__ float score_of(const Problem& p, float product, int sequence, int head, int distance) {
  float score = product * (p.scale * kLog2E);
  if (p.softcap) score = tanhf(product * p.scale / p.softcap) * (p.softcap * kLog2E);
  if (p.alibi_slopes.data)
    score -= *p.alibi_slopes.at<float>(sequence, head) * kLog2E * abs(distance);
  if (p.bias)
    score += p.bias[int64_t{head} * p.distances + min(max(distance, 0), p.distances - 1)] * kLog2E;
  return score;
}

// -1 for an index outside the cache, so that nothing is touched there.
__device__ int cache_row(const Problem& p, int sequence, int position) {
  if (!p.cache_index.data) return sequence;
  const int row =
      *p.cache_index.at<int32_t>(sequence, p.block_size ? position / p.block_size : position);
  return row >= 0 && row < p.rows ? row : -1;
}

__device__ int cache_slot(const Problem& p, int position) {
  return p.block_size ? position % p.block_size : position;
}

template <class T>
__device__ void append(const Problem& p, int sequence, int kv_head, int position, int token) {
  const int row = cache_row(p, sequence, position), slot = cache_slot(p, position);
  if (row < 0) return;
  for (int i = threadIdx.x; i < p.dim; i += kThreads) {
    p.key_cache.at<T>(row, kv_head, slot)[i] = p.key.at<T>(sequence, kv_head, token)[i];
  }
  for (int i = threadIdx.x; i < p.value_dim; i += kThreads) {
    p.value_cache.at<T>(row, kv_head, slot)[i] = p.value.at<T>(sequence, kv_head, token)[i];
  }
}

// Unless told how few blocks must fit a multiprocessor, the compiler spills to fit one more.
template <class T, int Heads, bool Wide>
__global__ void __launch_bounds__(kThreads, 2) decode_kernel(const Problem p) {
  const int chunks = p.group / Heads, token = blockIdx.x / chunks % p.tokens;
  const int index = blockIdx.x / chunks / p.tokens;
  const int split = index % p.splits, kv_head = index / p.splits % p.kv_heads;
  const int sequence = index / p.splits / p.kv_heads;
  const int first_head = kv_head * p.group + blockIdx.x % chunks * Heads;
  const int teams = kThreads / p.team_size, team = threadIdx.x / p.team_size;
  const int first = threadIdx.x % p.team_size * kPerLane;

  const int held = p.lengths[sequence], appended = p.key.data ? p.tokens : 0;
  const bool lengths_fit_the_cache = held >= 0 && held <= p.capacity - appended;
  assert(lengths_fit_the_cache);
  const int length = lengths_fit_the_cache ? held + appended : 0;
  const int own = length - p.tokens + token, visible_end = min(length, own + p.right + 1);
  const int visible = min(max(max(own - p.left, 0), p.starts ? p.starts[sequence] : 0), length);
  const int share = (max(visible_end - visible, 0) + p.splits - 1) / p.splits;
  const int begin = visible + split * share, end = min(begin + share, visible_end);
  // A block writes the new tokens that it reads. Blocks that write the same one write equal bytes.
  for (int position = length - appended; lengths_fit_the_cache && position < length; ++position) {
    if ((position >= begin && position < end) || (position == own && split == 0)) {
      append<T>(p, sequence, kv_head, position, position - held);
    }
  }
  __syncthreads();

  float query[Heads][kPerLane], acc[Heads][kPerLane] = {}, row_max[Heads], row_sum[Heads] = {};
#pragma unroll
  for (int h = 0; h < Heads; ++h) {
    const Piece<T> piece =
        load_piece<false>(p.query.at<T>(sequence, first_head + h, token), first, p.dim);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) query[h][i] = float(piece.elements[i]);
    const bool holds_sink = p.sinks && split == 0 && team == 0;
    row_max[h] = holds_sink ? p.sinks[first_head + h] * kLog2E : -INFINITY;
    row_sum[h] = holds_sink;
  }

  bool cache_index_names_rows_of_the_cache = true;
  // Every thread runs every iteration, because the shuffles need the whole warp.
  for (int start = begin; start < end; start += teams * kInFlight) {
    Piece<T> keys[kInFlight] = {}, values[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int position = start + k * teams + team;
      const int row = position < end ? cache_row(p, sequence, position) : -1;
      cache_index_names_rows_of_the_cache &= position >= end || row >= 0;
      if (row < 0) continue;
      const int slot = cache_slot(p, position);
      keys[k] = load_piece<Wide>(p.key_cache.at<T>(row, kv_head, slot), first, p.dim);
      values[k] = load_piece<Wide>(p.value_cache.at<T>(row, kv_head, slot), first, p.value_dim);
    }
#pragma unroll
    for (int h = 0; h < Heads; ++h) {
      float scores[kInFlight] = {}, new_max = row_max[h];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) scores[k] += query[h][i] * float(keys[k].elements[i]);
      }
      for (int distance = p.team_size / 2; distance > 0; distance /= 2) {
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) scores[k] += __shfl_xor_sync(~0u, scores[k], distance);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int position = start + k * teams + team;
        const float score = score_of(p, scores[k], sequence, first_head + h, own - position);
        scores[k] = position < end ? score : -INFINITY;
        new_max = fmaxf(new_max, scores[k]);
      }
      const float base = finite_or_zero(new_max), factor = exp2f(row_max[h] - base);
      row_max[h] = new_max, row_sum[h] *= factor;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) acc[h][i] *= factor;
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const float weight = exp2f(scores[k] - base);
        row_sum[h] += weight;
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) acc[h][i] += weight * float(values[k].elements[i]);
      }
    }
  }
  assert(cache_index_names_rows_of_the_cache);

  __shared__ float all_acc[Heads][kThreads * kPerLane], all_maxima[Heads][kThreads],
      all_sums[Heads][kThreads];
#pragma unroll
  for (int h = 0; h < Heads; ++h) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) all_acc[h][threadIdx.x * kPerLane + i] = acc[h][i];
    if (first == 0) all_maxima[h][team] = row_max[h], all_sums[h][team] = row_sum[h];
  }
  __syncthreads();
  for (int index = threadIdx.x; index < Heads * p.value_dim; index += kThreads) {
    const int h = index / p.value_dim, i = index % p.value_dim;
    Running merged;
    for (int t = 0; t < teams; ++t) {
      merged.merge(all_maxima[h][t], all_sums[h][t], all_acc[h][t * p.team_size * kPerLane + i]);
    }
    if (!p.partials) {
      p.out.at<T>(sequence, first_head + h, token)[i] = T(merged.result());
      continue;
    }
    const int64_t head = int64_t{sequence} * p.kv_heads * p.group + first_head + h;
    float* partial =
        p.partials + ((head * p.tokens + token) * p.splits + split) * (p.value_dim + 2);
    partial[i] = merged.acc;
    if (i == 0) partial[p.value_dim] = merged.row_max, partial[p.value_dim + 1] = merged.row_sum;
  }
}

// A block merges the splits of one query.
template <class T>
__global__ void __launch_bounds__(kThreads) merge_kernel(const Problem p) {
  const int stride = p.value_dim + 2;
  const float* partials = p.partials + int64_t{blockIdx.x} * p.splits * stride;
  for (int i = threadIdx.x; i < p.value_dim; i += kThreads) {
    Running merged;
    for (const float* part = partials; part < partials + p.splits * stride; part += stride) {
      merged.merge(part[p.value_dim], part[p.value_dim + 1], part[i]);
    }
    static_cast<T*>(p.out.data)[int64_t{blockIdx.x} * p.value_dim + i] = T(merged.result());
  }
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error in decode_attention: ") +
                           cudaGetErrorString(status));
}

// Runs `body` with `device` current, and restores the caller's.
template <class Body>
void on_device(int device, Body body) {
  int previous;
  check(cudaGetDevice(&previous));
  if (previous != device) check(cudaSetDevice(device));
  const cudaError_t status = body();
  if (previous != device) check(cudaSetDevice(previous));
  check(status);
}

Strided strided(const Tensor& tensor) {
  if (!tensor) return {};
  return {tensor.data, tensor.stride(0), tensor.stride(1), tensor.ndim == 4 ? tensor.stride(2) : 0};
}

bool allows_wide_loads(const Tensor& cache) {
  const int64_t strides = cache.stride(0) | cache.stride(1) | cache.stride(2);
  const uintptr_t bytes =
      reinterpret_cast<uintptr_t>(cache.data) | strides * item_size(cache.dtype);
  return bytes % 16 == 0 && cache.size(3) % kPerLane == 0;
}

template <class T>
cudaError_t launch(const Problem& p, int64_t batch, bool wide, cudaStream_t stream) {
  const int heads = !wide ? 1 : p.group % 4 == 0 ? 4 : p.group % 2 == 0 ? 2 : 1;
  const auto kernel = !wide        ? decode_kernel<T, 1, false>
                      : heads == 4 ? decode_kernel<T, 4, true>
                      : heads == 2 ? decode_kernel<T, 2, true>
                                   : decode_kernel<T, 1, true>;
  const int64_t all_heads = batch * p.kv_heads * p.group * p.tokens;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(all_heads / heads * p.splits);
  config.blockDim = dim3(kThreads);
  config.stream = stream;
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, p);
  if (status != cudaSuccess || !p.partials) return status;
  config.gridDim = dim3(all_heads);
  return cudaLaunchKernelEx(&config, merge_kernel<T>, p);
}

}  // namespace

void decode_attention(const Tensor& out, const Tensor& partials, const Decode& call, void* stream) {
  check_dtypes(out, call);
  Problem p = {
      strided(out),      strided(call.query), strided(call.key_cache),  strided(call.value_cache),
      strided(call.key), strided(call.value), strided(call.cache_index)};
  p.lengths = call.lengths.as<int32_t>();
  p.partials = partials.as<float>();
  p.rows = call.key_cache.size(0);
  p.kv_heads = call.key_cache.size(1);
  p.capacity = call.capacity();
  p.block_size = call.is_paged ? call.key_cache.size(2) : 0;
  p.tokens = call.tokens();
  p.left = call.left;
  p.right = call.right;
  p.starts = call.starts.as<int32_t>();
  p.bias = call.bias.as<float>();
  p.distances = call.bias ? call.bias.size(1) : 0;
  p.group = out.size(1) / p.kv_heads;
  p.dim = call.query.size(-1);
  p.value_dim = out.size(-1);
  p.splits = partials ? partials.size(2) : 1;
  p.scale = call.scale;
  p.softcap = call.softcap;
  p.alibi_slopes = strided(call.alibi_slopes);
  p.sinks = call.sinks.as<float>();
  for (p.team_size = 1; p.team_size * kPerLane < p.dim || p.team_size * kPerLane < p.value_dim;) {
    p.team_size *= 2;
  }
  const bool wide = allows_wide_loads(call.key_cache) && allows_wide_loads(call.value_cache);
  const auto run = out.dtype == DType::kFloat32    ? launch<float>
                   : out.dtype == DType::kBFloat16 ? launch<__nv_bfloat16>
                                                   : launch<__half>;
  on_device(out.device,
            [&] { return run(p, out.size(0), wide, static_cast<cudaStream_t>(stream)); });
}

std::string why_no_decode(int device) {
  try {
    cudaFuncAttributes attributes;
    on_device(device, [&] { return cudaFuncGetAttributes(&attributes, merge_kernel<float>); });
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace tk::cuda
