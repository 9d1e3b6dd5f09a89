/* Code compiled at run time loads, and launches as a kernel that does nothing. */
#include "bench/simgpu/driver/state.h"

static char placeholder;

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    *module = (CUmodule)&placeholder;
    return image ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    *hfunc = (CUfunction)&placeholder;
    return hmod && name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void **kernelParams,
                        void **extra) {
    (void)sharedMemBytes, (void)kernelParams, (void)extra;
    bool valid = f && gridDimX && gridDimY && gridDimZ && blockDimX && blockDimY && blockDimZ;
    return valid ? sim_launch(hStream) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **kernelParams,
                          void **extra) {
    (void)kernelParams, (void)extra;
    return f ? sim_launch(config->hStream) : CUDA_ERROR_INVALID_VALUE;
}
