// left @ right + bias, where torch's library is slow. A task owns a rectangle of the output. It
// packs a slab of `right` that stays in L2, and passes the rows of `left` over it a few at a time.
#include "activation.h"
#include "kernels.h"
#include "product_few_rows.h"

namespace tk::TK_ISA {
namespace {

constexpr int kPanelColumns = kTileVecs * kLanes;
constexpr int64_t kSlabDepth = 512;
constexpr int64_t kSlabFloats = 1 << 17;  // 512 KB; less fits L2 better, but rereads `left` more
constexpr int64_t kBlockRows = 48;        // whole tiles of every height
constexpr int64_t kMostTaskRows = 2048;   // enough to repay the packing

// A matrix that is dense along its rows or down its columns.
struct Factor {
  const Tensor& tensor;

  bool is_transposed() const { return tensor.size(1) > 1 && tensor.stride(1) != 1; }
  // As it lies in memory.
  Matrix whole() const {
    const int outer = is_transposed();
    return {tensor, 0, tensor.stride(outer), tensor.size(outer), tensor.size(1 - outer)};
  }
  Matrix part(Range rows, Range columns) const {
    if (is_transposed()) std::swap(rows, columns);
    return whole().with_rows(rows).with_columns(columns);
  }
};

// The division into tasks that has the lowest estimated time.
struct Grid {
  Grid(int threads, int64_t rows, int64_t columns, int64_t slab_depth) {
    // Reading an operand costs about as much as multiplying it by so many more rows or columns.
    constexpr int64_t kReading = 24;
    const int64_t panels = ceil_div(columns, kPanelColumns);
    const int64_t fewest = ceil_div(panels, kSlabFloats / slab_depth / kPanelColumns);
    int64_t best = INT64_MAX;
    for (int64_t across = fewest; across <= std::min(panels, fewest + threads); ++across) {
      const int64_t waves = ceil_div(across * ceil_div(rows, kMostTaskRows), threads);
      const int64_t down = std::min(rows, waves * threads / across);
      const int64_t height = ceil_div(rows, down), width = ceil_div(panels, across) * kPanelColumns;
      const int64_t cost = waves * (height + kReading) * (width + kReading);
      if (cost >= best) continue;
      best = cost, row_parts = down, column_parts = across, most_rows = height,
      most_columns = width;
    }
  }
  int64_t row_parts = 1, column_parts = 1, most_rows = 0, most_columns = 0;
};

struct Call {
  Factor out, left, right;
  const float* bias;
  bool accumulates;
  std::string_view activation;
  int64_t depth, slabs, slab_depth;
  Grid grid;
};

template <bool Pairs>
class Worker {
 public:
  explicit Worker(const Call& call)
      : call_(call),
        sums_(call.slabs > 1 ? call.grid.most_rows : kBlockRows, call.grid.most_columns),
        slab_(ceil_div(call.grid.most_columns, kPanelColumns) * depth(call.slab_depth),
              kPanelColumns),
        unpaired_(Pairs ? call.slab_depth : 0, kPanelColumns),
        block_(kBlockRows, call.slab_depth),
        block_operand_(kBlockRows, call.slab_depth) {}

  void operator()(int64_t task) {
    const Grid& grid = call_.grid;
    const Range rows =
        part_of(call_.out.tensor.size(0), 1, task / grid.column_parts, grid.row_parts);
    const Range columns = part_of(call_.out.tensor.size(1), kPanelColumns, task % grid.column_parts,
                                  grid.column_parts);
    const auto slab_at = [&](int64_t i) {
      return part_of(call_.depth, 2 * kLanes, i, call_.slabs);
    };
    for (int64_t slab = 0; slab < call_.slabs; ++slab) {
      const Range inner = slab_at(slab);
      for (int64_t done = 0; done < rows.count; done += kBlockRows) {
        const Range block = rows.from(done, kBlockRows);
        const Range next = rows.from(done + kBlockRows, kBlockRows);
        Lookahead ahead(ceil_div(columns.count, kPanelColumns));
        if (next.count > 0) {
          expect(ahead, call_.left.part(next, inner));
        } else if (slab + 1 < call_.slabs) {
          expect(ahead, call_.right.part(slab_at(slab + 1), columns.from(0, kPanelColumns)));
          expect(ahead, call_.left.part(rows.from(0, kBlockRows), slab_at(slab + 1)));
        }
        const Panel sums = sums_.from_row(call_.slabs > 1 ? done : 0);
        multiply_block(block, inner, columns, sums, done == 0, ahead);
      }
    }
  }

 private:
  static constexpr auto depth = Operand<Pairs>::depth;

  void pack(Panel panel, Range inner, Range columns) {
    const Matrix from = call_.right.part(inner, columns);
    if (!call_.right.is_transposed()) {
      Pairs ? read_paired_rows(panel, from) : read_rows(panel, from);
    } else if (!Pairs) {
      read_transposed(panel, from);
    } else if ((from.stride | from.columns) % 2 == 0) {
      read_paired_columns(panel, from);
    } else if constexpr (Pairs) {
      read_transposed(unpaired_, from);
      pair_rows(panel, unpaired_, inner.count, columns.count);
    }
  }

