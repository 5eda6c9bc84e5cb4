#pragma once

#include "panels.h"

namespace tk::TK_ISA {

// Up to this many rows, packing the weight would cost more than it saves.
int64_t most_few_rows(DType dtype);

// out = input @ weight.T + bias.
void multiply_few_rows(int threads, const Matrix& out, const Matrix& input, const Matrix& weight,
                       const float* bias);

}  // namespace tk::TK_ISA
