/* Stream and event handles. */
#include <sched.h>

#include "bench/simgpu/driver/state.h"

struct CUstream_st {
    int device, priority;
    bool non_blocking, destroyed;
    unsigned asked;
    sim_graph *capture;
    sim_lane *lane; /* opened on first use: PyTorch creates many streams that it never uses */
    unsigned long long id;
    struct CUstream_st *made_before, *destroyed_before;
};

struct CUevent_st {
    int device;
    sim_clock clock; /* zero until recorded, so waiting for it is a no-op */
    unsigned asked;
    sim_graph *capture;
};

static struct CUstream_st legacy_streams[SIM_MAX_DEVICES];
static _Thread_local struct CUstream_st thread_streams[SIM_MAX_DEVICES];
/* Destroyed streams are kept, to catch their later use, until a new one takes the handle. */
static CUstream newest_stream, last_destroyed;
static unsigned long long last_id;

static CUresult resolve(CUstream *stream, int device) {
    bool legacy = !*stream || *stream == CU_STREAM_LEGACY;
    if (legacy || *stream == CU_STREAM_PER_THREAD) {
        if (device < 0)
            return CUDA_ERROR_INVALID_CONTEXT;
        *stream = legacy ? &legacy_streams[device] : &thread_streams[device];
        (*stream)->device = device;
    }
    struct CUstream_st *found = *stream;
    if (found->destroyed)
        return sim_hazard("a stream was used after cuStreamDestroy");
    if (!found->lane)
        found->lane = sim_lane_open(found->device, !found->non_blocking, legacy);
    return found->lane ? CUDA_SUCCESS : sim_hazard("too many streams are in use to simulate");
}

CUresult sim_lane_of(CUstream stream, int device, sim_lane **lane) {
    SIM_TRY(resolve(&stream, device));
    *lane = stream->lane;
    return CUDA_SUCCESS;
}

sim_graph **sim_capture_of(CUstream stream) {
    static sim_graph *none;
    return (uintptr_t)stream > (uintptr_t)CU_STREAM_PER_THREAD ? &stream->capture : &none;
}

CUresult cuStreamCreateWithPriority(CUstream *phStream, unsigned flags, int priority) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    CUstream stream = last_destroyed;
    if (stream) {
        last_destroyed = stream->destroyed_before;
    } else {
        stream = sim_zeroed(sizeof *stream);
        stream->made_before = newest_stream;
        newest_stream = stream;
    }
    *stream = (struct CUstream_st){.device = sim_current_device(),
                                   .priority = priority,
                                   .non_blocking = flags & CU_STREAM_NON_BLOCKING,
                                   .id = ++last_id,
                                   .made_before = stream->made_before};
    *phStream = stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags) {
    return cuStreamCreateWithPriority(phStream, Flags, 0);
}

CUresult cuStreamGetPriority(CUstream hStream, int *priority) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    SIM_TRY(resolve(&hStream, sim_current_device()));
    *priority = hStream->priority;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream hStream, unsigned long long *streamId) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    if (sim.driver_version < 12000)
        return CUDA_ERROR_NOT_SUPPORTED;
    SIM_TRY(resolve(&hStream, sim_current_device()));
    *streamId = hStream->id;
    return sim_refuse_if(sim_is_capturing(hStream->capture), __func__);
}

CUresult cuStreamDestroy(CUstream hStream) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    if (!hStream || hStream == CU_STREAM_LEGACY || hStream == CU_STREAM_PER_THREAD)
        return CUDA_ERROR_INVALID_HANDLE;
    SIM_TRY(resolve(&hStream, -1));
    sim_lane_close(hStream->lane);
    hStream->destroyed = true;
    hStream->destroyed_before = last_destroyed;
    last_destroyed = hStream;
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream hStream) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    SIM_TRY(resolve(&hStream, sim_current_device()));
    SIM_TRY(sim_refuse_if(sim_is_capturing(hStream->capture), __func__));
    return sim_poll(sim_lane_clock(hStream->lane), &hStream->asked);
}

CUresult cuStreamSynchronize(CUstream hStream) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    SIM_TRY(resolve(&hStream, sim_current_device()));
    SIM_TRY(sim_refuse_if(sim_is_capturing(hStream->capture), __func__));
    sim_count.host_waits++;
    sim_lane_advance(hStream->lane);
    sim_finish(sim_lane_clock(hStream->lane));
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    if (Flags || !hEvent)
        return CUDA_ERROR_INVALID_VALUE;
    SIM_TRY(resolve(&hStream, sim_current_device()));
    if (sim_is_capturing(hEvent->capture))
        hStream->capture = hEvent->capture;
    if (!sim_defect.ignores_waits)
        sim_lane_wait(hStream->lane, &hEvent->clock);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    (void)Flags;
    *phEvent = sim_zeroed(sizeof **phEvent);
    (*phEvent)->device = sim_current_device();
    sim_level_add(&sim_count.events, 1);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) {
    SIM_CALL(SIM_NEEDS_INIT);
    free(hEvent);
    sim_level_add(&sim_count.events, -1);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    SIM_TRY(resolve(&hStream, sim_current_device()));
    if (hStream->device != hEvent->device)
        return CUDA_ERROR_INVALID_HANDLE;
    sim_lane_advance(hStream->lane);
    hEvent->clock = *sim_lane_clock(hStream->lane);
    hEvent->asked = 0;
    hEvent->capture = sim_is_capturing(hStream->capture) ? hStream->capture : NULL;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent hEvent) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    SIM_TRY(sim_refuse_if(sim_is_capturing(hEvent->capture), __func__));
    SIM_UNSAFE_IN_CAPTURE();
    return sim_poll(&hEvent->clock, &hEvent->asked);
}

CUresult cuEventSynchronize(CUevent hEvent) {
    /* As on a GPU, other threads run meanwhile. Each would otherwise book the link for all of its
     * copies before the next had asked. */
    sched_yield();
    SIM_CALL(SIM_NEEDS_CONTEXT);
    SIM_TRY(sim_refuse_if(sim_is_capturing(hEvent->capture), __func__));
    SIM_UNSAFE_IN_CAPTURE();
    sim_count.host_waits++;
    sim_finish(&hEvent->clock);
    return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *pMilliseconds, CUevent hStart, CUevent hEnd) {
    SIM_CALL(SIM_NEEDS_CONTEXT);
    *pMilliseconds = (float)((hEnd->clock.ends - hStart->clock.ends) * 1e3);
    return sim_poll(&hEnd->clock, &hEnd->asked);
}