  // Rows of float32, or of whole pairs, are used where they lie.
  Left read_left(Range rows, Range inner) {
    const Matrix from = call_.left.part(rows, inner);
    const char* start = from.tensor.as<char>() + from.offset * item_size(from.tensor.dtype);
    const bool is_whole = Pairs ? (uintptr_t(start) / 2 | from.stride | from.columns) % 2 == 0
                                : from.tensor.dtype == DType::kFloat32;
    if (call_.left.is_transposed()) {
      const Panel block{block_.data, kBlockRows};
      Pairs ? read_paired_rows(block, from) : read_rows(block, from);
      return block.transposed();
    }
    if (is_whole) return {reinterpret_cast<const float*>(start), depth(from.stride), 1};
    read_rows(block_, from);
    return block_operand_.along_rows(block_, rows.count, inner.count).as_left();
  }

  // The first block packs the slab as it goes, so that each panel arrives during the one before.
  void multiply_block(Range rows, Range inner, Range columns, Panel sums, bool packs,
                      Lookahead& ahead) {
    const Matrix out = call_.out.part(rows, columns);
    const bool is_direct = out.tensor.dtype == DType::kFloat32 && columns.count % kLanes == 0;
    const bool is_first = inner.begin == 0, is_last = inner.begin + inner.count == call_.depth;
    if (is_direct) sums = {out.tensor.as<float>() + out.offset, out.stride};
    if (!is_direct && is_first && call_.accumulates) read_rows(sums, out);
    const Left left = read_left(rows, inner);
    for (int64_t done = 0; done < columns.count; done += kPanelColumns) {
      const Range these = columns.from(done, kPanelColumns);
      const Range next = columns.from(done + kPanelColumns, kPanelColumns);
      const Panel panel = slab_.from_row(done / kPanelColumns * depth(inner.count));
      if (packs) pack(panel, inner, these);
      Lookahead next_panel;
      expect(next_panel, call_.right.part(inner, next));
      const bool starts = is_first && !call_.accumulates;
      multiply<Pairs>({sums.data + done, sums.stride}, left, panel, rows.count,
                      ceil_div(these.count, kLanes), depth(inner.count),
                      starts ? Update::offset(call_.bias + these.begin) : Update::add(),
                      packs && next.count > 0 ? next_panel : ahead);
    }
    if (is_last && (!is_direct || call_.activation != "identity")) finish(out, sums);
  }

  void finish(const Matrix& out, Panel sums) const {
    with_activation(call_.activation, [&](auto activation) {
      with_floats(out.tensor, [out, sums, activation](auto* data) {
        for (int64_t row = 0; row < out.rows; ++row) {
          for_each_vec(out.columns, [&](int64_t i, auto part) TK_LAMBDA {
            const Vec value = activation.value(load(sums.row(row) + i));
            store(data + out.offset + row * out.stride + i, value, part);
          });
        }
      });
    });
  }

  const Call& call_;
  OwnedPanel sums_, slab_, unpaired_, block_;
  Operand<Pairs> block_operand_;
};

void run_product(int threads, Out out, In left, In right, In bias, bool accumulates,
                 std::string_view activation) {
  require_floats(out, left, bias);
  require_dtype(left.dtype, right);
  const int64_t rows = out.size(0), columns = out.size(1), depth = left.size(1);
  const OwnedPanel biases(1, columns);
  bias ? read_rows(biases, {bias, 0, 0, 1, columns}) : fill(biases.data, biases.stride, 0);
  const bool is_transposed = Factor{right}.is_transposed();
  if (rows <= most_few_rows(left.dtype, is_transposed) && !accumulates &&
      !Factor{left}.is_transposed()) {
    multiply_few_rows(threads, Factor{out}.whole(), Factor{left}.whole(), Factor{right}.whole(),
                      is_transposed, biases.data);
    if (activation != "identity") activation_forward(threads, out, out, {}, {}, 0, activation);
    return;
  }
  const int64_t slabs = ceil_div(depth, kSlabDepth);
  const int64_t slab_depth = round_up(ceil_div(depth, slabs), 2 * kLanes);
  threads = threads_for(threads, rows * columns, rows * columns * ceil_div(depth, 32));
  const Grid grid(threads, rows, columns, slab_depth);
  const Call call{{out},      {left}, {right}, biases.data, accumulates,
                  activation, depth,  slabs,   slab_depth,  grid};
  const int64_t tasks = grid.row_parts * grid.column_parts;
  with_pairs(left.dtype, [&](auto pairs) {
    share_tasks(std::min<int64_t>(threads, tasks), tasks, [&] { return Worker<pairs>(call); });
  });
}

}  // namespace

void product(int threads, Out out, In left, In right, In bias, bool accumulates) {
  run_product(threads, out, left, right, bias, accumulates, "identity");
}

void activated_product(int threads, Out out, In left, In right, In bias,
                       std::string_view activation) {
  run_product(threads, out, left, right, bias, false, activation);
}

}  // namespace tk::TK_ISA
