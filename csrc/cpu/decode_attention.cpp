// Attention for a few queries, where reading the keys is most of the cost.
#include <string>

#include "few_queries.h"

namespace tk::TK_ISA {
namespace {

// From this many queries to a key head, products across the queries beat dot products.
constexpr int64_t kFewestStacked = kLanes == 16 ? 28 : 12;

template <class T>
T* vector_at(const Tensor& tensor, int64_t batch, int64_t head, int64_t position = 0) {
  return tensor.as<T>() + batch * tensor.stride(0) + head * tensor.stride(1) +
         position * tensor.stride(2);
}

Matrix token_of(const Tensor& tensor, int64_t batch, int64_t head, int64_t token) {
  const int64_t offset = batch * tensor.stride(0) + head * tensor.stride(1);
  return {tensor, offset + token * tensor.stride(2), 0, 1, tensor.size(-1)};
}

struct Place {
  int64_t row, slot;
};

Place place_of(const Decode& call, int64_t sequence, int64_t position) {
  const Tensor& index = call.cache_index;
  if (!index) return {sequence, position};
  const int32_t* rows = index.as<int32_t>() + sequence * index.strides[0];
  if (!call.is_paged) return {rows[position * index.strides[1]], position};
  const int32_t block = call.key_cache.size(2), at = position;
  return {rows[at / block * index.strides[1]], at % block};
}

// A sequence's positions: new ones from `held`, queries from `own`, and visible ones from `begin`.
struct Positions {
  Positions(const Decode& call, int64_t sequence)
      : held(call.lengths.as<int32_t>()[sequence]),
        end(held + (call.key ? call.tokens() : 0)),
        own(end - call.tokens()),
        begin(std::max<int64_t>(
            {0, own - call.left, call.starts ? call.starts.as<int32_t>()[sequence] : 0})) {}

