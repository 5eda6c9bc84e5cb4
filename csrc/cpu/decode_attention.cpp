// Attention for a few queries, where reading the keys is the cost. The lanes run along the head
// dimension, and keys and values are used where they lie: each is a pointer, so a beam's history
// may be spread over the cache's rows.
#include <string>

#include "attention.h"

namespace tk::TK_ISA {
namespace {

// Up to kKeyTile keys and their values.
template <class T>
struct KeyList {
  const T *keys[kKeyTile], *values[kKeyTile];
  int count = 0;
  int64_t to_next = 0;  // a guess at the distance from a key to its like in the next list
};

template <class T>
TK_INLINE void prefetch(const T* row, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(row + i, 0, 3);
}

// The online softmax of several queries, which share each KeyList while it is in cache.
class Queries {
 public:
  Queries(int64_t count, int64_t dim, int64_t value_dim, float scale, float softcap)
      : dim_(dim),
        value_dim_(value_dim),
        scale_(scale),
        softcap_(softcap),
        queries_(count, dim),
        acc_(count, value_dim),
        row_max_(count),
        row_sum_(count) {}

  void start(int64_t slot, const Matrix& query, float sink) {
    read_rows(queries_.from_row(slot), query);
    fill(acc_.row(slot), acc_.stride, 0);
    row_max_[slot] = sink, row_sum_[slot] = sink != -kInfinity;
  }

  // `bias`, if given, has an entry for each key of the list.
  template <class T>
  void attend(int64_t slot, const KeyList<T>& list, const float* bias) {
    alignas(64) float scores[kKeyTile];
    const float old_max = row_max_[slot];
    const float row_max =
        std::max(old_max, reduce_max(list.count, [&](int64_t i, auto part) TK_LAMBDA {
                   Vec score = dot_products(queries_.row(slot), list, i) * scale_;
                   if (softcap_) score = tanh(score / softcap_) * softcap_;
                   if (bias) score = add_bias(score, load(bias + i, part));
                   store(scores + i, score);
                   return score;
                 }));
    const Vec base = finite_or_zero(splat(row_max)), factor = exp(old_max - base);
    row_max_[slot] = row_max;
    row_sum_[slot] =
        row_sum_[slot] * factor[0] + reduce_sum(list.count, [&](int64_t i, auto) TK_LAMBDA {
          store(scores + i, exp(load(scores + i) - base));
          return load(scores + i);
        });
    int64_t i = 0;
    for (; i + 8 * kLanes <= value_dim_; i += 8 * kLanes)
      add_values<8>(slot, list, scores, factor, i, Whole{});
    for (; i + 4 * kLanes <= value_dim_; i += 4 * kLanes)
      add_values<4>(slot, list, scores, factor, i, Whole{});
    for (; i + 2 * kLanes <= value_dim_; i += 2 * kLanes)
      add_values<2>(slot, list, scores, factor, i, Whole{});
    for_each_vec(value_dim_ - i, [&](int64_t rest, auto part) {
      add_values<1>(slot, list, scores, factor, i + rest, part);
    });
  }

  void finish(int64_t slot, const Matrix& out) const {
    write_rows(out, acc_.from_row(slot), row_sum_[slot] == 0 ? 0 : 1 / row_sum_[slot]);
  }

 private:
  // Lane l is the query's product with key `first + l`, or zero past the list.
  template <class T>
  TK_INLINE Vec dot_products(const float* query, const KeyList<T>& list, int64_t first) const {
    Vec sums[kLanes] = {};
    TK_UNROLL for (int l = 0; l < kLanes; ++l) {
      if (first + l >= list.count) break;
      const T *key = list.keys[first + l], *value = list.values[first + l];
      for_each_vec(dim_, [&](int64_t i, auto part)
                             TK_LAMBDA { sums[l] += load(query + i) * load(key + i, part); });
      prefetch(value, value_dim_);
    }
    transpose(sums);
    TK_UNROLL for (int step = kLanes / 2; step > 0; step /= 2) {
      TK_UNROLL for (int l = 0; l < step; ++l) sums[l] += sums[l + step];
    }
    return sums[0];
  }

