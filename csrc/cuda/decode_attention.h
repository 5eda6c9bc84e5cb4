#pragma once

#include <string>

#include "../tensor.h"

namespace tk::cuda {

// `partials` is absent, or float32 (batch, heads, splits, value_dim + 2) to split the keys.
void decode_attention(const Tensor& out, const Tensor& partials, const Decode& call, void* stream);

// Empty if this build has code for the device and the driver can run it.
std::string why_no_decode(int device);

}  // namespace tk::cuda
