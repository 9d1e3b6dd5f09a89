/* The facts of a request that failed. Advice needs to know the job, so it is left to a binding. */
#include "bindings/c/shortage.h"

#include "allocator/device.h"
#include "bindings/c/account.h"
#include "bindings/c/neighbours.h"
#include "offload/host/disk.h"
#include "offload/host/machine.h"
#include "offload/residency/manager.h"

static _Thread_local pw_failed_request last;

static void add_device(pw_device *device, pageweave_shortage *facts) {
    pw_account gpu = pw_device_account(facts->device);
    memcpy(facts->gpu, gpu.bytes, sizeof facts->gpu);
    facts->capacity = gpu.total;
    facts->largest_block = gpu.largest;
    facts->slab_size = PW_SLAB_SIZE;
    pw_lock(&device->lock);
    facts->limit = device->limit;
    facts->reserved = pw_reserved(device);
    facts->reserved_elsewhere = device->reserved_elsewhere;
    facts->allocated = pw_allocated(device);
    facts->usable =
        pw_min(pw_saturating_sub(facts->reserved + gpu.bytes[PAGEWEAVE_UNUSED], device->headroom),
               pw_saturating_sub(device->limit, device->reserved_elsewhere));
    facts->overflowed = (size_t)device->stats.overflow_bytes.current;
    facts->replacements = device->growth.replacements;
    facts->grown_size = device->growth.newest ? device->growth.newest->size : 0;
    facts->remapping = device->ability != PW_SEGMENTS ? PAGEWEAVE_NOT_REFUSED
                       : device->options->vmm         ? PAGEWEAVE_UNSUPPORTED
                                                      : PAGEWEAVE_TURNED_OFF;
    pw_unlock(&device->lock);
}

static void add_host(const pw_options *options, pageweave_shortage *facts) {
    pw_account host = pw_host_account();
    memcpy(facts->host, host.bytes, sizeof facts->host);
    facts->ram = host.total;
    facts->ranks = pw_survey_ram().ranks;
    facts->labelled_on_host = host.declared;
    facts->host_limit = pw_host_limit(options);
    facts->pinned_limit = pw_pinned_limit(options);
    facts->host_limit_option = options->host_limit;
    facts->pinned_limit_option = options->pinned_limit;
    facts->overflow_option = options->overflow;
    facts->all_overflowed = last.overflow.in_use;
    bool driver_has_a_cap = (size_t)pw_host_stats().pinned_limit < facts->pinned_limit;
    const pageweave_refusal refusals[] = {
        [PW_OVER_BUDGET] = PAGEWEAVE_OVER_BUDGET,
        [PW_NOT_PINNED] = driver_has_a_cap ? PAGEWEAVE_PIN_REFUSED : PAGEWEAVE_OVER_PINNED_LIMIT,
        [PW_NOT_ADDRESSABLE] = PAGEWEAVE_UNSUPPORTED};
    facts->overflow = refusals[last.overflow.reason];
}

static void add_disk(const pw_options *options, pageweave_shortage *facts) {
    pw_account disk = pw_disk_account();
    memcpy(facts->disk, disk.bytes, sizeof facts->disk);
    facts->disk_refusal = pw_disk_refusal();
    facts->disk_limit = disk.total;
    facts->disk_limit_option = options->disk_limit;
    facts->disk_folder = options->disk[0] ? options->disk : NULL;
}

static int larger_first(const void *first, const void *second) {
    size_t one = ((const pw_taker *)first)->bytes, other = ((const pw_taker *)second)->bytes;
    return (one < other) - (one > other);
}

static void add_buffers(const pw_device *device, pageweave_shortage *facts) {
    pw_whereabouts buffers = {0};
    pw_tally_buffers(facts->device, &buffers);
    facts->offload = (pageweave_offload_mode)device->options->offload;
    pageweave_offload_stats offload;
    pageweave_get_offload_stats(&offload, sizeof offload);
    facts->host_was_full = facts->offload == PAGEWEAVE_OFFLOAD_ALL
                               ? buffers.host_was_full && facts->size <= facts->limit
                               : offload.refused_sends > 0;
    facts->escaped = buffers.escaped;
    qsort(buffers.takers, PW_MOST_TAKERS, sizeof *buffers.takers, larger_first);
    for (size_t i = 0; i < sizeof facts->takers / sizeof *facts->takers; i++) {
        facts->takers[i] = buffers.takers[i].name;
        facts->taken[i] = buffers.takers[i].bytes;
    }
    facts->host_pages = !device->options->host_pages                   ? PAGEWEAVE_TURNED_OFF
                        : device->homes.host_pages == PW_DOES_NOT_WORK ? PAGEWEAVE_UNSUPPORTED
                        : buffers.pinning_was_refused                  ? PAGEWEAVE_PIN_REFUSED
                        : buffers.threads_were_busy                    ? PAGEWEAVE_THREADS_BUSY
                                                                       : PAGEWEAVE_NOT_REFUSED;
}

