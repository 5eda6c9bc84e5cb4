// One pass of five products. A thread owns one key head of one sequence, and with it that head's
// key and value gradients, so there are no atomics and results repeat bit for bit.
#include "attention.h"

namespace tk::TK_ISA {
namespace {

struct Tensors {
  const Tensor &grad_query, &grad_key, &grad_value, &grad_sinks, &grad_out, &grad_weights, &out,
      &stats, &weights;
};

// A unit's key and value gradients, from its sequence's key_begin on.
struct KeyGradients {
  KeyGradients(const Workload& work, const Attention& call)
      : keys(work.most_keys, call.key.size(3)), values(work.most_keys, call.value.size(3)) {}

  void write(const Tensors& tensors, const Sequence& s, int64_t kv_head, float scale) const {
    const auto write_one = [&](const Tensor& to, Panel from, float factor) {
      write_zeros(s.key_rows(to, kv_head, 0, s.key_begin));
      write_rows(s.key_rows(to, kv_head, s.key_begin, s.key_end - s.key_begin), from, factor);
      write_zeros(s.key_rows(to, kv_head, s.key_end, s.keys - s.key_end));
    };
    write_one(tensors.grad_key, keys, scale);
    write_one(tensors.grad_value, values, 1);
  }

  OwnedPanel keys, values;
};

template <bool Pairs>
class Backward {
 public:
  Backward(const Workload& work, const Tensors& tensors, const Attention& call)
      : work_(work),
        tensors_(tensors),
        call_(call),
        dim_(call.key.size(3)),
        value_dim_(call.value.size(3)),
        dropout_(call.seed, call.dropout_p),
        scorer_(call, work.most_keys),
        keys_(work.most_keys, dim_),
        values_(work.most_keys, value_dim_),
        queries_(kQueryBlock, dim_),
        grad_outs_(kQueryBlock, value_dim_),
        queries_t_(dim_, kQueryBlock),
        grad_outs_t_(value_dim_, kQueryBlock),
        grad_queries_t_(std::max(dim_, value_dim_), kQueryBlock),
        scores_(kKeyTile, kQueryBlock),
        grad_scores_(kKeyTile, kQueryBlock),
        grad_weights_(tensors.grad_weights ? kKeyTile : 0, kQueryBlock),
        key_operands_{{work.most_keys, dim_}, {work.most_keys, dim_}},
        value_operand_(work.most_keys, value_dim_),
        query_operands_{{kQueryBlock, dim_}, {dim_, kQueryBlock}},
        grad_out_operands_{{kQueryBlock, value_dim_}, {value_dim_, kQueryBlock}},
        tile_operand_(kKeyTile, kQueryBlock) {}

  // Writes the query gradients of one part of a unit, sets `grads`, and adds to `grad_mask`.
  void run(int64_t unit, int64_t part, int64_t parts, const KeyGradients& grads,
           const Tensor& grad_mask) {
    const int64_t kv_head = unit % work_.kv_heads;
    const Sequence& sequence = work_.sequences[unit / work_.kv_heads];
    const int64_t visible = sequence.key_end - sequence.key_begin;
    read_visible(keys_, call_.key, sequence, kv_head);
    read_visible(values_, call_.value, sequence, kv_head);
    work_.look_past(unit, ahead_, {&call_.key, &call_.value},
                    {&call_.query, &tensors_.grad_out, &tensors_.out, &tensors_.grad_query});
    keys_along_ = key_operands_[0].along_rows(keys_, visible, dim_);
    keys_down_ = key_operands_[1].down_rows(keys_, visible, dim_);
    values_along_ = value_operand_.along_rows(values_, visible, value_dim_);
    fill(grads.keys.data, visible * grads.keys.stride, 0);
    fill(grads.values.data, visible * grads.values.stride, 0);
    for_each_block(call_, sequence, kv_head, part, parts,
                   [&](const Block& block) { differentiate(block, grads, grad_mask); });
  }

 private:
  static constexpr auto depth = Operand<Pairs>::depth;

