/* cuSOLVER's dense routines, as far as PyTorch calls them. Each checks its operands and computes
 * nothing, not even its status. */
#include "bench/simgpu/driver/launches.h"

#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC visibility push(default)

enum { EXECUTION_FAILED = 6, WORKSPACE = 64 << 10 };

/* Answers a question about the workspace, whose size goes where the nth argument points. The
 * routines for 64-bit sizes ask for one on the GPU and one on the host. */
static void report_workspace(va_list arguments, int nth, bool is_64_bit) {
    while (--nth)
        (void)va_arg(arguments, uintptr_t);
    if (is_64_bit) {
        *va_arg(arguments, size_t *) = WORKSPACE;
        *va_arg(arguments, size_t *) = 0;
    } else {
        *va_arg(arguments, int *) = WORKSPACE;
    }
}

#define ROUTINE(name, signature) SIM_ROUTINE(cusolverDn##name, signature, EXECUTION_FAILED)

#define WITH_WORKSPACE(name, signature, nth)                                                       \
    ROUTINE(name, signature)                                                                       \
    int cusolverDn##name##_bufferSize(const sim_handle *handle, ...) {                             \
        va_list arguments;                                                                         \
        va_start(arguments, handle);                                                               \
        report_workspace(arguments, nth, #name[0] == 'X');                                         \
        va_end(arguments);                                                                         \
        return 0;                                                                                  \
    }

/* Some have one name for real matrices and another for complex ones. */
#define ROUTINES(type, orthogonal, symmetric)                                                      \
    WITH_WORKSPACE(type##geqrf, "nnw.wr.w", 5)                                                     \
    WITH_WORKSPACE(type##gesvd, "..nnw.wr.r.r.rw", 3)                                              \
    WITH_WORKSPACE(type##gesvdaStridedBatched, "..nnr..w.r..r..r.w.n", 16)                         \
    WITH_WORKSPACE(type##gesvdj, "..nnw.wr.r.r.w", 12)                                             \
    WITH_WORKSPACE(type##gesvdjBatched, ".nnw.wr.r.r.w.n", 11)                                     \
    WITH_WORKSPACE(type##getrf, "nnw.rww", 5)                                                      \
    WITH_WORKSPACE(type##potrf, ".nw.r.w", 5)                                                      \
    WITH_WORKSPACE(type##sytrf, ".nw.wr.w", 4)                                                     \
    WITH_WORKSPACE(type##orthogonal##gqr, "nn.w.rr.w", 7)                                          \
    WITH_WORKSPACE(type##orthogonal##mqr, "..nn.r.rw.r.w", 11)                                     \
    WITH_WORKSPACE(type##symmetric##evd, "..nw.wr.w", 7)                                           \
    WITH_WORKSPACE(type##symmetric##evj, "..nw.wr.w", 7)                                           \
    WITH_WORKSPACE(type##symmetric##evjBatched, "..nw.wr.w.n", 7)                                  \
    ROUTINE(type##getrs, ".nnr.rw.w")                                                              \
    ROUTINE(type##potrfBatched, ".nr.wn")                                                          \
    ROUTINE(type##potrs, ".nnr.w.w")                                                               \
    ROUTINE(type##potrsBatched, ".nnr.r.wn")

ROUTINES(S, or, sy)
ROUTINES(D, or, sy)
ROUTINES(C, un, he)
ROUTINES(Z, un, he)
WITH_WORKSPACE(Xgeev, "...n.w..w.r..r..b..w", 17)
WITH_WORKSPACE(Xgeqrf, ".nn.w..w.b..w", 10)
WITH_WORKSPACE(Xpotrf, "..n.w..b..w", 8)
WITH_WORKSPACE(XsyevBatched, "...n.w..w.b..wn", 11)
WITH_WORKSPACE(Xsyevd, "...n.w..w.b..w", 11)
WITH_WORKSPACE(Xsytrs, ".nn.r.r.w.b..w", 11)
ROUTINE(Xpotrs, "..nn.r..w.w")

int cusolverDnCreate(sim_handle **handle) {
    *handle = sim_new_handle();
    return 0;
}

int cusolverDnDestroy(sim_handle *handle) {
    free(handle);
    return 0;
}

int cusolverDnSetStream(sim_handle *handle, CUstream stream) {
    handle->stream = stream;
    return 0;
}

MAKES_HANDLE(cusolverDnCreateGesvdjInfo)
MAKES_HANDLE(cusolverDnCreateParams)
MAKES_HANDLE(cusolverDnCreateSyevjInfo)
SUCCEEDS(cusolverDnDestroyGesvdjInfo)
SUCCEEDS(cusolverDnDestroyParams)
SUCCEEDS(cusolverDnDestroySyevjInfo)
SUCCEEDS(cusolverDnXgesvdjSetMaxSweeps)
SUCCEEDS(cusolverDnXgesvdjSetSortEig)
SUCCEEDS(cusolverDnXgesvdjSetTolerance)
SUCCEEDS(cusolverDnXsyevjSetSortEig)

#pragma GCC visibility pop
