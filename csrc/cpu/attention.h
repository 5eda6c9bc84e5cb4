// What attention's forward and backward passes share.
//
// Scores are held transposed: a row is one key, and the lanes are a block of queries. A softmax
// then needs no work across lanes, keys and values are broadcast as they lie, and any head size and
// any number of keys run unpadded.
#pragma once

#include <vector>

#include "dropout.h"
#include "kernels.h"
#include "panels.h"
#include "vector_math.h"

namespace tk::TK_ISA {

constexpr int kBlockVecs = kLanes == 16 ? kTileVecs : 2 * kTileVecs;
constexpr int kQueryBlock = kBlockVecs * kLanes;
constexpr int kKeyTile = 128;  // a tile's scores then fit L1

// One entry of a dense batch, or one stretch of a packed one.
struct Sequence {
  int64_t batch, first_query, queries, first_key, keys;
  int64_t behind, ahead;  // the band: query i sees the keys from i - behind to i + ahead
  // Key padding leaves nothing outside [key_begin, key_end), and `has_holes` if it hides any
  // within.
  int64_t key_begin, key_end;
  bool has_holes;
  const bool* padding;
  int64_t index, shift;  // its place in the call; query i faces key i + shift

  bool is_hole(int64_t key) const { return has_holes && padding[key]; }
  // The keys that the band and the padding's ends leave to the queries from `begin` to `end`.
  int64_t first_visible(int64_t begin) const { return std::max(key_begin, begin - behind); }
  int64_t visible_end(int64_t end) const { return std::min(key_end, end + ahead); }

  Matrix query_rows(const Tensor& tensor, int64_t head, int64_t begin, int64_t count) const {
    return rows_of(tensor, head, first_query + begin, count);
  }
  Matrix key_rows(const Tensor& tensor, int64_t head, int64_t begin, int64_t count) const {
    return rows_of(tensor, head, first_key + begin, count);
  }
  Matrix rows_of(const Tensor& t, int64_t head, int64_t begin, int64_t count) const {
    const int64_t offset = batch * t.stride(0) + head * t.stride(1) + begin * t.stride(2);
    return {t, offset, t.stride(2), count, t.size(3)};
  }
};

// Checks a packed call's offsets. Tokens past them become sequences that see, or are seen by, none.
std::vector<Sequence> sequences_of(const Attention& call);

// Up to kQueryBlock queries of one head.
struct Block {
  const Sequence& sequence;
  int64_t head, begin, queries;

  int64_t vecs() const { return ceil_div(queries, kLanes); }
  Matrix rows(const Tensor& tensor) const {
    return sequence.query_rows(tensor, head, begin, queries);
  }
  // Of a tensor that has a column for each key.
  Matrix tile(const Tensor& tensor, int64_t first_key, int64_t keys) const {
    const Matrix all = rows(tensor);
    return {tensor, all.offset + first_key, all.stride, queries, keys};
  }
  float* stats(const Tensor& tensor, int which) const {
    return tensor.as<float>() + sequence.rows_of(tensor, head, which, 1).offset +
           sequence.first_query + begin;
  }
  Dropout::Rows dropout_rows(const Dropout& dropout, const Tensor& query, int64_t lane) const {
    const int64_t token = sequence.batch * query.size(2) + sequence.first_query + begin + lane;
    return dropout.rows(token * query.size(1) + head, query.size(1));
  }
};

// Calls body(block) on share `part` of `parts` of the blocks that use one key head. Dealing them
// out in turn evens out a causal mask's work.
template <class Body>
void for_each_block(const Attention& call, const Sequence& sequence, int64_t kv_head, int64_t part,
                    int64_t parts, Body body) {
  const int64_t group = call.query.size(1) / call.key.size(1);
  const int64_t blocks = ceil_div(sequence.queries, kQueryBlock);
  for (int64_t index = part; index < group * blocks; index += parts) {
    // Near-equal blocks, since a last one that is a single vector wide multiplies slowly.
    const Range queries = part_of(sequence.queries, kLanes, index % blocks, blocks);
    body(Block{sequence, kv_head * group + index / blocks, queries.begin, queries.count});
  }
}

// How a call divides among threads. A unit is one key head of one sequence.
struct Workload {
  Workload(int available_threads, const Attention& call);

  // Queues the rows that the thread which now runs `unit` will most likely want next.
  void look_past(int64_t unit, Lookahead& ahead, std::initializer_list<const Tensor*> by_key,
                 std::initializer_list<const Tensor*> by_query) const;