  void differentiate(const Block& block, const KeyGradients& grads, const Tensor& grad_mask) {
    const std::vector<KeyTile>& tiles = scorer_.plan(block, Pairs ? 2 : 1);
    if (tiles.empty()) return write_zeros(block.rows(tensors_.grad_query));
    const int64_t count = block.queries, vecs = block.vecs(), lanes = vecs * kLanes;
    read_rows(queries_, block.rows(call_.query));
    read_rows(grad_outs_, block.rows(tensors_.grad_out));
    read_transposed(queries_t_, block.rows(call_.query));
    read_transposed(grad_outs_t_, block.rows(tensors_.grad_out));
    const Panel queries = query_operands_[0].down_rows(queries_, count, dim_);
    const Panel queries_t = query_operands_[1].down_rows(queries_t_, dim_, lanes);
    const Panel grad_outs = grad_out_operands_[0].down_rows(grad_outs_, count, value_dim_);
    const Panel grad_outs_t = grad_out_operands_[1].down_rows(grad_outs_t_, value_dim_, lanes);
    read_row_terms(block);
    if (tensors_.grad_sinks) write_sink_gradients(block);

    for (const KeyTile& tile : tiles) {
      const int64_t first = tile.begin - block.sequence.key_begin, keys = tile.keys;
      scorer_.compute<Pairs>(scores_, keys_along_.from_row(first), queries_t, block, tile, ahead_);
      multiply<Pairs>(grad_scores_, values_along_.from_row(first).as_left(), grad_outs_t, keys,
                      vecs, depth(value_dim_), Update::assign(), ahead_);
      if (tensors_.grad_weights) {
        read_transposed(grad_weights_, block.tile(tensors_.grad_weights, tile.begin, keys));
        for (int64_t key = 0; key < keys; ++key) {
          add(grad_scores_.row(key), grad_weights_.row(key), lanes);
        }
      }
      with_flag(bool(dropout_), [&](auto drops) { differentiate_softmax<drops>(block, tile); });
      if (grad_mask) add_transposed(block.tile(grad_mask, tile.begin, keys), grad_scores_);
      if (call_.softcap) scorer_.differentiate_cap(grad_scores_, block, tile);

      multiply<Pairs>(grads.values.from_row(first),
                      tile_operand_.along_rows(scores_, keys, count).as_left(), grad_outs, keys,
                      ceil_div(value_dim_, kLanes), depth(count), Update::add(), ahead_);
      multiply<Pairs>(grads.keys.from_row(first),
                      tile_operand_.along_rows(grad_scores_, keys, count).as_left(), queries, keys,
                      ceil_div(dim_, kLanes), depth(count), Update::add(), ahead_);
      multiply<Pairs>(grad_queries_t_, keys_down_.from_row(depth(first)).transposed(),
                      tile_operand_.down_rows(grad_scores_, keys, lanes), dim_, vecs, depth(keys),
                      &tile == &tiles.front() ? Update::assign() : Update::add(), ahead_);
    }
    alignas(64) float scales[kQueryBlock];
    fill(scales, lanes, call_.scale);
    write_transposed(block.rows(tensors_.grad_query), grad_queries_t_, scales);
  }

  // Forward's softmax statistics, and `delta`: each query's sum of weights times their gradients.
  void read_row_terms(const Block& block) {
    const Panel outs_t = grad_queries_t_;  // free until the first tile
    read_transposed(outs_t, block.rows(tensors_.out));
    for_each_vec(block.queries, [&](int64_t i, auto part) {
      store(row_max_ + i, load(block.stats(tensors_.stats, 0) + i, part));
      store(inverse_sum_ + i, load(block.stats(tensors_.stats, 1) + i, part));
      Vec delta{};
      for (int64_t d = 0; d < value_dim_; ++d) {
        delta += load(outs_t.row(d) + i) * load(grad_outs_t_.row(d) + i);
      }
      store(delta_ + i, delta);
    });
    if (!tensors_.grad_weights) return;
    const Matrix rows = block.rows(tensors_.weights);
    with_floats(tensors_.weights, [&](auto* weights) {
      const auto* grads = static_cast<decltype(weights)>(tensors_.grad_weights.data);
      for (int64_t row = 0; row < rows.rows; ++row) {
        const int64_t start = rows.offset + row * rows.stride;
        delta_[row] += reduce_sum(rows.columns, [&](int64_t i, auto part) TK_LAMBDA {
          return load(weights + start + i, part) * load(grads + start + i, part);
        });
      }
    });
  }

  // A sink is a score whose weight has no gradient of its own.
  void write_sink_gradients(const Block& block) const {
    const Tensor& terms = tensors_.grad_sinks;
    const Sequence& s = block.sequence;
    float* to = terms.as<float>() + s.batch * terms.stride(0) + block.head * terms.stride(1) +
                s.first_query + block.begin;
    for_each_vec(block.queries, [&](int64_t i, auto part) {
      const Vec weight =
          exp(sink_of(call_, block.head) - load(row_max_ + i)) * load(inverse_sum_ + i);
      store(to + i, -weight * load(delta_ + i), part);
    });
  }

  // Turns scores_ into the weights, and grad_scores_ from their gradient into the scores'.
  template <bool Drops>
  void differentiate_softmax(const Block& block, const KeyTile tile) {
    const Dropout dropout = dropout_;
    const Panel scores = scores_, grad_scores = grad_scores_;
    for (int64_t i = 0; i < block.queries; i += kLanes) {
      const Vec row_max = load(row_max_ + i), inverse = load(inverse_sum_ + i),
                delta = load(delta_ + i);
      const auto hash = Drops ? block.dropout_rows(dropout, call_.query, i) : Dropout::Rows{};
      for (int64_t key = 0; key < tile.keys; ++key) {
        float *score = scores.row(key) + i, *grad = grad_scores.row(key) + i;
        const Vec weight = exp(load(score) - row_max) * inverse;
        const Vec kept = Drops ? dropout.factors(hash, tile.begin + key) : splat(1);
        store(score, weight * kept);
        store(grad, weight * (load(grad) * kept - delta));
      }
    }
  }

