// Rotary embedding. A thread widens the tables of a few tokens, and turns all their heads.
//
// With each pair's first sine negated, a head becomes x * cos + partner(x) * sin. The transpose of
// that map is the same, with the two sines of each pair exchanged.
#include "kernels.h"
#include "rows.h"

namespace tk::TK_ISA {
namespace {

// Where a head's tokens are neighbours in memory, this many are turned in a run. Their tables fit
// L1.
constexpr int64_t kTokensInARun = 16;
constexpr int64_t kCacheLine = 64, kHeadsAhead = 8;

template <class T>
TK_INLINE T* head_at(const Tensor& tensor, int64_t batch, int64_t head, int64_t token) {
  return tensor.as<T>() + batch * tensor.stride(0) + head * tensor.stride(1) +
         token * tensor.stride(2);
}

TK_INLINE Vec swap_neighbours(Vec x) { return shuffle<Partner<1>>(x, x); }

void widen_row(float* to, In table, int64_t batch, int64_t token) {
  with_floats(table, [&](auto* data) TK_LAMBDA {
    convert_padded(to, data + batch * table.stride(0) + token * table.stride(1), table.size(2));
  });
}

void sign_sines(float* sin, int64_t width, bool interleaved, bool transposed) {
  if (interleaved) {
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec both = load(sin + i), with_sign = (kLaneIndex & 1) == 0 ? -both : both;
      store(sin + i, transposed ? swap_neighbours(with_sign) : with_sign);
    }
    return;
  }
  const int64_t half = width / 2;
  for_each_vec(half, [&](int64_t i, auto part) TK_LAMBDA {
    const Vec first = -load(sin + i, part), second = load(sin + half + i, part);
    store(sin + i, transposed ? second : first, part);
    store(sin + half + i, transposed ? first : second, part);
  });
}

template <class T>
TK_INLINE void turn(T* y, const T* x, const float* cos, const float* sin, int64_t width,
                    bool interleaved) {
  if (interleaved) {
    return for_each_vec(width, [&](int64_t i, auto part) TK_LAMBDA {
      const Vec both = load(x + i, part);
      store(y + i, both * load(cos + i) + swap_neighbours(both) * load(sin + i), part);
    });
  }
  for_each_vec(width / 2, [&](int64_t i, auto part) TK_LAMBDA {
    const int64_t j = width / 2 + i;
    const Vec first = load(x + i, part), second = load(x + j, part);
    store(y + i, first * load(cos + i, part) + second * load(sin + i, part), part);
    store(y + j, second * load(cos + j, part) + first * load(sin + j, part), part);
  });
}

struct Run {
  int64_t batch, first_token, tokens;
  const float *cos, *sin;  // a row for each token
  int64_t width, row_stride;
};

template <class T>
void turn_heads(Out out, In input, const Run run, bool interleaved) {
  const int64_t heads = input.size(1), unturned = input.size(3) - run.width;
  const int64_t x_by_head = input.stride(1), x_by_token = input.stride(2);
  const int64_t y_by_head = out.stride(1), y_by_token = out.stride(2);
  const T* const xs = head_at<T>(input, run.batch, 0, run.first_token);
  T* const ys = head_at<T>(out, run.batch, 0, run.first_token);
  // About a run ahead: in the next head where tokens are neighbours, and several heads on
  // otherwise.
  const int64_t heads_ahead = run.tokens > 1 ? 1 : kHeadsAhead;
  const int64_t x_ahead = heads_ahead * x_by_head, y_ahead = heads_ahead * y_by_head;
  for (int64_t head = 0; head < heads; ++head) {
    for (int64_t token = 0; token < run.tokens; ++token) {
      const T* x = xs + head * x_by_head + token * x_by_token;
      T* y = ys + head * y_by_head + token * y_by_token;
      const int64_t row = token * run.row_stride;
      for (int64_t i = 0; i < run.width; i += kCacheLine / sizeof(T)) {
        __builtin_prefetch(x + x_ahead + i), __builtin_prefetch(y + y_ahead + i);
      }
      turn(y, x, run.cos + row, run.sin + row, run.width, interleaved);
      if (unturned && y != x) std::memcpy(y + run.width, x + run.width, unturned * sizeof(T));
    }
  }
}

}  // namespace

void rotary(int threads, Out out_query, Out out_key, In query, In key, In cos, In sin,
            bool interleaved, bool transposed) {
  require_dtype(query.dtype, out_query, out_key, key);
  const int64_t length = query.size(2), width = cos.size(2), row_stride = round_up(width, kLanes);
  const int64_t run_length =
      query.stride(1) > query.stride(2) ? std::min(length, kTokensInARun) : 1;
  const int64_t runs_a_sequence = ceil_div(length, run_length),
                runs = query.size(0) * runs_a_sequence;
  const int shares = threads_for(threads, runs, query.numel() + key.numel());
  split_evenly(shares, runs, [&](int, int64_t begin, int64_t end) {
    const Buffer cosines(run_length * row_stride), sines(run_length * row_stride);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t batch = index / runs_a_sequence, first = index % runs_a_sequence * run_length;
      const Run run{batch, first,     std::min(run_length, length - first), cosines, sines,
                    width, row_stride};
      for (int64_t token = 0; token < run.tokens; ++token) {
        widen_row(cosines + token * row_stride, cos, batch, first + token);
        widen_row(sines + token * row_stride, sin, batch, first + token);
        sign_sines(sines + token * row_stride, width, interleaved, transposed);
      }
      with_floats(query, [&]<class T>(T*) {
        turn_heads<T>(out_query, query, run, interleaved);
        turn_heads<T>(out_key, key, run, interleaved);
      });
    }
  });
}

}  // namespace tk::TK_ISA
