/* cuDNN's backend interface, as far as PyTorch's convolutions call it. Each has two engines: the
 * first wants the workspace that the settings give, and the second none. */
#include "bench/simgpu/driver/state.h"

#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC visibility push(default)

enum {
    HEURISTIC_RESULTS = 202,
    CONFIG_WORKSPACE = 303,
    PLAN_CONFIG = 401,
    PLAN_WORKSPACE = 402,
    ENGINES = 2,
};

typedef struct {
    int engine;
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

int cudnnBackendExecute(const void *handle, const descriptor *plan) {
    (void)handle;
    SIM_LOCK();
    sim_count.workspace_convolutions += !plan->engine && sim.workspace;
    return 0;
}

int cudnnGetStream(const void *handle, CUstream *stream) {
    *stream = NULL;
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

MAKES_HANDLE(cudnnCreate)
SUCCEEDS(cudnnDestroy)
SUCCEEDS(cudnnSetStream)
SUCCEEDS(cudnnBackendFinalize)
SUCCEEDS(cudnnBatchNormalizationForwardInference)
SUCCEEDS(cudnnBatchNormalizationForwardTrainingEx)
SUCCEEDS(cudnnBatchNormalizationBackwardEx)

#pragma GCC visibility pop