  const Workload& work_;
  const Tensors& tensors_;
  const Attention& call_;
  const int64_t dim_, value_dim_;
  const Dropout dropout_;
  Scorer scorer_;
  Lookahead ahead_;
  OwnedPanel keys_, values_, queries_, grad_outs_;
  OwnedPanel queries_t_, grad_outs_t_, grad_queries_t_;  // transposed: the lanes are queries
  OwnedPanel scores_, grad_scores_, grad_weights_;
  Operand<Pairs> key_operands_[2], value_operand_, query_operands_[2], grad_out_operands_[2];
  Operand<Pairs> tile_operand_;
  Panel keys_along_{}, keys_down_{}, values_along_{};
  alignas(64) float row_max_[kQueryBlock], inverse_sum_[kQueryBlock], delta_[kQueryBlock];
};

// Units that add into the same slice of the mask's gradient form a team, which one thread runs.
// With fewer teams than threads, each team is dealt among several copies of that gradient.
template <bool Pairs>
void run_whole_units(const Workload& work, const Tensors& tensors, const Tensor& grad_mask,
                     const Attention& call) {
  const int64_t sequences = work.sequences.size();
  const int64_t sharing_sequences = grad_mask && grad_mask.size(0) == 1 ? sequences : 1;
  const int64_t sharing_heads = grad_mask && grad_mask.size(1) == 1 ? work.kv_heads : 1;
  const int64_t members = sharing_sequences * sharing_heads, teams = work.units / members;
  const int64_t copies = std::min(members, ceil_div(work.threads, teams));
  const int64_t size = grad_mask ? grad_mask.numel() : 0,
                head_teams = work.kv_heads / sharing_heads;
  std::vector<float> spare((copies - 1) * size);
  share_tasks(work.threads, teams * copies, [&] {
    return [&, backward = Backward<Pairs>(work, tensors, call),
            grads = KeyGradients(work, call)](int64_t task) mutable {
      const int64_t team = task / copies, copy = task % copies;
      Tensor target = grad_mask;
      if (copy > 0) target.data = spare.data() + (copy - 1) * size;
      for (int64_t member = copy; member < members; member += copies) {
        const int64_t sequence = team / head_teams + member / sharing_heads;
        const int64_t kv_head = team % head_teams + member % sharing_heads;
        backward.run(sequence * work.kv_heads + kv_head, 0, 1, grads, target);
        grads.write(tensors, work.sequences[sequence], kv_head, call.scale);
      }
    };
  });
  for (int64_t copy = 1; copy < copies; ++copy) {
    add(grad_mask.as<float>(), spare.data() + (copy - 1) * size, size);
  }
}

// With fewer units than keep the threads busy, each part sums its own key gradients.
template <bool Pairs>
void run_split_units(const Workload& work, const Tensors& tensors, const Attention& call) {
  std::vector<KeyGradients> grads;
  for (int64_t task = 0; task < work.units * work.parts; ++task) grads.emplace_back(work, call);
  share_tasks(work.threads, grads.size(), [&] {
    return [&, backward = Backward<Pairs>(work, tensors, call)](int64_t task) mutable {
      backward.run(task / work.parts, task % work.parts, work.parts, grads[task], Tensor{});
    };
  });
  share_tasks(work.threads, work.units, [&] {
    return [&](int64_t unit) {
      const Sequence& sequence = work.sequences[unit / work.kv_heads];
      const int64_t visible = sequence.key_end - sequence.key_begin;
      const KeyGradients* parts = &grads[unit * work.parts];
      for (int64_t part = 1; part < work.parts; ++part) {
        add(parts->keys.data, parts[part].keys.data, visible * parts->keys.stride);
        add(parts->values.data, parts[part].values.data, visible * parts->values.stride);
      }
      parts->write(tensors, sequence, unit % work.kv_heads, call.scale);
    };
  });
}

}  // namespace

void attention_backward(int threads, Out grad_query, Out grad_key, Out grad_value, Out grad_mask,
                        Out grad_sinks, In grad_out, In grad_weights, In out, In stats, In weights,
                        const Attention& call) {
  check_dtypes(grad_out, call);
  const Workload work(threads, call);
  const Tensors tensors{grad_query,   grad_key, grad_value, grad_sinks, grad_out,
                        grad_weights, out,      stats,      weights};
  with_pairs(call.query.dtype, [&](auto pairs) {
    if (work.parts > 1 && !grad_mask) return run_split_units<pairs>(work, tensors, call);
    run_whole_units<pairs>(work, tensors, grad_mask, call);
  });
}

}  // namespace tk::TK_ISA
