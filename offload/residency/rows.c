#include "offload/residency/rows.h"

#include "allocator/base/options.h"
#include "allocator/blocks.h"
#include "offload/residency/access.h"
#include "offload/residency/actions.h"
#include "offload/residency/part_room.h"
#include "offload/residency/parts.h"
#include "offload/residency/usage.h"

static bool lies_in(pw_stretch inner, pw_stretch outer) {
    return inner.start >= outer.start && inner.size <= outer.size &&
           inner.start - outer.start <= outer.size - inner.size;
}

static pw_stretch row_of(pageweave_rows rows, size_t index) {
    return (pw_stretch){rows.offsets[index], rows.size};
}

static pageweave_status check(const pageweave_buffer *buffer, pw_stretch shown, pageweave_rows rows,
                              CUstream stream) {
    bool are_inside = rows.offsets && rows.count && rows.size &&
                      lies_in(shown, (pw_stretch){0, buffer->entry.size});
    for (size_t i = 0; are_inside && i < rows.count; i++)
        are_inside = lies_in(row_of(rows, i), shown);
    if (!are_inside)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "there are no rows, or one is out of bounds");
    return pw_stream_is_capturing(stream)
               ? PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "a graph needs the whole of a buffer")
               : PAGEWEAVE_OK;
}

/* It holds the lease only if it succeeds. */
static pageweave_status lease_evicted(pageweave_buffer *buffer) {
    pw_release_abandoned(buffer);
    pw_lease(buffer);
    pageweave_status status =
        buffer->entry.state == PW_EVICTED && buffer->entry.announced
            ? pw_write_unwritten(buffer)
            : PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "this buffer is not paged out");
    if (status != PAGEWEAVE_OK)
        pw_return(buffer);
    return status;
}

/* After a failure, a transfer may still be writing to it. */
static void abandon(pageweave_buffer *buffer, void *_Atomic *place, void *block) {
    if (block)
        *place = block;
    pw_release_abandoned(buffer);
}

/* Sets `part` to one that is in use, or to NULL if there is no room for it. */
static pageweave_status need_part(pageweave_buffer *buffer, pw_stretch bytes, size_t temporary,
                                  CUstream stream, pw_part **part) {
    pageweave_manager *manager = buffer->manager;
    PW_TRY(pw_part_use(buffer, bytes, stream, part));
    if (*part)
        return PAGEWEAVE_OK;
    void *block = pw_room_for_part(manager, pw_block_size_for(bytes), temporary, stream);
    if (!block &&
        (temporary || !(block = pw_room_at_any_cost(manager, pw_block_size_for(bytes), stream))))
        return PAGEWEAVE_OK;
    pageweave_status status = lease_evicted(buffer);
    if (status == PAGEWEAVE_OK) {
        status = pw_part_add(buffer, bytes, block, stream, part);
        pw_return(buffer);
    }
    if (status != PAGEWEAVE_OK)
        abandon(buffer, &buffer->abandoned_part, block);
    return status;
}

/* Copies a large row to its offset from `origin`, in a block of `temporary` bytes. */
static pageweave_status copy_row(pageweave_buffer *buffer, pw_stretch row, uintptr_t origin,
                                 size_t temporary, CUstream stream) {
    pw_part *part = NULL;
    pageweave_status status = need_part(buffer, row, temporary, stream, &part);
    if (part) {
        if (status == PAGEWEAVE_OK)
            status = PW_CALL(copy_on_device, origin + row.start,
                             pw_origin_of(part->block, part->bytes) + row.start, row.size, stream);
        pw_part_leave(part);
        return status;
    }
    PW_TRY(status);
    PW_TRY(lease_evicted(buffer));
    status = pw_parts_fetch(buffer, row, origin, stream);
    pw_return(buffer);
    return status;
}

pageweave_status pw_read_rows(pageweave_buffer *buffer, pageweave_rows rows, void *target,
                              CUstream stream) {
    PW_TRY(check(buffer, (pw_stretch){0, buffer->entry.size}, rows, stream));
    if (pw_are_small(rows)) {
        PW_TRY(lease_evicted(buffer));
        pageweave_status status = pw_host_copy_gather(buffer->copy, rows, target, stream);
        pw_return(buffer);
        return status;
    }
    size_t total = rows.count * rows.size;
    pw_note_temporary(buffer->manager, total);
    for (size_t i = 0; i < rows.count; i++)
        PW_TRY(copy_row(buffer, row_of(rows, i),
                        (uintptr_t)target + i * rows.size - rows.offsets[i], total, stream));
    return PAGEWEAVE_OK;
}

/* Windows */

static pageweave_status no_room(size_t size) {
    return PW_FAIL(PAGEWEAVE_OUT_OF_DEVICE_MEMORY, "no room for a window of %s", PW_SIZE(size));
}

