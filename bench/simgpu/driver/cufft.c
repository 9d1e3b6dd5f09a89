/* cuFFT, as far as PyTorch calls it. A transform checks its operands and computes nothing. */
#include "bench/simgpu/driver/launches.h"

#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC visibility push(default)

enum { EXECUTION_FAILED = 6, WORKSPACE = 64 << 10 };

/* A plan is an int. PyTorch sets its stream and workspace before each transform, on the same
 * thread, so they need not be kept for each plan. */
static _Thread_local CUstream next_stream;
static _Thread_local uintptr_t next_workspace;

int cufftCreate(int *plan) {
    *plan = 1;
    return 0;
}

int cufftXtMakePlanMany(int plan, int rank, void *sizes, void *input_sizes, int64_t input_stride,
                        int64_t input_distance, int input_type, void *output_sizes,
                        int64_t output_stride, int64_t output_distance, int output_type,
                        int64_t batch, size_t *workspace_size) {
    (void)rank, (void)sizes, (void)batch;
    (void)input_sizes, (void)input_stride, (void)input_distance, (void)input_type;
    (void)output_sizes, (void)output_stride, (void)output_distance, (void)output_type;
    *workspace_size = WORKSPACE;
    return !plan;
}

int cufftSetStream(int plan, CUstream stream) {
    next_stream = stream;
    return !plan;
}

int cufftSetWorkArea(int plan, uintptr_t workspace) {
    next_workspace = workspace;
    return !plan;
}

int cufftXtExec(int plan, uintptr_t input, uintptr_t output) {
    if (!sim.checks_launches)
        return !plan;
    sim_launch_pointers launch;
    sim_start_pointers(&launch, __func__);
    sim_add_pointer(&launch, input, SIM_READ);
    sim_add_pointer(&launch, next_workspace, SIM_READ);
    sim_add_pointer(&launch, output, SIM_WRITTEN);
    return sim_check_launch(&launch, sim_device_in_use(), next_stream) ? EXECUTION_FAILED : 0;
}

SUCCEEDS(cufftDestroy)
SUCCEEDS(cufftSetAutoAllocation)

#pragma GCC visibility pop