static void add_neighbours(pageweave_shortage *facts) {
    pw_writer names = {facts->other_processes, sizeof facts->other_processes, 0};
    facts->knows_own_share = pw_name_other_processes(facts->device, &names) != PW_UNKNOWN_SHARE;
    int count = 0;
    pw_driver.device_count(&count);
    for (size_t i = 0; i < pw_min((size_t)count, sizeof facts->free_on / sizeof(size_t)); i++)
        facts->free_on[i] = pw_free_on_gpu((int)i);
}

pageweave_status pageweave_get_shortage(pageweave_shortage *shortage, size_t size) {
    PW_REFUSE_IN_CHILD();
    PW_ASSERT_UNLOCKED();
    if (!last.size)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "this thread has not run out of GPU memory");
    pageweave_shortage facts = {.device = last.ordinal,
                                .is_capturing = last.is_capturing,
                                .size = pw_min(last.size, PW_LARGEST_REQUEST)};
    pw_device *device = pw_device_peek(last.ordinal);
    if (device) {
        add_device(device, &facts);
        add_host(device->options, &facts);
        add_disk(device->options, &facts);
        add_buffers(device, &facts);
    }
    add_neighbours(&facts);
    pw_copy_stats(shortage, size, &facts, sizeof facts);
    return PAGEWEAVE_OK;
}

int pageweave_host_can_pin(size_t size) {
    pw_device *in_use = pw_device_next(&(int){0});
    return in_use && pw_driver_would_pin(size);
}

static void write_full_host(pw_writer *out, const pageweave_shortage *facts) {
    pw_write(out, "\nThe host is full too: host_limit is %s.", PW_SIZE(facts->host_limit));
    if (!facts->disk_folder)
        pw_write(out, " To go on to a disk, add disk:FOLDER to PAGEWEAVE_CONF.");
    else if (facts->disk_refusal == PAGEWEAVE_DISK_FULL)
        pw_write(out, " The disk of %.200s has no space left.", facts->disk_folder);
    else if (facts->disk_refusal == PAGEWEAVE_OVER_BUDGET)
        pw_write(out, " So is the disk: disk_limit is %s.", PW_SIZE(facts->disk_limit));
}

static void write_facts(pw_writer *out, const pageweave_shortage *facts) {
    pw_write(out, "has a total capacity of %s of which %s is free.\nOn the GPU: ",
             PW_SIZE(facts->capacity), PW_SIZE(facts->gpu[PAGEWEAVE_UNUSED]));
    pw_write_account(out, facts->gpu);
    pw_write(out, ".\nOn the host: ");
    pw_write_account(out, facts->host);
    if (facts->disk_limit) {
        pw_write(out, ".\nOn the disk: ");
        pw_write_account(out, facts->disk);
    }
    pw_write(out, ".");
    if (facts->limit < facts->capacity)
        pw_write(out, "\nThe limit from device_limit or the memory fraction is %s.",
                 PW_SIZE(facts->limit));
    if (facts->host_was_full)
        write_full_host(out, facts);
    if (facts->escaped)
        pw_write(out, "\n%s cannot move, because its addresses have escaped.",
                 PW_SIZE(facts->escaped));
    static const char *const obstacles[] = {[PAGEWEAVE_UNSUPPORTED] = "this GPU cannot address it",
                                            [PAGEWEAVE_OVER_BUDGET] = "its budget ran out",
                                            [PAGEWEAVE_OVER_PINNED_LIMIT] = "pinned_limit ran out",
                                            [PAGEWEAVE_PIN_REFUSED] = "the driver refused to pin"};
    if (facts->overflow)
        pw_write(out, "\nOverflow to host memory failed: %s.", obstacles[facts->overflow]);
    else if (!facts->overflow_option)
        pw_write(out, "\nTo use host memory when the GPU is full, add overflow:auto to "
                      "PAGEWEAVE_CONF.");
}

PW_OFF_PATH pageweave_status pw_out_of_memory(pw_failed_request request) {
    last = request;
    pageweave_shortage facts = {0};
    pageweave_get_shortage(&facts, sizeof facts);
    char text[PW_MESSAGE_BYTES];
    pw_writer out = {text, sizeof text, 0};
    /* PyTorch's words come first, because callers match on them. */
    pw_write(&out, "CUDA out of memory. Tried to allocate %s. GPU %d ",
             facts.size < PW_LARGEST_REQUEST ? PW_SIZE(facts.size) : "more than 1EB memory",
             facts.device);
    if (facts.capacity)
        write_facts(&out, &facts);
    else
        pw_write(&out, "has no room even for a CUDA context.");
    if (facts.other_processes[0])
        pw_write(&out, "\nOther processes on this GPU: %s.", facts.other_processes);
    return PW_FAIL(PAGEWEAVE_OUT_OF_DEVICE_MEMORY, "%s", text);
}
