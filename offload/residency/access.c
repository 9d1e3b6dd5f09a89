#include "offload/residency/access.h"

#include "allocator/migration.h"
#include "offload/residency/actions.h"
#include "offload/residency/escape.h"
#include "offload/residency/usage.h"

void pw_begin_operator(pageweave_manager *manager, uint64_t site) {
    pw_lock(&manager->lock);
    manager->queues.round++;
    pw_history_begin_operator(&manager->history, site);
    pw_follow_history(manager);
    if (manager->history.now >= manager->review.next)
        manager->review.is_due = true;
    pw_unlock(&manager->lock);
}

static pageweave_status make_ready(pageweave_buffer *buffer, const void *in_home, CUstream stream,
                                   unsigned flags) {
    if (in_home)
        PW_TRY(pw_block_touch(in_home));
    if (!(flags & (PAGEWEAVE_ESCAPES | PAGEWEAVE_WIRES)))
        return pw_acquire(buffer, stream, flags);
    PW_TRY(pw_acquire(buffer, stream, flags | PAGEWEAVE_WRITES));
    return pw_escape(buffer, flags);
}

pageweave_status pw_access(pageweave_buffer *buffer, uint64_t site, CUstream stream,
                           unsigned flags) {
    pageweave_manager *manager = buffer->manager;
    /* A fetch must not become part of the graph. */
    if (pw_stream_is_capturing(stream)) {
        stream = manager->channels[PW_TO_DEVICE].direct;
        flags |= PAGEWEAVE_ESCAPES | PAGEWEAVE_CAPTURING | PAGEWEAVE_PERMANENT_STREAM;
    }
    /* From the first lease on, no eviction is under way and none begins. */
    pw_lease(buffer);
    bool is_new = !buffer->entry.announced;
    if (is_new && buffer->entry.next_use) {
        pw_return(buffer);
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "a buffer that has been saved cannot be paged");
    }
    const void *in_home =
        buffer->may_have_home ? manager->owner.locate(buffer->storage, false) : NULL;
    pw_lock(&manager->lock);
    buffer->entry.users++;
    if (flags & PAGEWEAVE_WRITES)
        buffer->entry.copy.changed = manager->history.now;
    if (is_new || !(flags & PAGEWEAVE_IN_PASSING))
        pw_note_use(buffer, site);
    pw_unlock(&manager->lock);
    pw_return(buffer);

    pageweave_status status = make_ready(buffer, in_home, stream, flags);
    /* The owner may have handed out a new buffer's address already. */
    if (status != PAGEWEAVE_OK && is_new)
        pw_wire(buffer);
    if (status != PAGEWEAVE_OK)
        pw_buffer_end_use(buffer);
    return status;
}
