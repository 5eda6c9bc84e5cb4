// A stand-in for the CUDA driver, which hands each binary and each launch to `cuda_driver.py`.
#include <cuda.h>

#include <cstdint>

extern "C" {

uintptr_t (*on_load)(const void* image);
void (*on_launch)(CUfunction function, const unsigned* shape, CUstream stream, void** parameters);

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = reinterpret_cast<CUmodule>(on_load(image));
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void**) {
  const unsigned shape[] = {config->gridDimX,       config->gridDimY,  config->gridDimZ,
                            config->blockDimX,      config->blockDimY, config->blockDimZ,
                            config->sharedMemBytes, config->numAttrs};
  on_launch(function, shape, config->hStream, parameters);
  return CUDA_SUCCESS;
}

// Under unified addressing, a pointer is its own device pointer.
CUresult cuPointerGetAttribute(void* data, CUpointer_attribute, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr*>(data) = pointer;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

// Of the device's attributes, a launch depends only on its shared memory, which is an H100's.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) {
  *value = 232448;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(1);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

// Triton's modules name these, but no launch should need them.
constexpr CUresult kUnused = CUDA_ERROR_NOT_SUPPORTED;
CUresult cuInit(unsigned) { return kUnused; }
CUresult cuDriverGetVersion(int*) { return kUnused; }
CUresult cuDeviceGetCount(int*) { return kUnused; }
CUresult cuDevicePrimaryCtxRetain(CUcontext*, CUdevice) { return kUnused; }
CUresult cuCtxSetCurrent(CUcontext) { return kUnused; }
CUresult cuCtxGetDevice(CUdevice*) { return kUnused; }
CUresult cuCtxGetLimit(size_t*, CUlimit) { return kUnused; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return kUnused; }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus*) { return kUnused; }

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the stand-in for the CUDA driver lacks this call";
  return CUDA_SUCCESS;
}
}
