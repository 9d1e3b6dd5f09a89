#include "offload/copy/channel.h"

static pw_mutex lock = PW_MUTEX(PW_RANK_CHANNELS);
static pw_channel all[PW_MAX_DEVICES][PW_DIRECTIONS];

/* What a failed attempt made is kept for the next. */
static pageweave_status need_stream(CUstream *stream) {
    return *stream ? PAGEWEAVE_OK : PW_CALL(stream_create, stream, CU_STREAM_NON_BLOCKING);
}

pageweave_status pw_channels_open(int device, pw_channel **channels) {
    PW_REFUSE_IN_CHILD();
    pw_context *context = NULL;
    PW_TRY(pw_context_get(device, &context));
    PW_TRY(pw_context_enter(context));
    pw_lock(&lock);
    pageweave_status status = PAGEWEAVE_OK;
    for (pw_direction each = 0; each < PW_DIRECTIONS && status == PAGEWEAVE_OK; each++) {
        if (!all[device][each].context)
            all[device][each] = (pw_channel){.context = context, .direction = each};
        status = need_stream(&all[device][each].direct);
    }
    pw_unlock(&lock);
    pw_context_leave();
    *channels = all[device];
    return status;
}

void pw_channels_lose_order(pw_channel *channels) {
    channels->order_lost++;
    pw_channels_settle(channels);
}

pageweave_status pw_channels_settle(pw_channel *channels) {
    uint64_t lost = channels->order_lost;
    if (channels->order_restored == lost)
        return PAGEWEAVE_OK;
    if (pw_context_synchronize(channels->context) != PAGEWEAVE_OK)
        return PW_FAIL(PAGEWEAVE_DRIVER_ERROR, "a transfer could not be waited for: %s",
                       pageweave_last_error());
    channels->order_restored = lost;
    return PAGEWEAVE_OK;
}

pageweave_status pw_scope_open(pw_channel *channels, pw_scope *scope) {
    scope->open = false;
    PW_REFUSE_IN_CHILD();
    PW_TRY(pw_channels_settle(channels));
    CUcontext current = NULL;
    pw_driver.context_current(&current);
    bool enters = current != channels->context->handle;
    if (enters)
        PW_TRY(pw_context_enter(channels->context));
    *scope = (pw_scope){true, enters, pw_capture_relax()};
    return PAGEWEAVE_OK;
}

void pw_scope_close(pw_scope scope) {
    if (!scope.open)
        return;
    pw_capture_restore(scope.mode);
    if (scope.has_entered)
        pw_context_leave();
}

/* A worker often waits a whole layer for its event, and should not spin meanwhile. */
static pageweave_status equip(pw_lane *lane) {
    PW_TRY(need_stream(&lane->stream));
    return lane->drained ? PAGEWEAVE_OK
                         : PW_CALL(event_create, &lane->drained,
                                   CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC);
}

pageweave_status pw_channel_add_lanes(pw_channel *channel, size_t count) {
    pageweave_status status = PAGEWEAVE_OK;
    pw_lock(&lock);
    for (size_t i = 0; i < count && status == PAGEWEAVE_OK; i++)
        status = equip(&channel->lanes[i]);
    pw_unlock(&lock);
    return status;
}

pageweave_status pw_channel_copy(const pw_channel *channel, uintptr_t device_address, void *host,
                                 size_t size, CUstream stream) {
    return channel->direction == PW_TO_HOST
               ? PW_CALL(copy_to_host, host, device_address, size, stream)
               : PW_CALL(copy_to_device, device_address, host, size, stream);
}
