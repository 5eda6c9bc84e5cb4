#include "attention.h"

#include <numeric>
#include <string>

namespace tk::TK_ISA {
namespace {

void check_offsets(const Tensor& offsets, int64_t tokens, int64_t longest, std::string side) {
  const int32_t* offset = offsets.as<int32_t>();
  const int64_t last = offsets.size(0) - 1;
  if (offset[0] != 0 || !std::is_sorted(offset, offset + last + 1) || offset[last] > tokens) {
    throw ArgumentError("cu_seqlens_" + side + " must rise from 0 to at most the " +
                        std::to_string(tokens) + " tokens given");
  }
  for (int64_t i = 0; i < last; ++i) {
    if (offset[i + 1] - offset[i] <= longest) continue;
    throw ArgumentError("max_seqlen_" + side + " is below the length of sequence " +
                        std::to_string(i) + " in cu_seqlens_" + side);
  }
}

}  // namespace

std::vector<Sequence> sequences_of(const Attention& call) {
  const int64_t all_queries = call.query.size(2), all_keys = call.key.size(2);
  std::vector<Sequence> sequences;
  const auto add = [&](int64_t batch, int64_t first_query, int64_t queries, int64_t first_key,
                       int64_t keys) {
    const int64_t shift = call.lower_right ? keys - queries : 0;
    sequences.push_back({batch, first_query, queries, first_key, keys, call.left - shift,
                         call.right + shift, 0, keys, false, nullptr, int64_t(sequences.size()),
                         shift});
  };
  if (call.cu_seqlens_q) {
    check_offsets(call.cu_seqlens_q, all_queries, call.max_queries, "q");
    check_offsets(call.cu_seqlens_k, all_keys, call.max_keys, "k");
    const int32_t *q = call.cu_seqlens_q.as<int32_t>(), *k = call.cu_seqlens_k.as<int32_t>();
    const int64_t count = call.cu_seqlens_q.size(0) - 1;
    for (int64_t i = 0; i < count; ++i) add(0, q[i], q[i + 1] - q[i], k[i], k[i + 1] - k[i]);
    if (q[count] < all_queries) add(0, q[count], all_queries - q[count], 0, 0);
    if (k[count] < all_keys) {
      add(0, 0, 0, k[count], all_keys - k[count]);
      sequences.back().key_end = 0;
    }
    return sequences;
  }
  for (int64_t batch = 0; batch < call.query.size(0); ++batch) {
    add(batch, 0, all_queries, 0, all_keys);
    if (!call.key_padding) continue;
    Sequence& s = sequences.back();
    s.padding = call.key_padding.as<bool>() + batch * all_keys;
    while (s.key_end > 0 && s.padding[s.key_end - 1]) --s.key_end;
    while (s.key_begin < s.key_end && s.padding[s.key_begin]) ++s.key_begin;
    s.has_holes = std::count(s.padding + s.key_begin, s.padding + s.key_end, true) > 0;
  }
  return sequences;
}

Workload::Workload(int available_threads, const Attention& call)
    : sequences(sequences_of(call)),
      kv_heads(call.key.size(1)),
      units(sequences.size() * kv_heads),
      most_keys(0) {
  int64_t most_queries = 0;
  double scores = 0;
  for (const Sequence& s : sequences) {
    most_keys = std::max(most_keys, s.key_end - s.key_begin);
    most_queries = std::max(most_queries, s.queries);
    scores += double(s.queries + kLanes) * (s.key_end - s.key_begin + kLanes);
  }
  const int64_t heads = call.query.size(1), dims = call.key.size(3) + call.value.size(3);
  const int64_t blocks =
      heads / kv_heads * std::max<int64_t>(1, ceil_div(most_queries, kQueryBlock));
  // A score costs about what a row kernel spends on an element, for every 32 multiplications.
  const double cost = std::min(1e15, scores * heads * (1 + dims / 32));
  threads = threads_for(available_threads, units * blocks, cost);
  // The fewest parts that deal out evenly; with many units, an odd one out no longer matters.
  parts = units >= 4 * threads ? 1 : std::min(blocks, threads / std::gcd<int64_t>(units, threads));
}

void Workload::look_past(int64_t unit, Lookahead& ahead,
                         std::initializer_list<const Tensor*> by_key,
                         std::initializer_list<const Tensor*> by_query) const {
  constexpr int64_t kMostRows = 256;  // more would push the present unit out of L2
  ahead.clear();
  if (++unit == units) return;
  const Sequence& s = sequences[unit / kv_heads];
  const int64_t kv_head = unit % kv_heads, keys = s.key_end - s.key_begin;
  if (std::max(keys, s.queries) > kMostRows) return;
  for (const Tensor* tensor : by_key)
    expect(ahead, s.key_rows(*tensor, kv_head, s.key_begin, keys));
  for (const Tensor* tensor : by_query) {
    expect(ahead, s.query_rows(*tensor, kv_head * (tensor->size(1) / kv_heads), 0, s.queries));
  }
}

void read_visible(Panel to, const Tensor& from, const Sequence& s, int64_t kv_head) {
  read_rows(to, s.key_rows(from, kv_head, s.key_begin, s.key_end - s.key_begin));
  if (!s.has_holes) return;
  for (int64_t key = s.key_begin; key < s.key_end; ++key) {
    if (s.padding[key]) fill(to.row(key - s.key_begin), from.size(3), 0);
  }
}

Scorer::Scorer(const Attention& call, int64_t most_keys)
    : call_(call),
      highest_(call.mask ? most_keys : 0),
      lowest_(call.mask ? most_keys : 0),
      bias_(call.mask ? kKeyTile : 0, kQueryBlock),
      cap_slopes_(call.softcap ? kKeyTile : 0, kQueryBlock) {}

void Scorer::summarize_mask(const Block& block, int64_t begin, int64_t end) {
  first_summarized_ = begin;
  const Matrix mask = block.tile(call_.mask, begin, end - begin);
  const int64_t rows = mask.stride == 0 ? 1 : mask.rows;
  float *highest = highest_, *lowest = lowest_;
  with_mask(call_.mask, [=](const auto* data) {
    for_each_vec(mask.columns, [&](int64_t i, auto part) TK_LAMBDA {
      Vec high = splat(-kInfinity), low = splat(kInfinity);
      IntVec has_nan{};
      for (int64_t row = 0; row < rows; ++row) {
        const Vec bias = load(data + mask.offset + row * mask.stride + i, part);
        high = max(bias, high), low = min(bias, low), has_nan |= bias != bias;
      }
      store(highest + i, has_nan ? splat(kInfinity) : high);
      store(lowest + i, has_nan ? splat(-kInfinity) : low);
    });
  });
}

const std::vector<KeyTile>& Scorer::plan(const Block& block, int alignment) {
  const Sequence& s = block.sequence;
  const auto aligned = [&](int64_t key) { return key - (key - s.key_begin) % alignment; };
  const int64_t begin = aligned(s.first_visible(block.begin));
  const int64_t end = s.visible_end(block.begin + block.queries);
  tiles_.clear();
  if (call_.mask && begin < end) summarize_mask(block, begin, end);
  const auto is_hidden = [&](int64_t key) {
    return s.is_hole(key) || (call_.mask && highest_[key - begin] == -kInfinity);
  };
  for (int64_t first = begin; first < end;) {
    if (is_hidden(first)) {
      ++first;
      continue;
    }
    first = aligned(first);
    const int64_t next = std::min(end, first + kKeyTile);
    int64_t last = next;
    while (is_hidden(last - 1)) --last;
    tiles_.push_back({first, last - first});
    first = next;
  }
  return tiles_;
}

void Scorer::apply_cap(Panel scores, const Block& block, KeyTile tile) const {
  const float cap = call_.softcap, inverse = 1 / cap;
  for (int64_t key = 0; key < tile.keys; ++key) {
    for (int64_t i = 0; i < block.queries; i += kLanes) {
      const Vec squashed = tanh(load(scores.row(key) + i) * inverse);
      store(scores.row(key) + i, squashed * cap);
      store(cap_slopes_.row(key) + i, 1.0f - squashed * squashed);
    }
  }
}

void Scorer::differentiate_cap(Panel grad_scores, const Block& block, KeyTile tile) const {
  for (int64_t key = 0; key < tile.keys; ++key) {
    float* grad = grad_scores.row(key);
    for (int64_t i = 0; i < block.queries; i += kLanes) {
      store(grad + i, load(grad + i) * load(cap_slopes_.row(key) + i));
    }
  }
}

void Scorer::apply_alibi(Panel scores, const Block& block, KeyTile tile) const {
  const float slope = alibi_slope(call_, block.sequence.index, block.head);
  const Vec lanes = __builtin_convertvector(kLaneIndex, Vec);
  for (int64_t key = 0; key < tile.keys; ++key) {
    const int64_t behind = block.begin + block.sequence.shift - tile.begin - key;
    for (int64_t i = 0; i < block.queries; i += kLanes) {
      float* at = scores.row(key) + i;
      store(at, load(at) - slope * abs(lanes + float(behind + i)));
    }
  }
}

void Scorer::apply_masks(Panel scores, const Block& block, KeyTile tile) const {
  const int64_t lanes = block.vecs() * kLanes;
  if (call_.mask) {
    const float* highest = highest_ + (tile.begin - first_summarized_);
    const float* lowest = lowest_ + (tile.begin - first_summarized_);
    // Where all the block's queries agree on each key, as under padding, the summary is the mask.
    const bool varies = !std::equal(highest, highest + tile.keys, lowest);
    if (varies) read_transposed(bias_, block.tile(call_.mask, tile.begin, tile.keys));
    for (int64_t key = 0; key < tile.keys; ++key) {
      if (highest[key] == 0 && lowest[key] == 0) continue;
      float* row = scores.row(key);
      const float* biases = bias_.row(key);
      for (int64_t i = 0; i < lanes; i += kLanes) {
        store(row + i, add_bias(load(row + i), varies ? load(biases + i) : splat(highest[key])));
      }
    }
  }
  if (block.sequence.has_holes) {
    for (int64_t key = 0; key < tile.keys; ++key) {
      if (block.sequence.padding[tile.begin + key]) fill(scores.row(key), lanes, -kInfinity);
    }
  }
  apply_band(scores, block, tile);
}

void Scorer::apply_band(Panel scores, const Block& block, KeyTile tile) const {
  // Row r of the tile is seen by the lanes from earliest + r to latest + r.
  const int64_t diagonal = tile.begin - block.begin;
  const int64_t earliest = diagonal - block.sequence.ahead,
                latest = diagonal + block.sequence.behind;
  const Vec hidden = splat(-kInfinity);
  for (int64_t row = std::max<int64_t>(0, 1 - earliest); row < tile.keys; ++row) {
    for (int64_t i = 0; i < std::min(earliest + row, block.queries); i += kLanes) {
      float* at = scores.row(row) + i;
      store(at, kLaneIndex < int(earliest + row - i) ? hidden : load(at));
    }
  }
  for (int64_t row = 0; row < std::min(tile.keys, block.queries - 1 - latest); ++row) {
    for (int64_t i = 0; i < block.queries; i += kLanes) {
      float* at = scores.row(row) + i;
      store(at, kLaneIndex > int(latest + row - i) ? hidden : load(at));
    }
  }
}

}  // namespace tk::TK_ISA
