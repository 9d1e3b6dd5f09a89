/* A request for device memory, and what happens when the card cannot serve it. */
#include <stdio.h>

#include "allocator/blocks.h"
#include "allocator/device.h"
#include "offload/summary.h"

typedef struct {
    size_t total, driver_free, limit, held, allocated;
} card_state;

static card_state look_at(int ordinal) {
    card_state card = {0};
    pw_context *context = NULL;
    if (pw_context_get(ordinal, &context) == PAGEWEAVE_OK &&
        pw_context_enter(context) == PAGEWEAVE_OK) {
        pw_driver.memory_info(&card.driver_free, &card.total);
        pw_context_leave();
    }
    card.limit = card.total;
    pw_device *device = pw_device_peek(ordinal);
    if (device) {
        pthread_mutex_lock(&device->lock);
        card.total = device->total;
        card.limit = device->limit;
        card.held = pw_held(device);
        card.allocated = (size_t)device->stats.allocated_bytes[PAGEWEAVE_ALL].current;
        pthread_mutex_unlock(&device->lock);
    }
    return card;
}

/* Starts with PyTorch's words, which callers match on. */
static pageweave_status explain_exhaustion(size_t size, int ordinal) {
    card_state card = look_at(ordinal);
    size_t outside = pw_excess(card.total, card.driver_free + card.held);
    size_t within_limit = pw_excess(card.limit, card.held);
    char cause[256];
    if (card.total && size > card.total)
        snprintf(cause, sizeof cause, "This one request is larger than the whole card.");
    else if (within_limit < card.driver_free)
        snprintf(cause, sizeof cause,
                 "The limit of %s, from device_limit or the memory fraction, ran out first.",
                 PW_SIZE(card.limit));
    else if (size <= card.driver_free)
        snprintf(cause, sizeof cause, "The driver would not provide or map more pages.");
    else
        snprintf(cause, sizeof cause, "The request is %s more than is free.",
                 PW_SIZE(size - card.driver_free));
    return PW_FAIL(PAGEWEAVE_OUT_OF_DEVICE_MEMORY,
                   "CUDA out of memory. Tried to allocate %s. GPU %d has a total capacity of %s of "
                   "which %s is free. pageweave holds %s, of which %s is allocated; %s is in use "
                   "by CUDA itself, other libraries or other processes. %s",
                   PW_SIZE(size), ordinal, PW_SIZE(card.total), PW_SIZE(card.driver_free),
                   PW_SIZE(card.held), PW_SIZE(card.allocated), PW_SIZE(outside), cause);
}

pageweave_status pageweave_allocate(void **pointer, size_t size, int device,
                                    pageweave_stream stream, unsigned flags) {
    *pointer = NULL;
    if (!size)
        return PAGEWEAVE_OK;
    pw_device *target = NULL;
    pageweave_status status = pw_device_get(device, &target);
    if (status == PAGEWEAVE_OK) {
        if (target->options->verbose)
            pw_summarize_at_exit();
        status =
            pw_block_allocate(target, size, stream, flags & PAGEWEAVE_PERMANENT_STREAM, pointer);
    }
    return status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY ? explain_exhaustion(size, device) : status;
}

void *pageweave_malloc(size_t size, int device, pageweave_stream stream) {
    void *pointer = NULL;
    pageweave_status status = pageweave_allocate(&pointer, size, device, stream, 0);
    /* NULL is read as exhaustion, so any other cause has to be spoken. */
    if (status != PAGEWEAVE_OK && status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
        pw_say("%s", pageweave_last_error());
    return pointer;
}
