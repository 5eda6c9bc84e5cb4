// A thread owns one key head of one sequence. Each block of queries visits its visible key tiles
// with an online softmax, so nothing grows with the square of the length.
#include "attention.h"

namespace tk::TK_ISA {
namespace {

template <bool Pairs>
class Forward {
 public:
  Forward(const Workload& work, Out out, Out stats, Out weights, const Attention& call)
      : work_(work),
        out_(out),
        stats_(stats),
        weights_(weights),
        call_(call),
        dim_(call.key.size(3)),
        value_dim_(call.value.size(3)),
        dropout_(call.seed, call.dropout_p),
        scorer_(call, work.most_keys),
        keys_(work.most_keys, dim_),
        values_(work.most_keys, value_dim_),
        queries_(dim_, kQueryBlock),
        scores_(weights ? work.most_keys : kKeyTile, kQueryBlock),
        tile_maxima_(weights ? ceil_div(work.most_keys, kKeyTile) : 0, kQueryBlock),
        acc_(value_dim_, kQueryBlock),
        key_operand_(work.most_keys, dim_),
        value_operand_(work.most_keys, value_dim_),
        query_operand_(dim_, kQueryBlock),
        score_operand_(kKeyTile, kQueryBlock) {}

  void operator()(int64_t task) {
    const int64_t unit = task / work_.parts, kv_head = unit % work_.kv_heads;
    const Sequence& sequence = work_.sequences[unit / work_.kv_heads];
    const int64_t visible = sequence.key_end - sequence.key_begin;
    read_visible(keys_, call_.key, sequence, kv_head);
    read_visible(values_, call_.value, sequence, kv_head);
    work_.look_past(unit, ahead_, {&call_.key, &call_.value}, {&call_.query, &out_});
    const Panel keys = key_operand_.along_rows(keys_, visible, dim_);
    const Panel values = value_operand_.down_rows(values_, visible, value_dim_);
    for_each_block(call_, sequence, kv_head, task % work_.parts, work_.parts,
                   [&](const Block& block) { attend(block, keys, values); });
  }

 private:
  static constexpr auto depth = Operand<Pairs>::depth;

  void attend(const Block& block, Panel keys, Panel values) {
    const int64_t vecs = block.vecs(), lanes = vecs * kLanes;
    const std::vector<KeyTile>& tiles = scorer_.plan(block, Pairs ? 2 : 1);
    read_transposed(queries_, block.rows(call_.query));
    const Panel queries = query_operand_.down_rows(queries_, dim_, lanes);
    fill(row_max_, lanes, sink_of(call_, block.head));
    fill(row_sum_, lanes, bool(call_.sinks));
    for (size_t index = 0; index < tiles.size(); ++index) {
      const KeyTile tile = tiles[index];
      const int64_t first = tile.begin - block.sequence.key_begin;
      const Panel scores = scores_.from_row(weights_ ? first : 0);
      scorer_.compute<Pairs>(scores, keys.from_row(first), queries, block, tile, ahead_);
      with_flag(bool(dropout_), [&](auto drops) { exponentiate<drops>(scores, block, tile); });
      if (weights_) convert(tile_maxima_.row(index), row_max_, lanes);
      multiply<Pairs>(acc_, values.from_row(depth(first)).transposed(),
                      score_operand_.down_rows(scores, tile.keys, lanes), value_dim_, vecs,
                      depth(tile.keys), index == 0 ? Update::assign() : Update::add(factors_),
                      ahead_);
    }

    for (int64_t i = 0; i < lanes; i += kLanes) {
      store(row_max_ + i, finite_or_zero(load(row_max_ + i)));
      store(row_sum_ + i, reciprocal_or_zero(load(row_sum_ + i)));
      store(factors_ + i, load(row_sum_ + i) * dropout_.scale());
    }
    if (stats_) {
      convert(block.stats(stats_, 0), row_max_, block.queries);
      convert(block.stats(stats_, 1), row_sum_, block.queries);
    }
    tiles.empty() ? write_zeros(block.rows(out_))
                  : write_transposed(block.rows(out_), acc_, factors_);
    if (weights_) write_weights(block, tiles);
  }