static pageweave_status show_in_place(pageweave_window *window) {
    pageweave_buffer *buffer = window->buffer;
    PW_TRY(pw_access(buffer, 0, window->stream, PAGEWEAVE_PERMANENT_STREAM | PAGEWEAVE_IN_PASSING));
    pw_lease(buffer);
    window->origin = (uintptr_t)buffer->manager->owner.locate(buffer->storage, false);
    pw_return(buffer);
    pw_buffer_end_use(buffer);
    return PAGEWEAVE_OK;
}

/* Small rows that are written to a part's bytes must not cost that part its place. */
static pageweave_status show_part(pageweave_window *window, pw_stretch shown, bool may_add) {
    PW_TRY(may_add ? need_part(window->buffer, shown, 0, window->stream, &window->part)
                   : pw_part_use(window->buffer, shown, window->stream, &window->part));
    if (window->part)
        window->origin = pw_origin_of(window->part->block, window->part->bytes);
    return window->part || !may_add ? PAGEWEAVE_OK : no_room(shown.size);
}

static pageweave_status show_copy(pageweave_window *window, pw_stretch shown, pageweave_rows rows) {
    pageweave_buffer *buffer = window->buffer;
    size_t size = pw_block_size_for(shown);
    pw_note_temporary(buffer->manager, size);
    if (!(window->block = pw_room_at_any_cost(buffer->manager, size, window->stream)))
        return no_room(size);
    window->origin = pw_origin_of(window->block, shown);
    if (pw_options_if_fixed()->poison)
        PW_TRY(PW_CALL(fill, (CUdeviceptr)window->block, 0xFF, size, window->stream));
    for (size_t i = 0; !pw_are_small(rows) && i < rows.count; i++)
        PW_TRY(copy_row(buffer, row_of(rows, i), window->origin, size, window->stream));
    if (!pw_are_small(rows))
        return PAGEWEAVE_OK;
    PW_TRY(lease_evicted(buffer));
    pageweave_status status =
        pw_host_copy_move_rows(buffer->copy, PW_TO_DEVICE, rows, window->origin, window->stream);
    pw_return(buffer);
    return status;
}

static pageweave_status show(pageweave_window *window, pw_stretch shown, pageweave_rows rows) {
    pageweave_buffer *buffer = window->buffer;
    pw_lease(buffer);
    pw_lock(&buffer->manager->lock);
    buffer->entry.users++;
    pw_unlock(&buffer->manager->lock);
    bool is_evicted = buffer->entry.state == PW_EVICTED;
    pageweave_status status =
        window->written.count && buffer->entry.copy.place == PW_ON_DISK
            ? PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "rows cannot be written to a copy on the disk")
            : pw_write_unwritten(buffer);
    pw_return(buffer);
    PW_TRY(status);
    if (!is_evicted)
        return show_in_place(window);
    PW_TRY(show_part(window, shown, rows.size == shown.size && !pw_are_small(rows)));
    return window->part ? PAGEWEAVE_OK : show_copy(window, shown, rows);
}

pageweave_status pw_window_open(pageweave_window **opened, void **origin, pageweave_buffer *buffer,
                                pw_stretch shown, pageweave_rows rows, CUstream stream,
                                unsigned flags) {
    PW_TRY(check(buffer, shown, rows, stream));
    size_t written = flags & PAGEWEAVE_WRITES ? rows.count : 0;
    pageweave_window *window = malloc(sizeof *window + written * sizeof *rows.offsets);
    if (!window)
        return PW_NO_METADATA();
    *window = (pageweave_window){
        .buffer = buffer, .stream = stream, .written = {window->offsets, written, rows.size}};
    memcpy(window->offsets, rows.offsets, written * sizeof *rows.offsets);
    pageweave_status status = show(window, shown, rows);
    if (status != PAGEWEAVE_OK) {
        abandon(buffer, &buffer->abandoned_window, window->block);
        window->block = NULL;
        pw_window_discard(window);
        return status;
    }
    if (written) {
        pw_lease(buffer);
        for (size_t i = 0; i < written; i++)
            pw_parts_drop(buffer, row_of(rows, i), window->part);
        pw_return(buffer);
    }
    *opened = window;
    *origin = (void *)window->origin;
    return PAGEWEAVE_OK;
}

/* If the driver fails, the window stays with its buffer, and the next reader of that tries again.
 */
void pw_window_close(pageweave_window *window) {
    pageweave_buffer *buffer = window->buffer;
    if (!window->written.count) {
        pw_window_discard(window);
        return;
    }
    pw_scope scope;
    pageweave_status status = pw_scope_open(buffer->manager->channels, &scope);
    pw_lease(buffer);
    if (!buffer->copy)
        pw_window_discard(window);
    else
        buffer->unwritten = window;
    if (status == PAGEWEAVE_OK)
        pw_write_unwritten(buffer);
    pw_return(buffer);
    pw_scope_close(scope);
}
