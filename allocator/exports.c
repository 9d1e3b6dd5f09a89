/* Letting other processes map a block's pages. The block stays where it is. */
#include "allocator/exports.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "allocator/device.h"
#include "allocator/homes.h"
#include "allocator/live.h"
#include "allocator/ticket.h"

/* A block's pages are consecutive in its mapping, or else in the heap. A home is one page. */
typedef struct {
    const pw_mapping *mapping;
    size_t first, count, offset;
    pw_home *home;
} footprint;

static const pw_segment *segment_of(const pw_device *device, const pw_block *block) {
    const pw_segment *segment = device->segments;
    while (segment && block->address - segment->first->start >= segment->size)
        segment = segment->next;
    return segment;
}

static footprint footprint_of(const pw_device *device, const pw_block *block) {
    if (!block->pieces)
        return (footprint){
            .count = 1, .offset = block->address - block->home->start, .home = block->home};
    const pw_block *slab = pw_slab_of(block);
    const pw_mapping *mapping = (slab ? slab : block)->mapping;
    size_t start = block->address - (mapping ? mapping->address : device->heap->start);
    size_t offset = start % device->page_size;
    return (footprint){mapping, start / device->page_size,
                       pw_pages_for(device, offset + block->size), offset, NULL};
}

static pw_page *page_at(const pw_device *device, footprint pages, size_t position) {
    if (pages.home)
        return &pages.home->backing.page;
    position += pages.first;
    return &device->pages[pages.mapping ? pages.mapping->pages[position] : position];
}

static pageweave_status open_descriptor(const pw_device *device, const pw_page *page,
                                        int *descriptor) {
    PW_TRY(pw_context_enter(device->context));
    pageweave_status status = PW_CALL(export_handle, descriptor, page->handle,
                                      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    pw_context_leave();
    if (status == PAGEWEAVE_OK)
        fcntl(*descriptor, F_SETFD, FD_CLOEXEC);
    return status;
}

static pageweave_status answer(const pw_question *question, int *descriptor) {
    const uint64_t *asked = question->words;
    pw_device *device = pw_device_peek((int)asked[PW_ASKED_DEVICE]);
    pageweave_status status =
        PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "the sending process has freed it");
    if (!device)
        return status;
    pw_lock(&device->lock);
    const pw_block *block = pw_live_find(&device->live, asked[PW_ASKED_ADDRESS]);
    if (block && block->exported && (uint64_t)block->serial == asked[PW_ASKED_SERIAL]) {
        footprint pages = footprint_of(device, block);
        if (asked[PW_ASKED_POSITION] < pages.count)
            status = open_descriptor(device, page_at(device, pages, asked[PW_ASKED_POSITION]),
                                     descriptor);
    }
    pw_unlock(&device->lock);
    return status;
}

static pageweave_status export(pw_device *device, pw_block *block, pageweave_export_info *info) {
    const pw_segment *segment = segment_of(device, block);
    if (segment) {
        *info = (pageweave_export_info){.offset = block->address - segment->first->start};
        return PAGEWEAVE_OK;
    }
    if (!device->exportable)
        return PW_FAIL(PAGEWEAVE_DRIVER_ERROR,
                       "this driver cannot export mapped pages to another process; add vmm:off to "
                       "the options");
    if (block->pieces ? !pw_home_forget(device, block)
                      : block->on_host || block->home->is_migrating)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                       "this tensor has been moved to host pages, and cannot be sent to another "
                       "process; send a clone of it");
    footprint pages = footprint_of(device, block);
    size_t page_size = pages.home ? pages.home->size : device->page_size;
    pw_ticket ticket = {.address = block->address,
                        .serial = (uint64_t)block->serial,
                        .page_size = page_size,
                        .pages = pages.count,
                        .offset = pages.offset,
                        .device = (uint64_t)device->context->ordinal};
    memcpy(ticket.mark, PW_TICKET_MARK, sizeof ticket.mark);
    PW_TRY(pw_descriptors_serve(answer, &ticket.server));
    for (size_t position = 0; !block->exported && position < pages.count; position++)
        page_at(device, pages, position)->exported_blocks++;
    block->exported = true;
    pw_home_wire(device, block);
    *info = (pageweave_export_info){
        .offset = pages.offset, .page_size = page_size, .pages = pages.count};
    memcpy(&info->ticket, &ticket, sizeof ticket);
    return PAGEWEAVE_OK;
}

pageweave_status pageweave_export(const void *pointer, pageweave_export_info *info, size_t size) {
    PW_REFUSE_IN_CHILD();
    pw_device *device = NULL;
    pw_block *block = NULL;
    pageweave_export_info found;
    PW_TRY(pw_block_lock(pointer, &device, &block));
    pageweave_status status = export(device, block, &found);
    pw_unlock(&device->lock);
    if (status == PAGEWEAVE_OK)
        pw_copy_stats(info, size, &found, sizeof found);
    return status;
}

/* A GPU has more pages than a process usually may have files, so most are left to the program. */
static bool keep_descriptor(const pw_device *device, pw_page *page) {
    struct rlimit files;
    if (page->has_descriptor || getrlimit(RLIMIT_NOFILE, &files) ||
        open_descriptor(device, page, &page->descriptor) != PAGEWEAVE_OK)
        return page->has_descriptor;
    page->has_descriptor = (rlim_t)page->descriptor < files.rlim_cur / 4;
    if (!page->has_descriptor)
        close(page->descriptor);
    return page->has_descriptor;
}

pageweave_status pageweave_export_descriptors(const void *pointer, int *descriptors, size_t count) {
    PW_REFUSE_IN_CHILD();
    pw_device *device = NULL;
    pw_block *block = NULL;
    PW_TRY(pw_block_lock(pointer, &device, &block));
    footprint pages = block->exported ? footprint_of(device, block) : (footprint){0};
    bool kept = true;
    for (size_t position = 0; position < count; position++) {
        kept = kept && position < pages.count &&
               keep_descriptor(device, page_at(device, pages, position));
        descriptors[position] = kept ? page_at(device, pages, position)->descriptor : -1;
    }
    pw_unlock(&device->lock);
    return PAGEWEAVE_OK;
}

PW_OFF_PATH void pw_export_end(pw_device *device, const pw_block *block) {
    footprint pages = footprint_of(device, block);
    for (size_t position = 0; position < pages.count; position++) {
        pw_page *page = page_at(device, pages, position);
        if (!--page->exported_blocks && page->has_descriptor) {
            close(page->descriptor);
            page->has_descriptor = false;
        }
    }
}
