// Stands in for the driver library. To build a kernel for an absent GPU, cuDNN compiles it and then
// asks the driver only to load it, but it looks up all of these.

#include <cstdlib>

// NOLINTBEGIN(readability-identifier-naming)
#define SUCCEEDS(name) \
  extern "C" int name() { return 0; }
#define GIVES_A_HANDLE(name)                    \
  extern "C" int name(void** handle) {          \
    *handle = reinterpret_cast<void*>(&(name)); \
    return 0;                                   \
  }
#define FINDS_NO_DEVICE(name) \
  extern "C" int name() { return 100; }
#define NEVER_CALLED(name) \
  extern "C" int name() { std::abort(); }

extern "C" int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}

extern "C" int cuDeviceGetCount(int* count) {
  *count = 1;
  return 0;
}

extern "C" int cuGetErrorString(int /*error*/, const char** text) {
  *text = "";
  return 0;
}

// NVRTC then does without its cache.
FINDS_NO_DEVICE(cuInit)
FINDS_NO_DEVICE(cuGetExportTable)

GIVES_A_HANDLE(cuLibraryLoadData)
GIVES_A_HANDLE(cuLibraryGetKernel)
GIVES_A_HANDLE(cuModuleLoadData)
GIVES_A_HANDLE(cuModuleGetFunction)
SUCCEEDS(cuLibraryUnload)
SUCCEEDS(cuKernelSetAttribute)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuFuncSetAttribute)

NEVER_CALLED(cuLinkCreate_v2)
NEVER_CALLED(cuLinkAddData_v2)
NEVER_CALLED(cuLinkComplete)
NEVER_CALLED(cuLinkDestroy)
NEVER_CALLED(cuFuncGetAttribute)
NEVER_CALLED(cuLaunchKernel)
NEVER_CALLED(cuGetErrorName)
NEVER_CALLED(cuModuleLoadFatBinary)
NEVER_CALLED(cuModuleLoadDataEx)
NEVER_CALLED(cuLinkAddFile_v2)
NEVER_CALLED(cuCtxPushCurrent)
NEVER_CALLED(cuCtxPopCurrent)
NEVER_CALLED(cuCtxGetDevice)
NEVER_CALLED(cuCtxGetLimit)
NEVER_CALLED(cuDevicePrimaryCtxRetain)
NEVER_CALLED(cuDevicePrimaryCtxRelease)
NEVER_CALLED(cuDevicePrimaryCtxReset)
NEVER_CALLED(cuDeviceGet)
NEVER_CALLED(cuDeviceGetAttribute)
NEVER_CALLED(cuStreamSynchronize)
NEVER_CALLED(cuOccupancyMaxActiveBlocksPerMultiprocessor)
NEVER_CALLED(cuTensorMapEncodeTiled)
NEVER_CALLED(cuLaunchKernelEx)
NEVER_CALLED(cuMemcpyDtoH_v2)
NEVER_CALLED(cuModuleGetGlobal_v2)
NEVER_CALLED(cuCtxGetCurrent)
NEVER_CALLED(cuStreamGetCtx)
NEVER_CALLED(cuLinkCreate)
NEVER_CALLED(cuLinkAddData)
NEVER_CALLED(cuLaunchCooperativeKernel)
NEVER_CALLED(cuLibraryLoadFromFile)
NEVER_CALLED(cuKernelGetAttribute)
NEVER_CALLED(cuOccupancyMaxPotentialClusterSize)
// NOLINTEND(readability-identifier-naming)
