#include "offload/residency/escape.h"

#include "allocator/blocks.h"
#include "allocator/device.h"
#include "offload/residency/actions.h"
#include "offload/residency/host_pages.h"
#include "offload/residency/tuning.h"

typedef enum { STAY, ON_GPU, ON_HOST } destination;

typedef struct {
    pageweave_buffer *buffer;
    pw_device *device;
    uintptr_t address; /* reserved by the owner, or 0 */
    CUstream stream;
    unsigned flags;
} placement;

/* What an escaped block keeps of the GPU for good: the pages that it shares with neighbours. */
static size_t stuck_pages(const pw_device *device, size_t bytes) {
    return pw_round_up(bytes, device->page_size);
}

/* Moving costs a copy and a wait for the GPU, and another wait at the free. So a block stays in the
 * heap until too much is stuck there, and a young one for longer. */
static bool should_leave_heap(const placement *asked, const void *block) {
    pageweave_manager *manager = asked->buffer->manager;
    pw_block_state state =
        block ? pw_block_state_of(block) : (pw_block_state){.stuck = 1, .age = PW_YOUNG};
    size_t tolerated =
        pw_capacity(manager) / (state.age < PW_YOUNG ? PW_STUCK_PART_IF_YOUNG : PW_STUCK_PART);
    return state.stuck && manager->stuck + stuck_pages(asked->device, state.stuck) > tolerated;
}

static destination choose(const placement *asked) {
    pageweave_buffer *buffer = asked->buffer;
    pageweave_manager *manager = buffer->manager;
    pw_lease(buffer);
    const void *block = manager->owner.locate(buffer->storage, false);
    bool has_escaped = buffer->escaped_address;
    pw_return(buffer);
    bool capturing = asked->flags & PAGEWEAVE_CAPTURING, wired = asked->flags & PAGEWEAVE_WIRES;
    if (has_escaped || (block && (capturing || (uintptr_t)block == asked->address)))
        return STAY;
    if (!block && !wired && !pw_belongs_on_gpu(manager, buffer->entry.size) &&
        pw_can_map_host_pages(manager))
        return ON_HOST;
    if (asked->address || capturing)
        return ON_GPU;
    return !wired && should_leave_heap(asked, block) && pw_can_map_host_pages(manager) ? ON_GPU
                                                                                       : STAY;
}

static pageweave_status allocate(const placement *asked, destination where, void **block) {
    size_t size = asked->buffer->entry.size;
    bool may_wait = !(asked->flags & PAGEWEAVE_CAPTURING);
    unsigned flags = (asked->flags & PAGEWEAVE_PERMANENT_STREAM) |
                     (where == ON_HOST ? PW_ON_HOST : 0) | (may_wait ? 0 : PW_WITHOUT_WAITING);
    uintptr_t address = asked->address;
    if (where == ON_HOST)
        PW_TRY(pw_make_host_room(pw_round_up(size, asked->device->granularity), may_wait));
    if (!address)
        PW_TRY(pw_address_reserve(asked->device, size, where == ON_HOST ? PW_FOR_HOST : PW_FOR_GPU,
                                  &address, &(bool){false}));
    pageweave_status status =
        pw_block_allocate_at(asked->device, address, size, asked->stream, flags, block);
    if (!asked->address)
        pw_address_release(asked->device, address);
    if (status == PAGEWEAVE_OK && where == ON_HOST)
        pw_announce_host_pages(asked->buffer->manager);
    return status;
}

/* The buffer itself may be evicted meanwhile, so it need not fit twice. */
static pageweave_status allocate_on_gpu(const placement *asked, void **block) {
    for (;;) {
        pageweave_status status = allocate(asked, ON_GPU, block);
        size_t freed = 0;
        if (status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY && !(asked->flags & PAGEWEAVE_CAPTURING))
            PW_TRY(pw_relieve_for_block(asked->device->context->ordinal, asked->buffer->entry.size,
                                        &freed));
        if (!freed)
            return status;
    }
}

static pageweave_status allocate_anywhere(const placement *asked, destination first, void **block) {
    pageweave_manager *manager = asked->buffer->manager;
    if (first == ON_HOST && allocate(asked, ON_HOST, block) == PAGEWEAVE_OK)
        return PAGEWEAVE_OK;
    pageweave_status status = allocate_on_gpu(asked, block);
    if (status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY && first == ON_GPU &&
        pw_can_map_host_pages(manager) && allocate(asked, ON_HOST, block) == PAGEWEAVE_OK)
        return PAGEWEAVE_OK;
    return status;
}

pageweave_status pw_buffer_place(pageweave_buffer *buffer, uintptr_t address, CUstream stream,
                                 unsigned flags) {
    placement asked = {buffer, pw_device_peek(buffer->manager->context->ordinal), address, stream,
                       flags};
    destination where = choose(&asked);
    void *block = NULL;
    if (where == STAY)
        return PAGEWEAVE_OK;
    pageweave_status status = allocate_anywhere(&asked, where, &block);
    if (status == PAGEWEAVE_OK)
        return pw_move_into(buffer, block);
    bool had_to_move = address || flags & PAGEWEAVE_CAPTURING;
    return had_to_move ? status : PAGEWEAVE_OK;
}

static void set_stuck(pageweave_buffer *buffer, size_t bytes) {
    buffer->manager->stuck += bytes - buffer->stuck;
    buffer->stuck = bytes;
}

static void set_escaped(pageweave_buffer *buffer, const void *address) {
    pw_lock(&buffer->manager->lock);
    buffer->entry.held = address;
    buffer->escaped_address = address;
    pw_unlock(&buffer->manager->lock);
}

/* Whoever gets the address may use it on any stream, so the host waits for the last transfer. */
static pageweave_status fix(pageweave_buffer *buffer, const void *address, bool wired) {
    if (buffer->settled)
        PW_TRY(PW_WAIT(event_synchronize, buffer->settled->handle));
    const pw_device *device = pw_device_peek(buffer->manager->context->ordinal);
    if (wired)
        set_stuck(buffer, buffer->entry.size);
    else if (buffer->escaped_address)
        return PAGEWEAVE_OK;
    else
        set_stuck(buffer, stuck_pages(device, pw_block_state_of(address).stuck));
    pw_block_fix(address, wired);
    buffer->may_have_home = true;
    set_escaped(buffer, address);
    return PAGEWEAVE_OK;
}

pageweave_status pw_escape(pageweave_buffer *buffer, unsigned flags) {
    pw_lease(buffer);
    const void *address = buffer->manager->owner.locate(buffer->storage, false);
    pageweave_status status = fix(buffer, address, flags & PAGEWEAVE_WIRES);
    pw_return(buffer);
    if (status != PAGEWEAVE_OK || !(flags & PAGEWEAVE_WIRES) || flags & PAGEWEAVE_CAPTURING)
        return status;
    pw_block_state state = pw_block_state_of(address);
    return state.home.size && state.on_gpu < buffer->entry.size
               ? pw_promote(buffer->manager, state.home)
               : PAGEWEAVE_OK;
}

/* Work that was given the address may still be running, on streams unknown to the buffer. */
pageweave_status pw_end_escape(pageweave_buffer *buffer) {
    PW_TRY(pw_device_await_users(pw_device_peek(buffer->manager->context->ordinal)));
    pw_lease(buffer);
    if (buffer->escaped_address) {
        pw_block_unfix(buffer->escaped_address);
        set_stuck(buffer, 0);
        set_escaped(buffer, NULL);
    }
    pw_return(buffer);
    return PAGEWEAVE_OK;
}
