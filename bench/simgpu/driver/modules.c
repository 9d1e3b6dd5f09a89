/* Code compiled at run time loads, and launches as a kernel that does nothing. */
#include <stdio.h>

#include "bench/simgpu/driver/launches.h"

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    *module = image ? sim_load_module(image) : NULL;
    return image ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* Inductor's own launcher loads its kernels from files. */
CUresult cuModuleLoad(CUmodule *module, const char *fname) {
    FILE *file = fname ? fopen(fname, "rbe") : NULL;
    if (!file)
        return CUDA_ERROR_FILE_NOT_FOUND;
    long end = fseek(file, 0, SEEK_END) ? 0 : ftell(file);
    size_t size = end > 0 && !fseek(file, 0, SEEK_SET) ? (size_t)end : 0;
    char *image = sim_zeroed(size + 1);
    bool is_read = size && fread(image, 1, size, file) == size;
    fclose(file);
    CUresult result = is_read ? cuModuleLoadData(module, image) : CUDA_ERROR_INVALID_IMAGE;
    free(image);
    return result;
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    *hfunc = hmod && name ? sim_function_named(hmod, name) : NULL;
    return *hfunc ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void **kernelParams,
                        void **extra) {
    (void)sharedMemBytes;
    bool valid = f && gridDimX && gridDimY && gridDimZ && blockDimX && blockDimY && blockDimZ;
    sim_arguments given = {kernelParams, extra, {gridDimX, gridDimY}};
    return valid ? sim_launch_kernel(f, hStream, given) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **kernelParams,
                          void **extra) {
    sim_arguments given = {kernelParams, extra, {config->gridDimX, config->gridDimY}};
    return f ? sim_launch_kernel(f, config->hStream, given) : CUDA_ERROR_INVALID_VALUE;
}

/* The rest is what Triton's launcher links to. */

CUresult cuFuncGetAttribute(int *pi, CUfunction_attribute attrib, CUfunction hfunc) {
    *pi = attrib == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return hfunc ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuFuncSetAttribute(CUfunction hfunc, CUfunction_attribute attrib, int value) {
    (void)attrib, (void)value;
    return hfunc ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuFuncSetCacheConfig(CUfunction hfunc, CUfunc_cache config) {
    (void)config;
    return hfunc ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuModuleUnload(CUmodule hmod) { return hmod ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE; }

CUresult cuCtxGetLimit(size_t *pvalue, CUlimit limit) {
    (void)limit;
    *pvalue = 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
    (void)limit, (void)value;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr) {
    SIM_CALL(SIM_NEEDS_INIT);
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
        return CUDA_ERROR_NOT_SUPPORTED;
    *(CUdeviceptr *)data = ptr;
    return sim_is_device_address(ptr) || sim_pinning_of(ptr, 1) == SIM_PINNED
               ? CUDA_SUCCESS
               : CUDA_ERROR_INVALID_VALUE;
}