  template <int Vecs, class T, class Part>
  TK_INLINE void add_values(int64_t slot, const KeyList<T>& list, const float* weights, Vec factor,
                            int64_t column, Part part) {
    Vec sums[Vecs] = {};
    for (int key = 0; key < list.count; ++key) {
      const T* value = list.values[key] + column;
      if (column == 0) prefetch(list.keys[key] + list.to_next, dim_);
      TK_UNROLL for (int v = 0; v < Vecs; ++v) sums[v] +=
          weights[key] * load(value + v * kLanes, part);
    }
    float* to = acc_.row(slot) + column;
    TK_UNROLL for (int v = 0; v < Vecs; ++v)
        store(to + v * kLanes, load(to + v * kLanes) * factor + sums[v]);
  }

  const int64_t dim_, value_dim_;
  const float scale_, softcap_;
  OwnedPanel queries_, acc_;
  Buffer row_max_, row_sum_;
};

template <class T>
T* vector_at(const Tensor& tensor, int64_t batch, int64_t head, int64_t position = 0) {
  return tensor.as<T>() + batch * tensor.stride(0) + head * tensor.stride(1) +
         position * tensor.stride(2);
}

Matrix token_of(const Tensor& tensor, int64_t batch, int64_t head) {
  return {tensor, batch * tensor.stride(0) + head * tensor.stride(1), 0, 1, tensor.size(2)};
}

int64_t cache_row(const Decode& call, int64_t sequence, int64_t position) {
  const Tensor& index = call.cache_index;
  if (!index) return sequence;
  return index.as<int32_t>()[sequence * index.strides[0] + position * index.strides[1]];
}

// Before anything is written, so that a refused call leaves the cache as it was.
int64_t count_checked_positions(const Decode& call) {
  const int64_t capacity = call.key_cache.size(2);
  int64_t positions = 0;
  for (int64_t sequence = 0; sequence < call.query.size(0); ++sequence) {
    const int64_t length = call.lengths.as<int32_t>()[sequence], used = length + bool(call.key);
    if (length < 0 || used > capacity) {
      throw ArgumentError("lengths[" + std::to_string(sequence) + "] does not fit a cache of " +
                          std::to_string(capacity) + " positions");
    }
    for (int64_t position = 0; call.cache_index && position < used; ++position) {
      const int64_t row = cache_row(call, sequence, position);
      if (row < 0 || row >= call.key_cache.size(0)) {
        throw ArgumentError("cache_index names a row that the cache does not have");
      }
    }
    positions += used;
  }
  return positions;
}

template <class T>
void decode_unit(Queries& queries, const Tensor& out, const Decode& call, int64_t unit) {
  const int64_t kv_heads = call.key_cache.size(1), group = call.query.size(1) / kv_heads;
  // Neighbouring units are one head of neighbouring sequences: beams, which share keys.
  const int64_t sequence = unit % out.size(0), kv_head = unit / out.size(0);
  int64_t length = call.lengths.as<int32_t>()[sequence];
  if (call.key) {
    const int64_t row = cache_row(call, sequence, length);
    const auto append = [&](const Tensor& cache, const Tensor& token) {
      std::memmove(vector_at<T>(cache, row, kv_head, length),
                   vector_at<T>(token, sequence, kv_head), token.size(2) * sizeof(T));
    };
    append(call.key_cache, call.key), append(call.value_cache, call.value), ++length;
  }
  for (int64_t g = 0; g < group; ++g)
    queries.start(g, token_of(call.query, sequence, kv_head * group + g),
                  sink_of(call, kv_head * group + g));
  for (int64_t first = 0; first < length; first += kKeyTile) {
    KeyList<T> list;
    for (; list.count < std::min<int64_t>(kKeyTile, length - first); ++list.count) {
      const int64_t position = first + list.count, row = cache_row(call, sequence, position);
      list.keys[list.count] = vector_at<T>(call.key_cache, row, kv_head, position);
      list.values[list.count] = vector_at<T>(call.value_cache, row, kv_head, position);
    }
    const Tensor& keys = call.key_cache;
    list.to_next = first + kKeyTile < length ? kKeyTile * keys.stride(2) : keys.stride(0);
    for (int64_t g = 0; g < group; ++g) {
      alignas(64) float bias[kKeyTile];
      if (call.alibi_slopes) {
        fill(bias, list.count, 0);
        const float slope = alibi_slope(call, sequence, kv_head * group + g);
        subtract_alibi(bias, list.count, slope, first - (length - 1));
      }
      queries.attend(g, list, call.alibi_slopes ? bias : nullptr);
    }
  }
  for (int64_t g = 0; g < group; ++g)
    queries.finish(g, token_of(out, sequence, kv_head * group + g));
}

template <class T>
void attend_unit(Queries& queries, const Tensor& out, const Attention& call, const Sequence& s,
                 int64_t kv_head) {
  const int64_t group = call.query.size(1) / call.key.size(1);
  const auto for_each_query = [&](auto body) {
    for (int64_t g = 0, slot = 0; g < group; ++g) {
      for (int64_t query = 0; query < s.queries; ++query) body(slot++, kv_head * group + g, query);
    }
  };
  for_each_query([&](int64_t slot, int64_t head, int64_t query) {
    queries.start(slot, s.query_rows(call.query, head, query, 1), sink_of(call, head));
  });
  const int64_t end = s.visible_end(s.queries);
  for (int64_t first = s.first_visible(0); first < end;) {
    KeyList<T> list;
    for (int64_t key = first; key < std::min(end, first + kKeyTile); ++key, ++list.count) {
      if (s.is_hole(key)) break;
      list.keys[list.count] = vector_at<T>(call.key, s.batch, kv_head, s.first_key + key);
      list.values[list.count] = vector_at<T>(call.value, s.batch, kv_head, s.first_key + key);
    }
    list.to_next = first + kKeyTile < end ? kKeyTile * call.key.stride(2) : call.key.stride(1);
    if (list.count > 0) {
      for_each_query([&](int64_t slot, int64_t head, int64_t query) {
        alignas(64) float bias[kKeyTile];
        Scorer::read_bias(bias, call, s, head, query, {first, list.count});
        const auto is_hidden = [](float value) { return value == -kInfinity; };
        if (!std::all_of(bias, bias + list.count, is_hidden)) queries.attend(slot, list, bias);
      });
    }
    first += std::max(1, list.count);
  }
  for_each_query([&](int64_t slot, int64_t head, int64_t query) {
    queries.finish(slot, s.query_rows(out, head, query, 1));
  });
}

}  // namespace

void decode_attention(int threads, Out out, const Decode& call) {
  check_dtypes(out, call);
  const int64_t heads = out.size(1), kv_heads = call.key_cache.size(1),
                units = out.size(0) * kv_heads;
  const int64_t dim = call.query.size(2), value_dim = out.size(2);
  const int64_t elements = count_checked_positions(call) * heads * (dim + value_dim);
  with_floats(out, [&]<class T>(T*) {
    share_tasks(threads_for(threads, units, elements), units, [&] {
      return [&, queries = Queries(heads / kv_heads, dim, value_dim, call.scale, call.softcap)](
                 int64_t unit) mutable { decode_unit<T>(queries, out, call, unit); };
    });
  });
}

void attend_query_by_query(const Workload& work, const Tensor& out, const Attention& call) {
  int64_t slots = 0;
  for (const Sequence& s : work.sequences)
    slots = std::max(slots, s.queries * out.size(1) / work.kv_heads);
  with_floats(out, [&]<class T>(T*) {
    share_tasks(work.threads, work.units, [&] {
      return [&, queries = Queries(slots, call.key.size(3), out.size(3), call.scale, call.softcap)](
                 int64_t unit) mutable {
        attend_unit<T>(queries, out, call, work.sequences[unit / work.kv_heads],
                       unit % work.kv_heads);
      };
    });
  });
}

}  // namespace tk::TK_ISA
