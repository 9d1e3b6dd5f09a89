#include "allocator/base/context.h"

#include <stdlib.h>

bool pw_forked;

static pw_mutex opening = PW_MUTEX(PW_RANK_CONTEXT_START);
static pw_context contexts[PW_MAX_DEVICES];
static atomic_bool is_open[PW_MAX_DEVICES];

static void note_fork(void) { pw_forked = true; }

static void watch_forks(void) { pthread_atfork(NULL, NULL, note_fork); }

static pageweave_status count_devices(int *count) {
    static pthread_once_t watching = PTHREAD_ONCE_INIT;
    pthread_once(&watching, watch_forks);

    pw_lock(&opening);
    pageweave_status status = pw_driver_open();
    pw_unlock(&opening);
    PW_TRY(status);
    PW_TRY(PW_CALL(device_count, count));
    if (*count > PW_MAX_DEVICES)
        *count = PW_MAX_DEVICES;
    return PAGEWEAVE_OK;
}

static pageweave_status open_context(int ordinal) {
    if (is_open[ordinal])
        return PAGEWEAVE_OK;
    pw_context *context = &contexts[ordinal];
    PW_TRY(PW_CALL(device_get, &context->device, ordinal));
    PW_TRY(PW_CALL(context_retain, &context->handle, context->device));
    context->ordinal = ordinal;
    context->events_lock = (pw_mutex)PW_POLLED_MUTEX(PW_RANK_EVENTS);
    is_open[ordinal] = true;
    return PAGEWEAVE_OK;
}

pageweave_status pw_context_get(int ordinal, pw_context **context) {
    if (ordinal < 0 || ordinal >= PW_MAX_DEVICES || !is_open[ordinal]) {
        int count = 0;
        PW_TRY(count_devices(&count));
        if (ordinal < 0 || ordinal >= count)
            return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "there is no GPU %d: %d visible", ordinal,
                           count);
        pw_lock(&opening);
        pageweave_status status = open_context(ordinal);
        pw_unlock(&opening);
        PW_TRY(status);
    }
    *context = &contexts[ordinal];
    return PAGEWEAVE_OK;
}

/* Gives NULL if nothing in the process has started this GPU's context. */
static pageweave_status get_if_active(int ordinal, pw_context **context) {
    int active = is_open[ordinal];
    if (!active) {
        CUdevice device = 0;
        unsigned flags = 0;
        PW_TRY(PW_CALL(device_get, &device, ordinal));
        PW_TRY(PW_CALL(context_state, device, &flags, &active));
    }
    *context = NULL;
    return active ? pw_context_get(ordinal, context) : PAGEWEAVE_OK;
}

pageweave_status pw_context_any(pw_context **context) {
    int count = 0;
    PW_TRY(count_devices(&count));
    for (int ordinal = 0; ordinal < count; ordinal++) {
        PW_TRY(get_if_active(ordinal, context));
        if (*context)
            return PAGEWEAVE_OK;
    }
    return pw_context_get(0, context);
}

PW_OFF_PATH pageweave_status pw_context_enter(const pw_context *context) {
    return PW_CALL(context_push, context->handle);
}

void pw_context_leave(void) {
    CUcontext left = NULL;
    pw_driver.context_pop(&left);
}

pageweave_status pw_context_synchronize(pw_context *context) {
    PW_TRY(pw_context_enter(context));
    uint64_t number = ++context->last_begun;
    PW_ASSERT_UNLOCKED();
    CUresult result = pw_driver.context_synchronize();
    pw_context_leave();
    PW_TRY(pw_driver_check(result, PW_NAME_OF(context_synchronize)));
    uint64_t seen = context->last_finished;
    while (seen < number && !atomic_compare_exchange_weak(&context->last_finished, &seen, number))
        continue;
    return PAGEWEAVE_OK;
}

pageweave_status pw_contexts_synchronize_active(void) {
    int count = 0;
    PW_TRY(count_devices(&count));
    for (int ordinal = 0; ordinal < count; ordinal++) {
        pw_context *context = NULL;
        PW_TRY(get_if_active(ordinal, &context));
        if (context)
            PW_TRY(pw_context_synchronize(context));
    }
    return PAGEWEAVE_OK;
}

CUstreamCaptureMode pw_capture_relax(void) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    pw_driver.swap_capture_mode(&mode);
    return mode;
}

void pw_capture_restore(CUstreamCaptureMode mode) { pw_driver.swap_capture_mode(&mode); }

bool pw_stream_is_capturing(CUstream stream) {
    /* A call that fails leaves this, as on the default stream while a blocking one captures. */
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    pw_driver.stream_capture_status(stream, &capture);
    return capture != CU_STREAM_CAPTURE_STATUS_NONE;
}

uint64_t pw_stream_identity(CUstream stream) {
    unsigned long long id = 0;
    bool known = pw_driver.stream_id && !pw_stream_is_capturing(stream) &&
                 pw_driver.stream_id(stream, &id) == CUDA_SUCCESS;
    return known ? id + 1 : 0;
}

pageweave_status pw_event_take(pw_context *context, pw_event **event) {
    pw_lock(&context->events_lock);
    pw_event *taken = context->spare_events;
    if (taken)
        context->spare_events = taken->next;
    pw_unlock(&context->events_lock);

    if (!taken) {
        taken = malloc(sizeof *taken);
        if (!taken)
            return PW_NO_METADATA();
        pageweave_status status = PW_CALL(event_create, &taken->handle, CU_EVENT_DISABLE_TIMING);
        if (status != PAGEWEAVE_OK) {
            free(taken);
            return status;
        }
    }
    *event = taken;
    return PAGEWEAVE_OK;
}

void pw_event_put(pw_context *context, pw_event *event) {
    pw_lock(&context->events_lock);
    event->next = context->spare_events;
    context->spare_events = event;
    pw_unlock(&context->events_lock);
}

void pw_event_drop(pw_context *context, pw_event **event) {
    if (*event)
        pw_event_put(context, *event);
    *event = NULL;
}