  int64_t held, end, own, begin;
};

// Before anything is written, so that a refused call leaves the cache as it was.
int64_t count_checked_positions(const Decode& call) {
  int64_t positions = 0;
  for (int64_t sequence = 0; sequence < call.query.size(0); ++sequence) {
    const Positions at(call, sequence);
    if (at.held < 0 || at.end > call.capacity()) {
      throw ArgumentError("lengths[" + std::to_string(sequence) + "] does not fit a cache of " +
                          std::to_string(call.capacity()) + " positions");
    }
    for (int64_t i = std::min(at.begin, at.held); call.cache_index && i < at.end; ++i) {
      const int64_t row = place_of(call, sequence, i).row;
      if (row < 0 || row >= call.key_cache.size(0)) {
        throw ArgumentError("cache_index or block_table names a row that the cache does not have");
      }
    }
    positions += std::max<int64_t>(0, at.end - at.begin);
  }
  return positions;
}

// The band, ALiBi and the bias of one query, for `count` keys of which the first is `behind` it.
const float* read_bias(float* to, int64_t count, int64_t behind, const Decode& call,
                       int64_t sequence, int64_t head) {
  const bool is_clear = behind <= call.left && count - 1 - behind <= call.right;
  if (is_clear && !call.alibi_slopes && !call.bias) return nullptr;
  const float* by_distance = call.bias ? call.bias.as<float>() + head * call.bias.size(1) : nullptr;
  for (int64_t key = 0; key < count; ++key) {
    const int64_t distance = behind - key;
    to[key] =
        by_distance ? by_distance[std::clamp<int64_t>(distance, 0, call.bias.size(1) - 1)] : 0;
    if (distance > call.left || -distance > call.right) to[key] = -kInfinity;
  }
  if (call.alibi_slopes) subtract_alibi(to, count, alibi_slope(call, sequence, head), -behind);
  return to;
}

// A slot is one token of one of the query heads that share the unit's key head.
template <class T, class Softmax>
void decode_unit(Softmax& queries, const Tensor& out, const Decode& call, int64_t unit) {
  const int64_t group = call.query.size(1) / call.key_cache.size(1), tokens = call.tokens();
  // Neighbouring units are one head of neighbouring sequences: beams, which share keys.
  const int64_t sequence = unit % out.size(0), kv_head = unit / out.size(0), slots = group * tokens;
  const auto head_of = [&](int64_t slot) { return kv_head * group + slot / tokens; };
  const Positions at(call, sequence);
  for (int64_t position = at.held; position < at.end; ++position) {
    const Place place = place_of(call, sequence, position);
    const auto append = [&](const Tensor& cache, const Tensor& from) {
      std::memmove(vector_at<T>(cache, place.row, kv_head, place.slot),
                   vector_at<T>(from, sequence, kv_head, position - at.held),
                   from.size(-1) * sizeof(T));
    };
    append(call.key_cache, call.key), append(call.value_cache, call.value);
  }
  for (int64_t slot = 0; slot < slots; ++slot) {
    queries.start(slot, token_of(call.query, sequence, head_of(slot), slot % tokens),
                  sink_of(call, head_of(slot)));
  }
  for (int64_t first = at.begin; first < at.end; first += kKeyTile) {
    KeyList<T> list;
    for (; list.count < std::min<int64_t>(kKeyTile, at.end - first); ++list.count) {
      const Place place = place_of(call, sequence, first + list.count);
      list.keys[list.count] = vector_at<T>(call.key_cache, place.row, kv_head, place.slot);
      list.values[list.count] = vector_at<T>(call.value_cache, place.row, kv_head, place.slot);
    }
    const Tensor& keys = call.key_cache;
    list.to_next = first + kKeyTile < at.end ? kKeyTile * keys.stride(2) : keys.stride(0);
    queries.attend_all(slots, list, [&](int64_t slot, float* bias) {
      const int64_t behind = at.own + slot % tokens - first;
      return read_bias(bias, list.count, behind, call, sequence, head_of(slot));
    });
  }
  for (int64_t slot = 0; slot < slots; ++slot) {
    queries.finish(slot, token_of(out, sequence, head_of(slot), slot % tokens));
  }
}

template <class T, class Softmax>
void decode_units(int threads, const Tensor& out, const Decode& call) {
  const int64_t heads = out.size(1), kv_heads = call.key_cache.size(1), tokens = call.tokens();
  const int64_t units = out.size(0) * kv_heads, dim = call.query.size(-1), value_dim = out.size(-1);
  const int64_t elements = count_checked_positions(call) * heads * tokens * (dim + value_dim);
  share_tasks(threads_for(threads, units, elements), units, [&] {
    return
        [&, queries = Softmax(heads / kv_heads * tokens, dim, value_dim, call.scale, call.softcap)](
            int64_t unit) mutable { decode_unit<T>(queries, out, call, unit); };
  });
}

template <class T>
void attend_unit(Queries& queries, const Tensor& out, const Attention& call, const Sequence& s,
                 int64_t kv_head) {
  const int64_t group = call.query.size(1) / call.key.size(1), slots = group * s.queries;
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
    const auto read_bias = [&](int64_t slot, float* bias) {
      Scorer::read_bias(bias, call, s, kv_head * group + slot / s.queries, slot % s.queries,
                        {first, list.count});
      return bias;
    };
    bool is_seen = false;
    for (int64_t slot = 0; slot < slots && list.count > 0 && !is_seen; ++slot) {
      alignas(64) float bias[kKeyTile];
      read_bias(slot, bias);
      is_seen = std::any_of(bias, bias + list.count, [](float x) { return x != -kInfinity; });
    }
    if (is_seen) queries.attend_all(slots, list, read_bias);
    first += std::max(1, list.count);
  }
  for_each_query([&](int64_t slot, int64_t head, int64_t query) {
    queries.finish(slot, s.query_rows(out, head, query, 1));
  });
}

}  // namespace

void decode_attention(int threads, Out out, const Decode& call) {
  check_dtypes(out, call);
  const bool stacks = out.size(1) / call.key_cache.size(1) * call.tokens() >= kFewestStacked;
  with_floats(out, [&]<class T>(T*) {
    stacks ? decode_units<T, StackedQueries>(threads, out, call)
           : decode_units<T, Queries>(threads, out, call);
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
