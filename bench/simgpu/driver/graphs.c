/* Stream capture. A graph keeps its copies, fills and kernels, and queues them at each launch. */
#include "bench/simgpu/driver/launches.h"

typedef enum { COPY, FILL, KERNEL } node_kind;

typedef struct {
    node_kind kind;
    uintptr_t to, from;
    size_t size;
    unsigned char value;
    sim_launch_pointers *launch; /* cut short after its last pointer */
} graph_node;

struct sim_graph {
    bool capturing;
    CUstreamCaptureMode mode;
    cuuint64_t id;
    graph_node *nodes;
    size_t count;
    sim_graph *made_before;
};

static sim_graph *newest;
static _Thread_local CUstreamCaptureMode thread_mode;

bool sim_is_capturing(const sim_graph *graph) { return graph && graph->capturing; }

bool sim_any_capture(void) {
    const sim_graph *graph = newest;
    while (graph && !graph->capturing)
        graph = graph->made_before;
    return graph;
}

bool sim_capture_is_strict(void) {
    for (const sim_graph *graph = newest; graph; graph = graph->made_before)
        if (graph->capturing && graph->mode != CU_STREAM_CAPTURE_MODE_RELAXED)
            return thread_mode != CU_STREAM_CAPTURE_MODE_RELAXED || sim_defect.ignores_relaxed_mode;
    return false;
}

CUresult sim_refuse_if(bool captured, const char *function) {
    return captured ? sim_hazard("%s spoils a stream capture", function) : CUDA_SUCCESS;
}

static void add(sim_graph *graph, graph_node node) {
    graph->nodes = sim_resize(graph->nodes, (graph->count + 1) * sizeof *graph->nodes);
    graph->nodes[graph->count++] = node;
}

void sim_capture_copy(sim_graph *graph, uintptr_t to, uintptr_t from, size_t size) {
    add(graph, (graph_node){.kind = COPY, .to = to, .from = from, .size = size});
}

void sim_capture_fill(sim_graph *graph, uintptr_t to, unsigned char value, size_t size) {
    add(graph, (graph_node){.kind = FILL, .to = to, .size = size, .value = value});
}

void sim_capture_launch(sim_graph *graph, const sim_launch_pointers *launch) {
    size_t size = offsetof(sim_launch_pointers, pointers) + launch->count * sizeof(sim_pointer);
    add(graph, (graph_node){.kind = KERNEL, .launch = memcpy(sim_zeroed(size), launch, size)});
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    if (!hStream || hStream == CU_STREAM_LEGACY)
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    sim_graph *graph = sim_zeroed(sizeof *graph);
    *graph = (sim_graph){
        .capturing = true, .mode = mode, .id = newest ? newest->id + 1 : 1, .made_before = newest};
    *sim_capture_of(hStream) = newest = graph;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    sim_graph *graph = *sim_capture_of(hStream);
    if (!sim_is_capturing(graph))
        return CUDA_ERROR_ILLEGAL_STATE;
    graph->capturing = false;
    *phGraph = (CUgraph)graph;
    return CUDA_SUCCESS;
}

CUresult sim_capture_info(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                          CUgraph *graph_out) {
    SIM_LOCK();
    sim_graph *graph = *sim_capture_of(stream);
    bool capturing = sim_is_capturing(graph);
    *status = capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    if (id && capturing)
        *id = graph->id;
    if (graph_out && capturing)
        *graph_out = (CUgraph)graph;
    return CUDA_SUCCESS;
}

static bool is_known(uintptr_t address) {
    return sim_is_device_address(address) || sim_pinning_of(address, 1) == SIM_PINNED;
}

static CUresult replay_transfer(const graph_node *node, CUstream stream) {
    SIM_LOCK();
    if (node->kind == FILL)
        return sim_fill(node->to, node->value, node->size, stream)
                   ? sim_hazard("a graph fills memory that is gone")
                   : CUDA_SUCCESS;
    if (!is_known(node->to) || !is_known(node->from) ||
        sim_copy(node->to, node->from, node->size, stream, true))
        return sim_hazard("a graph copies memory that is gone");
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
    /* Kernels are checked without the lock. A graph does not change after its capture. */
    { SIM_CALL(SIM_NEEDS_CONTEXT); }
    const sim_graph *graph = (const sim_graph *)hGraphExec;
    for (const graph_node *node = graph->nodes; node < graph->nodes + graph->count; node++)
        SIM_TRY(node->kind == KERNEL ? sim_check_launch(node->launch, sim_current_device(), hStream)
                                     : replay_transfer(node, hStream));
    return sim_launch(hStream);
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus) {
    return sim_capture_info(hStream, captureStatus, NULL, NULL);
}
