// Row kernels compute in float32. `Rows` passes a 16-bit row through a buffer that stays in cache,
// so that each tensor may have its own dtype. A float32 row is used where it lies.
#pragma once

#include <vector>

#include "../tensor.h"
#include "parallel.h"

namespace tk::TK_ISA {

// Calls body with the tensor's data as a pointer to its own float type.
template <class Body>
TK_INLINE void with_floats(const Tensor& tensor, Body body) {
  if (tensor.dtype == DType::kFloat32) return body(tensor.as<float>());
  if (tensor.dtype == DType::kBFloat16) return body(tensor.as<BFloat16>());
  if (tensor.dtype == DType::kFloat16) return body(tensor.as<Float16>());
  refuse_dtype();
}

template <class Body>
TK_INLINE void with_mask(const Tensor& mask, Body body) {
  if (mask.dtype == DType::kBool) return body(mask.as<bool>());
  with_floats(mask, body);
}

// Calls body with a compile-time copy of `flag`, which keeps the test out of its inner loops.
template <class Body>
TK_INLINE void with_flag(bool flag, Body body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

template <class To, class From>
TK_INLINE void convert(To* to, const From* from, int64_t count) {
  for_each_vec(count,
               [&](int64_t i, auto part) TK_LAMBDA { store(to + i, load(from + i, part), part); });
}

// Writes zeros up to a whole vector.
template <class From>
TK_INLINE void convert_padded(float* to, const From* from, int64_t count) {
  for_each_vec(count, [&](int64_t i, auto part) TK_LAMBDA { store(to + i, load(from + i, part)); });
}

inline void fill(float* to, int64_t count, float value) {
  for_each_vec(count, [&](int64_t i, auto part) TK_LAMBDA { store(to + i, splat(value), part); });
}

inline void add(float* to, const float* from, int64_t count) {
  for_each_vec(count, [&](int64_t i, auto part) TK_LAMBDA {
    store(to + i, load(to + i, part) + load(from + i, part), part);
  });
}

// Fetches the next row during a pass that computes on cached data, when memory would sit idle.
struct Prefetch {
  const char* next_row;
  int64_t item_bytes;
  TK_INLINE void operator()(int64_t column) const {
    __builtin_prefetch(next_row + column * item_bytes);
  }
};

// For loops whose long arithmetic fills the processor's window, so that few loads are in flight.
template <class... T>
TK_INLINE void fetch_ahead(const T*... streams) {
  constexpr int kBytesAhead = 2048;
  (__builtin_prefetch(reinterpret_cast<const char*>(streams) + kBytesAhead), ...);
}

// The rows of a contiguous tensor, for one thread. An absent tensor gives null rows.
class Rows {
 public:
  explicit Rows(const Tensor& tensor)
      : tensor_(tensor),
        width_(tensor ? tensor.size(-1) : 0),
        staged_(tensor && tensor.dtype != DType::kFloat32),
        buffer_(staged_ ? width_ : 0) {}

  TK_INLINE const float* read(int64_t row) {
    if (staged_) stage(row);
    return begin_write(row);
  }
  TK_INLINE float* begin_write(int64_t row) {
    return staged_ ? buffer_ : tensor_.as<float>() + row * width_;
  }
  TK_INLINE void end_write(int64_t row) {
    if (staged_) unstage(row);
  }
  // Calls body with the row in its own dtype, which saves the buffer's pass where body is short.
  template <class Body>
  TK_INLINE void with_unstaged(int64_t row, Body body) {
    with_floats(tensor_, [&](auto* data) TK_LAMBDA { body(data + row * width_); });
  }
  TK_INLINE Prefetch after(int64_t row) const {
    const int64_t bytes = tensor_ ? item_size(tensor_.dtype) : 0;
    return {tensor_.as<char>() + (row + 1) * width_ * bytes, bytes};
  }

 private:
  void stage(int64_t row) {
    with_floats(tensor_, [&](auto* data) { convert_padded(buffer_, data + row * width_, width_); });
  }
  void unstage(int64_t row) {
    with_floats(tensor_, [&](auto* data) { convert(data + row * width_, +buffer_, width_); });
  }

  const Tensor tensor_;
  const int64_t width_;
  const bool staged_;
  Buffer buffer_;
};

// A weight or bias as float32, or a constant where there is none.
class Parameter {
 public:
  // For inner loops to hold by value. A constant is one vector, read again and again.
  struct View {
    const float* data;
    int64_t index_mask;
    float operator[](int64_t i) const { return data[i & index_mask]; }
    template <class Part>
    TK_INLINE Vec at(int64_t i, Part part) const {
      return load(data + (i & index_mask), part);
    }
  };

  Parameter(const Tensor& tensor, float absent)
      : rows_(tensor), view_{tensor ? rows_.read(0) : constant_, tensor ? -1 : 0} {
    store(constant_, splat(absent));
  }
  View view() const { return view_; }

 private:
  Rows rows_;
  float constant_[kLanes];
  View view_;
};

// The gradient of a weight or bias. Each thread adds a few rows into `recent` and then folds that
// into its own sum, which keeps the rounding error of a long sum small.
class ColumnSums {
 public:
  ColumnSums(int shares, int64_t width)
      : shares_(shares), width_(width), stride_(round_up(width, 16)), sums_(2 * shares * stride_) {}

  float* start(int share) {
    fill(recent(share), 2 * stride_, 0);
    return recent(share);
  }
  void finish_row(int share, int64_t row, int64_t end) {
    if ((row + 1) % kRowsPerFold != 0 && row + 1 != end) return;
    float *from = recent(share), *sum = from + stride_;
    for (int64_t i = 0; i < width_; i += kLanes) {
      store(sum + i, load(sum + i) + load(from + i));
      store(from + i, Vec{});
    }
  }
  void write(const Tensor& out) const {
    if (!out) return;
    with_floats(out, [&](auto* data) {
      for_each_vec(width_, [&](int64_t i, auto part) {
        Vec sum{};
        for (int share = 0; share < shares_; ++share) sum += load(recent(share) + stride_ + i);
        store(data + i, sum, part);
      });
    });
  }

 private:
  static constexpr int kRowsPerFold = 32;
  float* recent(int share) const { return sums_ + 2 * share * stride_; }

  const int shares_;
  const int64_t width_, stride_;
  Buffer sums_;
};

struct TwoVecs {
  Vec first, second;
};

// Sums both of terms(offset, part) over a row, a stretch at a time so that wide rows lose no
// accuracy.
template <class Terms>
TK_INLINE std::pair<float, float> reduce_sums(int64_t count, Terms terms) {
  constexpr int64_t kStretch = 32 * kChains * kLanes;
  Vec first{}, second{};
  for (int64_t start = 0; start < count; start += kStretch) {
    Vec a[kChains] = {}, b[kChains] = {};
    for_each_vec_chained(
        std::min(kStretch, count - start), [&](int64_t i, auto part, int chain) TK_LAMBDA {
          const TwoVecs term = terms(start + i, part);
          a[chain] += pad(term.first, part, 0), b[chain] += pad(term.second, part, 0);
        });
    first += (a[0] + a[1]) + (a[2] + a[3]), second += (b[0] + b[1]) + (b[2] + b[3]);
  }
  return {sum_of(first), sum_of(second)};
}

template <class Term>
TK_INLINE float reduce_sum(int64_t count, Term term) {
  return reduce_sums(count,
                     [&](int64_t i, auto part) TK_LAMBDA { return TwoVecs{term(i, part), {}}; })
      .first;
}

// The largest term(offset, part) of a row, NaN aside.
template <class Term>
TK_INLINE float reduce_max(int64_t count, Term term) {
  const Vec lowest = splat(-kInfinity);
  Vec chains[kChains] = {lowest, lowest, lowest, lowest};
  for_each_vec_chained(count, [&](int64_t i, auto part, int chain) TK_LAMBDA {
    chains[chain] = max(pad(term(i, part), part, -kInfinity), chains[chain]);
  });
  return max_of(max(max(chains[0], chains[1]), max(chains[2], chains[3])));
}

}  // namespace tk::TK_ISA
