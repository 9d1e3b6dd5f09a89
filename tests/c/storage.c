#include "tests/c/storage.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>

typedef struct memory {
    atomic_int references;
    uint64_t *words;
    int device;
} memory;

static atomic_uint_fast64_t last_mark;

static memory *refer_to(memory *shared) {
    if (shared)
        shared->references++;
    return shared;
}

static void *locate(void *storage, int only_if_idle) {
    const tensor *self = storage;
    if (!self->owners)
        return NULL;
    return only_if_idle && self->owners->references > 1 ? NULL : self->owners->words;
}

static void *attach(void *storage, void *given) {
    tensor *self = storage;
    memory *before = self->owners;
    self->owners = given;
    return before;
}

static void *detach(void *storage, int even_if_in_use) {
    return even_if_in_use || locate(storage, true) ? attach(storage, NULL) : NULL;
}

static int record_stream(void *storage, pageweave_stream stream, unsigned flags) {
    const memory *own = ((tensor *)storage)->owners;
    return !own || (flags ? pageweave_record_stream : pageweave_record_transient_stream)(
                       own->words, own->device, stream) == PAGEWEAVE_OK;
}

static void *allocate_memory(size_t size, int device, pageweave_stream stream, unsigned flags) {
    void *block = NULL;
    if (pageweave_allocate(&block, size, device, stream, flags) != PAGEWEAVE_OK)
        return NULL;
    /* Not malloc, which the sweeps make fail. */
    memory *made = aligned_alloc(alignof(memory), sizeof *made);
    *made = (memory){1, block, device};
    return made;
}

static void free_memory(void *given) {
    memory *shared = given;
    if (!shared || --shared->references)
        return;
    OK(pageweave_release(shared->words));
    free(shared);
}

const pageweave_owner storage_owner = {.locate = locate,
                                       .attach = attach,
                                       .detach = detach,
                                       .record_stream = record_stream,
                                       .allocate = allocate_memory,
                                       .free = free_memory,
                                       .answers_shortages = true};

pageweave_manager *new_manager(void) {
    pageweave_manager *manager = NULL;
    OK(pageweave_manager_open(&manager, device_in_use(), &storage_owner, sizeof storage_owner));
    return manager;
}

static void run_kernel(tensor *used, const memory *on, bool writes, CUstream stream) {
    launch(on->words, used->size, writes, stream);
    if (writes)
        used->mark = ++last_mark << 32;
    /* Pieces and chunks are multiples of 512 bytes, so none is missed. */
    for (size_t i = (used->size / sizeof *on->words - 1) % 64; i < used->size / sizeof *on->words;
         i += 64) {
        if (writes)
            on->words[i] = used->mark + i;
        REQUIRE(on->words[i] == used->mark + i, "word %zu of %zu bytes is wrong", i, used->size);
    }
}

void touch(tensor *used, bool writes, CUstream stream) {
    run_kernel(used, used->users, writes, stream);
}

static unsigned flags_of(const tensor *used) {
    return PAGEWEAVE_PERMANENT_STREAM ^ used->transient;
}

pageweave_status make(tensor *made, pageweave_manager *manager, size_t size, CUstream stream) {
    *made = (tensor){.size = size, .transient = made->transient};
    if (!(made->owners = allocate_memory(size, device_in_use(), stream, flags_of(made))))
        return PAGEWEAVE_OUT_OF_DEVICE_MEMORY;
    made->users = refer_to(made->owners);
    touch(made, true, stream);
    return pageweave_buffer_open(&made->buffer, manager, size, made);
}

void drop(tensor *used) { free_memory(atomic_exchange(&used->users, NULL)); }

void take(tensor *used) { used->users = refer_to(used->owners); }

pageweave_status save_again(tensor *used, pageweave_save save, CUstream stream) {
    used->saves++;
    save.rank = save.rank ? save.rank : ++last_mark;
    return pageweave_buffer_save(used->buffer, save, stream, flags_of(used));
}

pageweave_status save(tensor *made, pageweave_manager *manager, size_t size,
                      pageweave_urgency urgency, CUstream stream) {
    pageweave_status status = make(made, manager, size, stream);
    if (status == PAGEWEAVE_OK)
        status = save_again(made, (pageweave_save){.urgency = urgency}, stream);
    drop(made);
    if (status == PAGEWEAVE_OK && urgency == PAGEWEAVE_MOVE_NOW)
        status = pageweave_manager_flush(manager, stream);
    return status;
}

pageweave_status acquire(tensor *saved, CUstream stream) {
    pageweave_status status = pageweave_buffer_acquire(saved->buffer, stream, flags_of(saved));
    if (status != PAGEWEAVE_OK)
        return status;
    memory *found = refer_to(saved->owners);
    status = pageweave_buffer_release(saved->buffer, stream, flags_of(saved));
    run_kernel(saved, found, false, stream);
    free_memory(found);
    return status;
}

void discard(tensor *saved) {
    for (; saved->saves; saved->saves--)
        pageweave_buffer_forget(saved->buffer);
    pageweave_buffer *buffer = saved->buffer;
    saved->buffer = NULL;
    if (pageweave_buffer_close(buffer) != PAGEWEAVE_OK)
        return;
    free_memory(saved->owners);
    drop(saved);
    *saved = (tensor){0};
}

pageweave_offload_stats offload_stats(void) {
    pageweave_offload_stats stats;
    pageweave_get_offload_stats(&stats, sizeof stats);
    return stats;
}
