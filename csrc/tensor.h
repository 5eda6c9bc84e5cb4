// A borrowed view of a tensor, and the calls that `backends/interface.py` describes.
#pragma once

#include <cstdint>
#include <stdexcept>

namespace tk {

enum class DType { kFloat32, kBFloat16, kFloat16, kBool, kInt32, kInt64, kUInt8 };

// Python's None is a tensor with no shape, and tests as false.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int ndim = -1;
  int device = -1;  // the CUDA ordinal; -1 is the CPU
  const int64_t* sizes = nullptr;
  const int64_t* strides = nullptr;

  explicit operator bool() const { return ndim >= 0; }
  int64_t size(int dim) const { return sizes[dim < 0 ? dim + ndim : dim]; }
  // Zero for a dimension of one element, which is how a mask broadcasts.
  int64_t stride(int dim) const { return sizes[dim] == 1 ? 0 : strides[dim]; }
  int64_t numel() const {
    int64_t count = 1;
    for (int dim = 0; dim < ndim; ++dim) count *= sizes[dim];
    return count;
  }
  int64_t rows() const { return numel() / size(-1); }
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// A dense tensor that a kernel fills.
struct Output : Tensor {};

constexpr int64_t item_size(DType dtype) {
  constexpr int64_t kBytes[] = {4, 2, 2, 1, 4, 8, 1};
  return kBytes[static_cast<int>(dtype)];
}

constexpr bool is_float(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kBFloat16 || dtype == DType::kFloat16;
}

struct Attention {
  Tensor query, key, value, mask, key_padding, cu_seqlens_q, cu_seqlens_k, seed, alibi_slopes,
      sinks;
  int64_t max_queries, max_keys;
  float scale;
  int64_t left, right;
  bool lower_right;
  double dropout_p;
  float softcap;
};

struct Decode {
  Tensor query, key_cache, value_cache, lengths, key, value, cache_index, alibi_slopes, sinks,
      starts, bias;
  float scale, softcap;
  int64_t left, right;
  bool is_paged;

  int64_t tokens() const { return query.ndim == 4 ? query.size(2) : 1; }
  int64_t capacity() const { return key_cache.size(2) * (is_paged ? cache_index.size(1) : 1); }
};

// Reaches Python as `ArgumentError`.
struct ArgumentError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn, gnu::cold, gnu::noinline]] inline void refuse_dtype() {
  throw ArgumentError("a tensor has a dtype that this kernel does not take");
}

// For tensors that a kernel reads through pointers to one type. Absent ones pass.
template <class... Tensors>
void require_dtype(DType dtype, const Tensors&... tensors) {
  if (((tensors && tensors.dtype != dtype) || ...)) refuse_dtype();
}

template <class... Tensors>
void require_floats(const Tensors&... tensors) {
  if (((tensors && !is_float(tensors.dtype)) || ...)) refuse_dtype();
}

inline void check_dtypes(const Tensor& out, const Attention& call) {
  require_floats(out);
  require_dtype(out.dtype, call.query, call.key, call.value);
  require_dtype(DType::kBool, call.key_padding);
  require_dtype(DType::kInt32, call.cu_seqlens_q, call.cu_seqlens_k);
  require_dtype(DType::kFloat32, call.alibi_slopes, call.sinks);
}

inline void check_dtypes(const Tensor& out, const Decode& call) {
  require_floats(out);
  require_dtype(out.dtype, call.query, call.key_cache, call.value_cache, call.key, call.value);
  require_dtype(DType::kInt32, call.lengths, call.cache_index, call.starts);
  require_dtype(DType::kFloat32, call.alibi_slopes, call.sinks, call.bias);
}

}  // namespace tk
