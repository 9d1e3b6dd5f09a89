/* cuBLAS, as far as PyTorch calls it. Arithmetic succeeds and does nothing.
 * Parameters that are not read are left out, which the calling convention allows. */
#include "bench/simgpu/driver/state.h"

#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC visibility push(default)

/* An assumption: enough that a card filled to the brim cannot start cuBLAS. */
#define BLAS_HANDLE_BYTES (8 * PW_MIB)

enum { BLAS_ALLOC_FAILED = 3 };

#define READS_ZERO(name)                                                                           \
    int name(const void *handle, int *value) {                                                     \
        *value = 0;                                                                                \
        return !handle;                                                                            \
    }

#define BLAS_ROUTINES(type)                                                                        \
    SUCCEEDS(cublas##type##gemm_v2)                                                                \
    SUCCEEDS(cublas##type##gemv_v2)                                                                \
    SUCCEEDS(cublas##type##gemmStridedBatched)

int cublasCreate_v2(void **handle) {
    SIM_LOCK();
    int device = sim_current_device() < 0 ? 0 : sim_current_device();
    if (sim_charge_overhead(device, sim.card.context ? BLAS_HANDLE_BYTES : 0) != CUDA_SUCCESS)
        return BLAS_ALLOC_FAILED;
    *handle = sim_zeroed(1); /* distinct, because PyTorch keys its workspaces by handle */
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

BLAS_ROUTINES(S)
BLAS_ROUTINES(D)
BLAS_ROUTINES(C)
BLAS_ROUTINES(Z)
SUCCEEDS(cublasSdot_v2)
SUCCEEDS(cublasDdot_v2)
SUCCEEDS(cublasDotEx)
SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasSgemmEx)
SUCCEEDS(cublasGemmStridedBatchedEx)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
READS_ZERO(cublasGetMathMode)
READS_ZERO(cublasGetPointerMode_v2)
MAKES_HANDLE(cublasLtCreate)
MAKES_HANDLE(cublasLtMatmulDescCreate)
MAKES_HANDLE(cublasLtMatmulPreferenceCreate)
MAKES_HANDLE(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasLtDestroy)
SUCCEEDS(cublasLtMatmul)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)

#pragma GCC visibility pop