  // One step of the online softmax. Leaves in factors_ what the earlier tiles must be scaled by.
  template <bool Drops>
  void exponentiate(const Panel scores, const Block& block, const KeyTile tile) {
    const Dropout dropout = dropout_;
    for (int64_t i = 0; i < block.queries; i += kLanes) {
      const Vec old_max = load(row_max_ + i);
      Vec row_max = old_max, other_max = old_max;
      for (int64_t key = 0; key < tile.keys; key += 2) {
        row_max = max(load(scores.row(key) + i), row_max);
        other_max = max(load(scores.row(std::min(key + 1, tile.keys - 1)) + i), other_max);
      }
      row_max = max(row_max, other_max);
      const Vec base = finite_or_zero(row_max), factor = exp(old_max - base);
      const auto hash = Drops ? block.dropout_rows(dropout, call_.query, i) : Dropout::Rows{};
      const auto power_of = [&](int64_t key) TK_LAMBDA {
        float* at = scores.row(key) + i;
        const Vec power = exp(load(at) - base);
        store(at, Drops ? zero_unless(dropout.keeps(hash, tile.begin + key), power) : power);
        return power;
      };
      Vec row_sum{};
      int64_t key = 0;
      for (; key + 4 <= tile.keys; key += 4) {
        row_sum += (power_of(key) + power_of(key + 1)) + (power_of(key + 2) + power_of(key + 3));
      }
      for (; key < tile.keys; ++key) row_sum += power_of(key);
      store(row_max_ + i, row_max);
      store(row_sum_ + i, load(row_sum_ + i) * factor + row_sum);
      store(factors_ + i, factor);
    }
  }

  // Each tile's exponentials were kept, relative to the running maximum after that tile.
  void write_weights(const Block& block, const std::vector<KeyTile>& tiles) {
    int64_t written = 0;
    for (size_t index = 0; index < tiles.size(); ++index) {
      const KeyTile tile = tiles[index];
      float* factors = tile_maxima_.row(index);
      for (int64_t i = 0; i < block.queries; i += kLanes) {
        store(factors + i, exp(load(factors + i) - load(row_max_ + i)) * load(factors_ + i));
      }
      if (written < tile.begin) write_zeros(block.tile(weights_, written, tile.begin - written));
      write_transposed(block.tile(weights_, tile.begin, tile.keys),
                       scores_.from_row(tile.begin - block.sequence.key_begin), factors);
      written = tile.begin + tile.keys;
    }
    const int64_t rest = block.sequence.keys - written;
    if (rest > 0) write_zeros(block.tile(weights_, written, rest));
  }

  const Workload& work_;
  const Tensor &out_, &stats_, &weights_;
  const Attention& call_;
  const int64_t dim_, value_dim_;
  const Dropout dropout_;
  Scorer scorer_;
  Lookahead ahead_;
  OwnedPanel keys_, values_, queries_, scores_, tile_maxima_, acc_;
  Operand<Pairs> key_operand_, value_operand_, query_operand_, score_operand_;
  alignas(64) float row_max_[kQueryBlock], row_sum_[kQueryBlock], factors_[kQueryBlock];
};

}  // namespace

void attention_forward(int threads, Out out, Out stats, Out weights, const Attention& call) {
  check_dtypes(out, call);
  const Workload work(threads, call);
  const int64_t queries = call.cu_seqlens_q ? call.max_queries : call.query.size(2);
  if (queries <= kLanes / 2 && !stats && !weights && !call.seed) {
    return attend_query_by_query(work, out, call);
  }
  with_pairs(call.query.dtype, [&](auto pairs) {
    share_tasks(work.threads, work.units * work.parts,
                [&] { return Forward<pairs>(work, out, stats, weights, call); });
  });
}

}  // namespace tk::TK_ISA
