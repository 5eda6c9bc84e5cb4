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

  // Fetches a later one of the keys or of the values. One stream at a time is read fastest.
  TK_INLINE void fetch_past(const T* const* rows, int index, int64_t dim) const {
    constexpr int kRowsAhead = 16;
    index += std::min(kRowsAhead, count);
    const T* row = index < count ? rows[index] : rows[index - count] + to_next;
    for (int64_t i = 0; i < dim; i += 64 / sizeof(T)) __builtin_prefetch(row + i);
  }
};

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

  // `read_bias(slot, to)` fills `to` and returns it, or returns null if the slot has no bias.
  template <class T, class ReadBias>
  void attend_all(int64_t slots, const KeyList<T>& list, ReadBias read_bias) {
    const int64_t groups = ceil_div(slots, kMostTogether);
    for (int64_t group = 0; group < groups; ++group) {
      const Range these = part_of(slots, 1, group, groups);
      attend_together<kMostTogether>(these.begin, these.count, list, group == 0, read_bias);
    }
  }

  void finish(int64_t slot, const Matrix& out) const {
    write_rows(out, acc_.from_row(slot), row_sum_[slot] == 0 ? 0 : 1 / row_sum_[slot]);
  }

 private:
  // Queries that share each load of a key or value, with four vectors of sums apiece.
  static constexpr int kMostTogether = kRegisters == 16 ? 2 : 5;
  using Scores = float[kKeyTile];

  template <int Count, class T, class ReadBias>
  void attend_together(int64_t first, int64_t count, const KeyList<T>& list, bool fetches,
                       ReadBias read_bias) {
    if constexpr (Count > 1) {
      if (count < Count) return attend_together<Count - 1>(first, count, list, fetches, read_bias);
    }
    alignas(64) Scores scores[Count], bias;
    float factors[Count];
    dot_products<Count>(scores, queries_.from_row(first), list, fetches);
    for (int q = 0; q < Count; ++q) {
      factors[q] = exponentiate(first + q, scores[q], list.count, read_bias(first + q, bias));
    }
    const auto add = [&]<int Vecs>(int64_t column, auto part) TK_LAMBDA {
      add_values<Count, Vecs>(acc_.from_row(first), list, scores, factors, column, part,
                              fetches && column == 0);
    };
    constexpr int kWidest = Count == 1 ? 8 : 4;
    int64_t i = 0;
    for (; i + kWidest * kLanes <= value_dim_; i += kWidest * kLanes)
      add.template operator()<kWidest>(i, Whole{});
    for (; i + kWidest / 2 * kLanes <= value_dim_; i += kWidest / 2 * kLanes)
      add.template operator()<kWidest / 2>(i, Whole{});
    for_each_vec(value_dim_ - i,
                 [&](int64_t rest, auto part) { add.template operator()<1>(i + rest, part); });
  }

  template <int Count, class T>
  TK_INLINE void dot_products(Scores* scores, Panel queries, const KeyList<T>& list,
                              bool fetches) const {
    for (int first = 0; first < list.count; first += 4) {
      const T* keys[4];
      TK_UNROLL for (int k = 0; k < 4; ++k) {
        const int key = std::min(first + k, list.count - 1);
        keys[k] = list.keys[key];
        if (fetches) list.fetch_past(list.keys, key, dim_);
      }
      Vec sums[Count][4] = {};
      for_each_vec(dim_, [&](int64_t i, auto part) TK_LAMBDA {
        Vec loaded[4];
        TK_UNROLL for (int k = 0; k < 4; ++k) loaded[k] = load(keys[k] + i, part);
        TK_UNROLL for (int q = 0; q < Count; ++q) {
          const Vec query = load(queries.row(q) + i);
          TK_UNROLL for (int k = 0; k < 4; ++k) sums[q][k] += query * loaded[k];
        }
      });
      TK_UNROLL for (int q = 0; q < Count; ++q) {
        const Vec totals = sums_of_four(sums[q]);
        std::memcpy(scores[q] + first, &totals, 4 * sizeof(float));
      }
    }
  }

  // One step of the online softmax. Returns what the earlier sums must be scaled by.
  float exponentiate(int64_t slot, float* scores, int count, const float* bias) {
    const float old_max = row_max_[slot];
    const float row_max = std::max(old_max, reduce_max(count, [&](int64_t i, auto part) TK_LAMBDA {
                                     Vec score = load(scores + i, part) * scale_;
                                     if (softcap_) score = tanh(score / softcap_) * softcap_;
                                     if (bias) score = add_bias(score, load(bias + i, part));
                                     store(scores + i, score);
                                     return score;
                                   }));
    const Vec base = finite_or_zero(splat(row_max));
    const float factor = exp(old_max - base)[0];
    row_max_[slot] = row_max;
    row_sum_[slot] = row_sum_[slot] * factor + reduce_sum(count, [&](int64_t i, auto) TK_LAMBDA {
                       store(scores + i, exp(load(scores + i) - base));
                       return load(scores + i);
                     });
    return factor;
  }

  template <int Count, int Vecs, class T, class Part>
  TK_INLINE void add_values(Panel acc, const KeyList<T>& list, const Scores* weights,
                            const float* factors, int64_t column, Part part, bool fetches) const {
    Vec sums[Count][Vecs] = {};
    for (int key = 0; key < list.count; ++key) {
      if (fetches) list.fetch_past(list.values, key, value_dim_);
      TK_UNROLL for (int v = 0; v < Vecs; ++v) {
        const Vec value = load(list.values[key] + column + v * kLanes, part);
        TK_UNROLL for (int q = 0; q < Count; ++q) sums[q][v] += weights[q][key] * value;
      }
    }
    TK_UNROLL for (int q = 0; q < Count; ++q) {
      TK_UNROLL for (int v = 0; v < Vecs; ++v) {
        float* to = acc.row(q) + column + v * kLanes;
        store(to, load(to) * factors[q] + sums[q][v]);
      }
    }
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