  std::vector<Sequence> sequences;
  int64_t kv_heads, units;
  int64_t most_keys;  // visible in any one sequence
  int64_t parts;      // of each unit's blocks; above 1 when units alone would leave threads idle
  int threads;
};

struct KeyTile {
  int64_t begin, keys;
};

// The options of `Attention` or `Decode` that belong to a head.
template <class Call>
float alibi_slope(const Call& call, int64_t sequence, int64_t head) {
  const Tensor& slopes = call.alibi_slopes;
  return slopes ? slopes.as<float>()[sequence * slopes.stride(0) + head * slopes.stride(1)] : 0;
}

// An online softmax starts from its sink: that is its maximum, and adds 1 to its sum.
template <class Call>
float sink_of(const Call& call, int64_t head) {
  const Tensor& sinks = call.sinks;
  return sinks ? sinks.as<float>()[head] : -kInfinity;
}

// Subtracts ALiBi's term from a query's scores for `count` keys, the first `ahead` after it.
inline void subtract_alibi(float* scores, int64_t count, float slope, int64_t ahead) {
  for (int64_t key = 0; key < count; ++key) scores[key] -= slope * std::abs(ahead + key);
}

// Forms scores for one thread. Forward and backward take every option through this class.
class Scorer {
 public:
  Scorer(const Attention& call, int64_t most_keys);

  // The tiles in which some query of the block sees a key. They start a multiple of `alignment`
  // after the sequence's key_begin.
  const std::vector<KeyTile>& plan(const Block& block, int alignment);

  // The scores of a planned tile, whose first key is the first row of `keys`.
  template <bool Pairs>
  TK_INLINE void compute(Panel scores, Panel keys, Panel queries, const Block& block, KeyTile tile,
                         Lookahead& ahead) const {
    multiply<Pairs>(scores, keys.as_left(), queries, tile.keys, block.vecs(),
                    Operand<Pairs>::depth(call_.key.size(3)), Update::assign(call_.scale), ahead);
    if (call_.softcap) apply_cap(scores, block, tile);
    if (call_.alibi_slopes) apply_alibi(scores, block, tile);
    apply_masks(scores, block, tile);
  }

  // Takes the gradient of the scores that were computed last back through the soft cap.
  void differentiate_cap(Panel grad_scores, const Block& block, KeyTile tile) const;

  // For queries taken one at a time: the mask, ALiBi and the band as a bias, on a tile with no
  // holes.
  static void read_bias(float* bias, const Attention& call, const Sequence& s, int64_t head,
                        int64_t query, KeyTile tile) {
    if (call.mask) {
      const int64_t offset = s.query_rows(call.mask, head, query, 1).offset + tile.begin;
      with_mask(call.mask, [&](const auto* mask) { convert(bias, mask + offset, tile.keys); });
    } else {
      fill(bias, tile.keys, 0);
    }
    if (call.alibi_slopes) {
      subtract_alibi(bias, tile.keys, alibi_slope(call, s.index, head),
                     tile.begin - query - s.shift);
    }
    const int64_t end = std::clamp<int64_t>(s.visible_end(query + 1) - tile.begin, 0, tile.keys);
    fill(bias, std::clamp<int64_t>(s.first_visible(query) - tile.begin, 0, tile.keys), -kInfinity);
    fill(bias + end, tile.keys - end, -kInfinity);
  }

 private:
  void apply_cap(Panel scores, const Block& block, KeyTile tile) const;
  void apply_alibi(Panel scores, const Block& block, KeyTile tile) const;
  void apply_masks(Panel scores, const Block& block, KeyTile tile) const;
  void summarize_mask(const Block& block, int64_t begin, int64_t end);
  void apply_band(Panel scores, const Block& block, KeyTile tile) const;

  const Attention& call_;
  std::vector<KeyTile> tiles_;
  // For each key from first_summarized_, the extremes of the block's biases.
  Buffer highest_, lowest_;
  int64_t first_summarized_ = 0;
  OwnedPanel bias_, cap_slopes_;
};

// A sequence's keys or values from key_begin on, as float32. Padded ones become zeros.
void read_visible(Panel to, const Tensor& from, const Sequence& sequence, int64_t kv_head);

// For calls with too few queries to fill the lanes.
void attend_query_by_query(const Workload& work, const Tensor& out, const Attention& call);

}  // namespace tk::TK_ISA
