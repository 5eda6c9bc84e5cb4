#include "kernels.h"

namespace tk::TK_ISA {

#define TK_ADDRESS(Type, name) &name,
extern const CpuKernels kKernels = {TK_CPU_KERNELS(TK_ADDRESS)};

}  // namespace tk::TK_ISA
