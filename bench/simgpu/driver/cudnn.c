/* cuDNN's backend interface, as far as PyTorch's convolutions call it. Each has two engines: the
 * first wants the workspace that the settings give, and the second none. */
#include "bench/simgpu/driver/launches.h"

#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC visibility push(default)

enum {
    HEURISTIC_RESULTS = 202,
    CONFIG_WORKSPACE = 303,
    PLAN_CONFIG = 401,
    PLAN_WORKSPACE = 402,
    PACK_POINTERS = 1001,
    PACK_WORKSPACE = 1003,
    ENGINES = 2,
    MOST_OPERANDS = 16,
    EXECUTION_FAILED = 5000,
};

typedef struct {
    int engine;
    uintptr_t operands[MOST_OPERANDS], workspace; /* of a variant pack */
} descriptor;

int cudnnBackendCreateDescriptor(int type, descriptor **made) {
    (void)type;
    *made = sim_zeroed(sizeof **made);
    return 0;
}

int cudnnBackendDestroyDescriptor(descriptor *gone) {
    free(gone);
    return 0;
}

int cudnnBackendSetAttribute(descriptor *owner, int name, int type, int64_t count,
                             descriptor *const *values) {
    (void)type;
    if (name == PLAN_CONFIG && count)
        owner->engine = values[0]->engine;
    for (int64_t i = 0; name == PACK_POINTERS && i < count && i < MOST_OPERANDS; i++)
        owner->operands[i] = (uintptr_t)values[i];
    if (name == PACK_WORKSPACE && count)
        owner->workspace = (uintptr_t)values[0];
    return 0;
}

int cudnnBackendGetAttribute(const descriptor *owner, int name, int type, int64_t wanted,
                             int64_t *count, void *values) {
    (void)type;
    SIM_LOCK();
    int64_t results = wanted && wanted < ENGINES ? wanted : ENGINES;
    if (count)
        *count = name == HEURISTIC_RESULTS ? results : 0;
    if (name == HEURISTIC_RESULTS)
        for (int engine = 0; engine < wanted && engine < ENGINES; engine++)
            ((descriptor **)values)[engine]->engine = engine;
    if (name == PLAN_WORKSPACE || name == CONFIG_WORKSPACE)
        *(size_t *)values = owner->engine ? 0 : sim.workspace;
    return 0;
}

static bool note_workspace(const descriptor *plan) {
    SIM_LOCK();
    bool has_workspace = !plan->engine && sim.workspace;
    sim_count.workspace_convolutions += has_workspace;
    return has_workspace;
}

int cudnnBackendExecute(const sim_handle *handle, const descriptor *plan, const descriptor *pack) {
    bool has_workspace = note_workspace(plan);
    if (!sim.checks_launches)
        return 0;
    sim_launch_pointers launch;
    sim_start_pointers(&launch, __func__);
    for (size_t i = 0; i < MOST_OPERANDS; i++)
        sim_add_pointer(&launch, pack->operands[i], SIM_READ);
    sim_add_pointer(&launch, has_workspace ? pack->workspace : 0, SIM_READ);
    return sim_check_launch(&launch, handle->device, handle->stream) ? EXECUTION_FAILED : 0;
}

int cudnnCreate(sim_handle **handle) {
    *handle = sim_new_handle();
    return 0;
}

int cudnnDestroy(sim_handle *handle) {
    free(handle);
    return 0;
}

int cudnnSetStream(sim_handle *handle, CUstream stream) {
    handle->stream = stream;
    return 0;
}

int cudnnGetStream(const sim_handle *handle, CUstream *stream) {
    *stream = handle ? handle->stream : NULL;
    return !handle;
}

/* Batch normalisation needs no workspace. */
int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void *a, int b, int c, void *d,
                                                             void *e, void *f, void *g, void *h,
                                                             size_t *size) {
    (void)a, (void)b, (void)c, (void)d, (void)e, (void)f, (void)g, (void)h;
    *size = 0;
    return 0;
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void *a, int b, int c, void *d, void *e,
                                                         size_t *size) {
    (void)a, (void)b, (void)c, (void)d, (void)e;
    *size = 0;
    return 0;
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void *a, int b, int c, void *d, void *e,
                                                      void *f, void *g, void *h, void *i, void *j,
                                                      size_t *size) {
    (void)a, (void)b, (void)c, (void)d, (void)e, (void)f, (void)g, (void)h, (void)i, (void)j;
    *size = 0;
    return 0;
}

SUCCEEDS(cudnnBackendFinalize)
SIM_ROUTINE(cudnnBatchNormalizationForwardInference, "....r.w.rrrr", EXECUTION_FAILED)
SIM_ROUTINE(cudnnBatchNormalizationForwardTrainingEx, ".....r.r.w.rrrrww.bb", EXECUTION_FAILED)
SIM_ROUTINE(cudnnBatchNormalizationBackwardEx, ".......r.r.r.w.w.rrwwrr.bb", EXECUTION_FAILED)

#pragma GCC visibility pop
