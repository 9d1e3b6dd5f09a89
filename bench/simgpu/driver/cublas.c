/* cuBLAS, as far as PyTorch calls it. Arithmetic checks its operands and computes nothing.
 * Parameters that are not read are left out, which the calling convention allows. */
#include "bench/simgpu/driver/launches.h"

#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC visibility push(default)

/* An assumption: enough that a GPU filled to the brim cannot start cuBLAS. */
#define BLAS_HANDLE_BYTES (8 * PW_MIB)

enum { BLAS_ALLOC_FAILED = 3, BLAS_EXECUTION_FAILED = 13 };

/* The attributes of a product that are pointers: the bias, an extra result and the scales. */
static const int pointer_attributes[] = {8, 11, 17, 18, 19, 20, 21};

enum { POINTER_ATTRIBUTES = sizeof pointer_attributes / sizeof *pointer_attributes };

typedef struct {
    uintptr_t pointers[POINTER_ATTRIBUTES];
} product;

#define ROUTINE(name, signature) SIM_ROUTINE(cublas##name, signature, BLAS_EXECUTION_FAILED)

#define BLAS_ROUTINES(type)                                                                        \
    ROUTINE(type##gemm_v2, "..nnnsr.r.sw")                                                         \
    ROUTINE(type##gemv_v2, ".nnsr.r.sw")                                                           \
    ROUTINE(type##gemmStridedBatched, "..nnnsr..r..sw..n")                                         \
    ROUTINE(type##trsm_v2, "....nnsr.w")                                                           \
    ROUTINE(type##trsmBatched, "....nnsr.r.n")                                                     \
    ROUTINE(type##gelsBatched, ".nnnr.r..wn")                                                      \
    ROUTINE(type##geqrfBatched, "nnr.r.n")                                                         \
    ROUTINE(type##getrfBatched, "nr.wwn")                                                          \
    ROUTINE(type##getrsBatched, ".nnr.rr..n")

int cublasCreate_v2(sim_handle **handle) {
    SIM_LOCK();
    int device = sim_current_device() < 0 ? 0 : sim_current_device();
    if (sim_charge_overhead(device, sim.card.context ? BLAS_HANDLE_BYTES : 0) != CUDA_SUCCESS)
        return BLAS_ALLOC_FAILED;
    *handle = sim_new_handle();
    return 0;
}

int cublasDestroy_v2(void *handle) {
    free(handle);
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *results,
                                   int *found) {
    (void)handle, (void)operation, (void)a, (void)b, (void)c, (void)d, (void)preference;
    (void)results;
    *found = wanted > 0;
    return 0;
}

/* As in cuBLAS, this also drops the workspace. */
int cublasSetStream_v2(sim_handle *handle, CUstream stream) {
    handle->stream = stream;
    handle->workspace = 0;
    return 0;
}

int cublasSetWorkspace_v2(sim_handle *handle, uintptr_t workspace, size_t size) {
    handle->workspace = size ? workspace : 0;
    return 0;
}

int cublasSetPointerMode_v2(sim_handle *handle, int mode) {
    handle->has_scalars_on_device = mode;
    return 0;
}

int cublasGetPointerMode_v2(const sim_handle *handle, int *mode) {
    *mode = handle->has_scalars_on_device;
    return 0;
}

int cublasGetMathMode(const sim_handle *handle, int *mode) {
    *mode = 0;
    return !handle;
}

int cublasLtMatmulDescCreate(product **made) {
    *made = sim_zeroed(sizeof **made);
    return 0;
}

int cublasLtMatmulDescDestroy(product *gone) {
    free(gone);
    return 0;
}

int cublasLtMatmulDescSetAttribute(product *owner, int attribute, const void *value, size_t size) {
    for (size_t i = 0; i < POINTER_ATTRIBUTES; i++)
        if (attribute == pointer_attributes[i] && size == sizeof(uintptr_t))
            memcpy(&owner->pointers[i], value, size);
    return 0;
}

int cublasLtMatmul(void *handle, const product *operation, void *alpha, uintptr_t a, void *a_layout,
                   uintptr_t b, void *b_layout, void *beta, uintptr_t c, void *c_layout,
                   uintptr_t d, void *d_layout, void *algorithm, uintptr_t workspace,
                   size_t workspace_size, CUstream stream) {
    (void)handle, (void)alpha, (void)beta, (void)algorithm;
    (void)a_layout, (void)b_layout, (void)c_layout, (void)d_layout;
    if (!sim.checks_launches)
        return 0;
    sim_launch_pointers launch;
    sim_start_pointers(&launch, __func__);
    const uintptr_t operands[] = {a, b, c, workspace_size ? workspace : 0};
    for (size_t i = 0; i < sizeof operands / sizeof *operands; i++)
        sim_add_pointer(&launch, operands[i], SIM_READ);
    for (size_t i = 0; i < POINTER_ATTRIBUTES; i++)
        sim_add_pointer(&launch, operation->pointers[i], SIM_READ);
    sim_add_pointer(&launch, d, SIM_WRITTEN);
    return sim_check_launch(&launch, sim_device_in_use(), stream) ? BLAS_EXECUTION_FAILED : 0;
}

BLAS_ROUTINES(S)
BLAS_ROUTINES(D)
BLAS_ROUTINES(C)
BLAS_ROUTINES(Z)
ROUTINE(Sdot_v2, "nr.r.s")
ROUTINE(Ddot_v2, "nr.r.s")
ROUTINE(Cdotc_v2, "nr.r.s")
ROUTINE(Cdotu_v2, "nr.r.s")
ROUTINE(Zdotc_v2, "nr.r.s")
ROUTINE(Zdotu_v2, "nr.r.s")
ROUTINE(DotEx, "nr..r..s")
ROUTINE(GemmEx, "..nnnsr..r..sw")
ROUTINE(SgemmEx, "..nnnsr..r..sw")
ROUTINE(GemmStridedBatchedEx, "..nnnsr...r...sw...n")
SUCCEEDS(cublasSetMathMode)
MAKES_HANDLE(cublasLtCreate)
MAKES_HANDLE(cublasLtMatmulPreferenceCreate)
MAKES_HANDLE(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasLtDestroy)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)

#pragma GCC visibility pop
