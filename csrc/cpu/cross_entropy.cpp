// A thread owns whole rows. With w the class weights, t the target and s the smoothing, class c
// counts in a row's loss with mass w[c] * ((1 - s) * (c == t) + s / classes).
#include <cmath>
#include <string>

#include "kernels.h"
#include "rows.h"
#include "vector_math.h"

namespace tk::TK_ISA {

void cross_entropy(int threads, Out losses, Out grad_logits, In logits, In target, In class_weight,
                   In grad_losses, float label_smoothing, int64_t ignore_index, float softcap) {
  require_dtype(DType::kInt64, target);
  require_dtype(DType::kFloat32, losses, grad_losses);
  const int64_t classes = logits.size(-1), rows = logits.rows();
  const Parameter class_weights(class_weight, 1);
  const auto weight = class_weights.view();
  const float spread = label_smoothing / classes;
  const float spread_mass = spread * reduce_sum(classes, [&](int64_t i, auto part) TK_LAMBDA {
                              return weight.at(i, part);
                            });
  share_tasks(threads_for(threads, rows, rows * classes), rows, [&] {
    return [=, inputs = Rows(logits), grads = Rows(grad_logits), buffer = Buffer(classes),
            capped_buffer = Buffer(softcap > 0 ? classes : 0)](int64_t row) mutable {
      const int64_t label = target.as<int64_t>()[row];
      float *dx = grads.begin_write(row), *powers = buffer;
      if (label == ignore_index) {
        losses.as<float>()[row] = 0;
        if (dx) fill(dx, classes, 0);
        return grads.end_write(row);
      }
      if (label < 0 || label >= classes) {
        throw std::out_of_range("target " + std::to_string(label) + " is out of bounds for " +
                                std::to_string(classes) + " classes");
      }
      const float* x = inputs.read(row);
      if (softcap > 0) {
        float* capped = capped_buffer;
        for_each_vec(classes, [&](int64_t i, auto part) TK_LAMBDA {
          store(capped + i, softcap * tanh(load(x + i, part) * (1 / softcap)), part);
        });
        x = capped;
      }
      const float row_max =
          reduce_max(classes, [&](int64_t i, auto part) TK_LAMBDA { return load(x + i, part); });
      const Prefetch next = inputs.after(row);
      const float row_sum = reduce_sum(classes, [&](int64_t i, auto part) TK_LAMBDA {
        next(i);
        const Vec power = exp(load(x + i, part) - row_max);
        store(powers + i, power);
        return power;
      });
      const float target_mass = (1 - label_smoothing) * weight[label];
      const float mass = target_mass + spread_mass;
      float loss = mass * std::log(row_sum) + target_mass * (row_max - x[label]);
      if (label_smoothing > 0) {
        loss += spread * reduce_sum(classes, [&](int64_t i, auto part) TK_LAMBDA {
                  return (row_max - load(x + i, part)) * weight.at(i, part);
                });
      }
      losses.as<float>()[row] = loss;
      if (!dx) return;

      const float upstream = grad_losses.as<float>()[row];
      const float per_power = upstream * mass / row_sum, per_weight = upstream * spread;
      for_each_vec(classes, [&](int64_t i, auto part) TK_LAMBDA {
        store(dx + i, load(powers + i) * per_power - weight.at(i, part) * per_weight, part);
      });
      dx[label] -= upstream * target_mass;
      if (softcap > 0) {
        for_each_vec(classes, [&](int64_t i, auto part) TK_LAMBDA {
          const Vec ratio = load(x + i, part) * (1 / softcap);
          store(dx + i, load(dx + i, part) * (1.0f - ratio * ratio), part);
        });
      }
      grads.end_write(row);
    };
  });
}

}  // namespace tk::TK_ISA
