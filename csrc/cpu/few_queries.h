// Two online softmaxes for a few queries that share their keys. Keys and values are used where they
// lie: each is a pointer, so a sequence's history may be spread over a cache's rows.
#pragma once

#include "attention.h"

namespace tk::TK_ISA {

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

// The lanes run along the head dimension, and the queries share each KeyList while it is in cache.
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

  // `read_bias(slot, to)` fills `to` and returns it, or returns null if the slot has no bias.
  template <class T, class ReadBias>
  void attend_all(int64_t slots, const KeyList<T>& list, ReadBias read_bias) {
    alignas(64) float bias[kKeyTile];
    for (int64_t slot = 0; slot < slots; ++slot) attend(slot, list, read_bias(slot, bias));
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

// The same, for enough queries to fill most of the lanes: each list is then two matrix products.
class StackedQueries {
 public:
  StackedQueries(int64_t count, int64_t dim, int64_t value_dim, float scale, float softcap)
      : dim_(dim),
        value_dim_(value_dim),
        lanes_(round_up(count, kLanes)),
        scale_(scale),
        softcap_(softcap),
        queries_(dim, count),
        acc_(value_dim, count),
        keys_(kKeyTile, dim),
        values_(kKeyTile, value_dim),
        scores_(kKeyTile, count),
        row_(1, std::max(dim, value_dim)),
        row_max_(lanes_),
        row_sum_(lanes_),
        factors_(lanes_) {
    fill(queries_.data, dim * queries_.stride, 0);
    fill(acc_.data, value_dim * acc_.stride, 0);
    fill(row_max_, lanes_, 0), fill(row_sum_, lanes_, 0);
  }

  void start(int64_t slot, const Matrix& query, float sink) {
    read_rows(row_, query);
    for (int64_t d = 0; d < dim_; ++d) queries_.row(d)[slot] = row_.data[d];
    for (int64_t d = 0; d < value_dim_; ++d) acc_.row(d)[slot] = 0;
    row_max_[slot] = sink, row_sum_[slot] = sink != -kInfinity;
  }

  template <class T, class ReadBias>
  void attend_all(int64_t slots, const KeyList<T>& list, ReadBias read_bias) {
    for (int key = 0; key < list.count; ++key) {
      convert_padded(keys_.row(key), list.keys[key], dim_);
      convert_padded(values_.row(key), list.values[key], value_dim_);
    }
    multiply<false>(scores_, keys_.as_left(), queries_, list.count, lanes_ / kLanes, dim_,
                    Update::assign(scale_), ahead_);
    for (int key = 0; softcap_ && key < list.count; ++key) {
      float* row = scores_.row(key);
      for (int64_t i = 0; i < lanes_; i += kLanes) {
        store(row + i, tanh(load(row + i) / softcap_) * softcap_);
      }
    }
    for (int64_t slot = 0; slot < slots; ++slot) {
      alignas(64) float buffer[kKeyTile];
      const float* bias = read_bias(slot, buffer);
      for (int key = 0; bias && key < list.count; ++key) {
        float& score = scores_.row(key)[slot];
        score = bias[key] == -kInfinity ? -kInfinity : score + bias[key];
      }
    }
    for (int64_t i = 0; i < lanes_; i += kLanes) exponentiate(i, list.count);
    multiply<false>(acc_, values_.transposed(), scores_, value_dim_, lanes_ / kLanes, list.count,
                    Update::add(factors_), ahead_);
  }

  void finish(int64_t slot, const Matrix& out) const {
    for (int64_t d = 0; d < value_dim_; ++d) row_.data[d] = acc_.row(d)[slot];
    write_rows(out, row_, row_sum_[slot] == 0 ? 0 : 1 / row_sum_[slot]);
  }

 private:
  void exponentiate(int64_t lane, int keys) {
    const Vec old_max = load(row_max_ + lane);
    Vec row_max = old_max, row_sum{};
    for (int key = 0; key < keys; ++key) row_max = max(load(scores_.row(key) + lane), row_max);
    const Vec base = finite_or_zero(row_max), factor = exp(old_max - base);
    for (int key = 0; key < keys; ++key) {
      const Vec weight = exp(load(scores_.row(key) + lane) - base);
      store(scores_.row(key) + lane, weight);
      row_sum += weight;
    }
    store(row_max_ + lane, row_max);
    store(row_sum_ + lane, load(row_sum_ + lane) * factor + row_sum);
    store(factors_ + lane, factor);
  }

  const int64_t dim_, value_dim_, lanes_;
  const float scale_, softcap_;
  OwnedPanel queries_, acc_;  // transposed: the lanes are queries
  OwnedPanel keys_, values_, scores_, row_;
  Buffer row_max_, row_sum_, factors_;
  Lookahead ahead_;
};

}  // namespace tk::TK_ISA
