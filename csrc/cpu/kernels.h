// The CPU kernels. Every file in this folder is compiled once for each instruction set, into the
// namespace TK_ISA. Arguments are those of `backends/interface.py`, after a thread count.
#pragma once

#include <string_view>

#include "../tensor.h"

namespace tk {

using In = const Tensor&;
using Out = const Output&;

using SoftmaxForward = void(int threads, Out out, In input, In mask, float scale, bool is_causal);
using SoftmaxBackward = void(int threads, Out grad_input, In grad_out, In out, float scale);
using LayerNormForward = void(int threads, Out out, Out total, Out stats, In input, In residual,
                              In weight, In bias, In seed, double dropout_p, float eps, bool rms);
using LayerNormBackward = void(int threads, Out grad_input, Out grad_residual, Out grad_weight,
                               Out grad_bias, In grad_out, In grad_total, In total, In stats,
                               In weight, In seed, double dropout_p, bool rms);
using ActivationForward = void(int threads, Out out, In input, In bias, In seed, double dropout_p,
                               std::string_view activation);
using ActivationBackward = void(int threads, Out grad_input, Out grad_bias, In grad_out, In saved,
                                In bias, In seed, double dropout_p, std::string_view activation);
using GatedActivationForward = void(int threads, Out out, In gate, In up, In seed, double dropout_p,
                                    std::string_view activation);
using GatedActivationBackward = void(int threads, Out grad_gate, Out grad_up, Out out, In grad_out,
                                     In gate, In up, In seed, double dropout_p,
                                     std::string_view activation);
using Rotary = void(int threads, Out out_query, Out out_key, In query, In key, In cos, In sin,
                    bool interleaved, bool transposed);
using AttentionForward = void(int threads, Out out, Out stats, Out weights, const Attention& call);
using AttentionBackward = void(int threads, Out grad_query, Out grad_key, Out grad_value,
                               Out grad_mask, Out grad_sinks, In grad_out, In grad_weights, In out,
                               In stats, In weights, const Attention& call);
using DecodeAttention = void(int threads, Out out, const Decode& call);
using CrossEntropy = void(int threads, Out losses, Out grad_logits, In logits, In target,
                          In class_weight, In grad_losses, float label_smoothing,
                          int64_t ignore_index, float softcap);

using Product = void(int threads, Out out, In left, In right, In bias, bool accumulates);
using ActivatedProduct = void(int threads, Out out, In left, In right, In bias,
                              std::string_view activation);
using Int8Linear = void(int threads, Out out, In input, In codes, In scales, In bias,
                        std::string_view activation);
using SpinArithmetic = void(int threads, Out flops, int64_t rounds, bool bfloat16);

#define TK_CPU_KERNELS(X)                               \
  X(Product, product)                                   \
  X(ActivatedProduct, activated_product)                \
  X(Int8Linear, int8_linear)                            \
  X(SpinArithmetic, spin_arithmetic)                    \
  X(SoftmaxForward, softmax_forward)                    \
  X(SoftmaxBackward, softmax_backward)                  \
  X(LayerNormForward, layer_norm_forward)               \
  X(LayerNormBackward, layer_norm_backward)             \
  X(ActivationForward, activation_forward)              \
  X(ActivationBackward, activation_backward)            \
  X(GatedActivationForward, gated_activation_forward)   \
  X(GatedActivationBackward, gated_activation_backward) \
  X(Rotary, rotary)                                     \
  X(AttentionForward, attention_forward)                \
  X(AttentionBackward, attention_backward)              \
  X(DecodeAttention, decode_attention)                  \
  X(CrossEntropy, cross_entropy)

struct CpuKernels {
#define TK_POINTER(Type, name) Type* name;
  TK_CPU_KERNELS(TK_POINTER)
#undef TK_POINTER
};

#ifdef TK_ISA
namespace TK_ISA {
#define TK_DECLARE(Type, name) Type name;
TK_CPU_KERNELS(TK_DECLARE)
#undef TK_DECLARE
}  // namespace TK_ISA
#endif

}  // namespace tk
