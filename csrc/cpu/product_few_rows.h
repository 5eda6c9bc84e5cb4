#pragma once

#include "panels.h"

namespace tk::TK_ISA {

// Up to this many rows, packing the weight would cost more than it saves.
int64_t most_few_rows(DType dtype, bool is_transposed);

// out = input @ weight + bias, or with weight.T if `is_transposed`.
void multiply_few_rows(int threads, const Matrix& out, const Matrix& input, const Matrix& weight,
                       bool is_transposed, const float* bias);

}  // namespace tk::TK_ISA
