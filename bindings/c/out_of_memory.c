/* Every word of the out-of-memory error, but for a binding's own. */
#include "bindings/c/out_of_memory.h"

#include "allocator/device.h"
#include "bindings/c/binding.h"
#include "bindings/c/neighbours.h"
#include "bindings/c/paste.h"
#include "offload/host/machine.h"
#include "offload/residency/manager.h"

typedef struct {
    pw_shortage facts; /* with no options if the device could not be opened */
    int ordinal;
    size_t limit, reserved, allocated;
    size_t pooled; /* under the same limit, in PyTorch's own allocator */
    size_t replacements, grown_size;
    bool can_remap;
    pw_whereabouts buffers;
} situation;

static const char *_Atomic cures[PAGEWEAVE_CAUSES];

pageweave_status pageweave_set_cure(pageweave_cause cause, const char *text) {
    if ((unsigned)cause >= PAGEWEAVE_CAUSES)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "there is no cause %d", (int)cause);
    cures[cause] = text;
    return PAGEWEAVE_OK;
}

static void add_cure(pageweave_cause cause, pw_writer *out) {
    const char *text = cures[cause];
    if (text)
        pw_write(out, " %s", text);
}

static void look_inside(const pw_device *device, situation *now) {
    size_t reachable = pw_reserved(device) + now->facts.gpu.bytes[PAGEWEAVE_UNUSED];
    now->facts.options = device->options;
    now->facts.capacity = pw_min(pw_saturating_sub(reachable, device->headroom),
                                 pw_saturating_sub(device->limit, device->reserved_elsewhere));
    now->facts.overflowed = (size_t)device->stats.overflow_bytes.current;
    now->limit = device->limit;
    now->reserved = pw_reserved(device);
    now->pooled = device->reserved_elsewhere;
    now->allocated = pw_allocated(device);
    now->replacements = device->growth.replacements;
    now->grown_size = device->growth.newest ? device->growth.newest->size : 0;
    now->can_remap = device->ability != PW_SEGMENTS;
}

static void look_at(situation *now) {
    pw_shortage *facts = &now->facts;
    pw_device *device = pw_device_peek(now->ordinal);
    if (!device)
        return;
    facts->gpu = pw_device_account(now->ordinal);
    facts->host = pw_host_account();
    pw_tally_buffers(now->ordinal, &now->buffers);
    pw_lock(&device->lock);
    look_inside(device, now);
    pw_unlock(&device->lock);

    pageweave_offload_stats offload;
    pageweave_get_offload_stats(&offload, sizeof offload);
    bool paging = facts->options->offload == PAGEWEAVE_OFFLOAD_ALL;
    facts->host_was_full =
        paging ? now->buffers.host_was_full && facts->size <= now->limit : offload.refused_sends;
    facts->host_pages_were_refused = now->buffers.pinning_was_refused;
    facts->job.can_page |= paging && pw_answers_shortages(now->ordinal);
    facts->is_paging = paging && facts->job.can_page;
    facts->keeps_growing = now->grown_size > now->limit / 10 &&
                           now->replacements >= (facts->size > now->grown_size ? 2 : 4);
}

static size_t available(const situation *now) {
    return pw_min(now->facts.gpu.bytes[PAGEWEAVE_UNUSED],
                  pw_saturating_sub(now->limit, now->reserved + now->pooled));
}

static size_t shortfall(const situation *now) {
    return pw_saturating_sub(now->facts.size, available(now));
}

/* The name that CUDA_VISIBLE_DEVICES has for a card, which it may already have renumbered. */
static void write_card_name(pw_writer *out, int ordinal) {
    const char *name = getenv("CUDA_VISIBLE_DEVICES");
    for (int skipped = 0; name && skipped < ordinal; skipped++)
        name = strchr(name, ',') ? strchr(name, ',') + 1 : NULL;
    if (name)
        pw_write(out, "%.*s", (int)pw_min(strcspn(name, ","), 80), name);
    else
        pw_write(out, "%d", ordinal);
}

static void name_cards_with_room(const situation *now, pw_writer *out) {
    int count = 0, best = -1;
    size_t most = 0;
    pw_driver.device_count(&count);
    for (int ordinal = 0; ordinal < count; ordinal++) {
        size_t room = ordinal == now->ordinal ? 0 : pw_free_on_card(ordinal);
        if (room < now->allocated + now->facts.size)
            continue;
        pw_write(out, "%sGPU %d has %s free", best < 0 ? " " : ", ", ordinal, PW_SIZE(room));
        best = room > most ? ordinal : best;
        most = pw_max(most, room);
    }
    if (best >= 0) {
        pw_write(out, ". To use that card alone, set CUDA_VISIBLE_DEVICES=");
        write_card_name(out, best);
    }
}

static void blame_others(const situation *now, pw_writer *out) {
    const pw_account *gpu = &now->facts.gpu;
    char names[512] = "";
    size_t named = pw_name_other_processes(now->ordinal, &(pw_writer){names, sizeof names, 0});
    size_t theirs = gpu->bytes[PAGEWEAVE_OTHER_PROCESSES];
    bool is_known = named != PW_UNKNOWN_SHARE;
    if (gpu->total && theirs <= (is_known ? pw_min(shortfall(now), gpu->total / 2)
                                          : now->pooled + gpu->total / 2))
        return;
    pw_write(out, "\nOther processes%s hold %s of this card%s%s.",
             is_known ? "" : ", or other libraries in this one,",
             gpu->total ? PW_SIZE(theirs) : "nearly all", names[0] ? ": " : "", names);
    name_cards_with_room(now, out);
}

static void name_fragmentation(const situation *now, pw_writer *out) {
    pw_write(
        out,
        "Memory is fragmented: %s is free in the cache, but in pieces that are too small, and ",
        PW_SIZE(now->facts.gpu.bytes[PAGEWEAVE_CACHE]));
    pw_write(out, "%s",
             now->can_remap            ? "share their pages with live tensors."
             : now->facts.options->vmm ? "this GPU has no virtual memory management to join them."
                                       : "vmm:off forbids joining them.");
}

static void name_the_shortage(const situation *now, pw_writer *out) {
    const pw_account *gpu = &now->facts.gpu;
    size_t size = now->facts.size, cached = gpu->bytes[PAGEWEAVE_CACHE];
    bool limited = available(now) < gpu->bytes[PAGEWEAVE_UNUSED];
    pw_write(out, "\n");
    if (size > gpu->total)
        pw_write(out, "This one tensor is larger than the whole card.");
    else if (shortfall(now) && cached >= shortfall(now) &&
             cached > now->reserved / (now->can_remap ? 16 : 64))
        name_fragmentation(now, out);
    else if (size > gpu->total / 4 * 3)
        pw_write(out, "This one tensor is nearly the whole card (%zu%%).",
                 size / (gpu->total / 100));
    else if (limited)
        pw_write(out,
                 "The limit of %s, from device_limit or the memory fraction, ran out before the "
                 "card did.",
                 PW_SIZE(now->limit));
    else if (!shortfall(now) && size > PW_SLAB_SIZE)
        pw_write(out, "The driver would not provide or map more pages.");
    else
        pw_write(out, "The card is full.");
    if (now->pooled)
        pw_write(out, " CUDA graphs and memory pools hold %s.", PW_SIZE(now->pooled));
    if (now->facts.job.request)
        pw_write(out, " The request is for %s.", now->facts.job.request);
}

static int larger_first(const void *first, const void *second) {
    size_t one = ((const pw_taker *)first)->bytes, other = ((const pw_taker *)second)->bytes;
    return (one < other) - (one > other);
}

static void name_what_cannot_move(int ordinal, pw_whereabouts buffers, pw_writer *out) {
    enum { NAMED = 3 };
    pw_write(out,
             " %s cannot move, because it is exported, shared with a process, captured in a "
             "graph, or known by its address.",
             PW_SIZE(buffers.escaped));
    qsort(buffers.takers, PW_MOST_TAKERS, sizeof *buffers.takers, larger_first);
    for (const pw_taker *taker = buffers.takers; taker < buffers.takers + NAMED; taker++)
        if (taker->name && taker->bytes)
            pw_write(out, " The addresses of %s were taken at %.300s.", PW_SIZE(taker->bytes),
                     taker->name);
    const pw_device *device = pw_device_peek(ordinal);
    if (!device->options->host_pages)
        pw_write(out, " Without host_pages:off, such tensors could lie in host memory.");
    else if (device->homes.host_pages == PW_DOES_NOT_WORK)
        pw_write(out, " Such tensors can lie in host memory only where the driver maps host pages, "
                      "which needs at least version 535.");
    else if (buffers.pinning_was_refused)
        pw_write(out, " The driver would not pin more host pages for them.");
    else if (buffers.threads_were_busy)
        pw_write(out, " They could not be moved to host pages, because another thread never "
                      "stopped running.");
}

pageweave_status pw_graph_does_not_fit(int ordinal, size_t size) {
    char text[PW_MESSAGE_BYTES] = "";
    pw_whereabouts buffers = {0};
    pw_tally_buffers(ordinal, &buffers);
    name_what_cannot_move(ordinal, buffers, &(pw_writer){text, sizeof text, 0});
    return PW_FAIL(
        PAGEWEAVE_OUT_OF_DEVICE_MEMORY,
        "CUDA out of memory. Tried to allocate %s. GPU %d cannot hold all the tensors of "
        "the CUDA graph that is being captured.%s\nDelete the graph and run the code without one, "
        "or capture a smaller part of it. "
        "For torch.compile, leave out mode=\"reduce-overhead\".",
        PW_SIZE(size), ordinal, text);
}

static void say_why_no_more_moved(const situation *now, pw_writer *out) {
    size_t escaped = now->buffers.escaped, in_use = pw_saturating_sub(now->allocated, escaped);
    /* The operator would have fitted, or they take much of the GPU. */
    bool are_to_blame = escaped && (in_use + now->facts.size <= now->facts.capacity ||
                                    escaped > now->facts.capacity / 4);
    if (now->facts.host_was_full)
        pw_write(out, " The host is full too: host_limit is %s.",
                 PW_SIZE(pw_host_limit(now->facts.options)));
    if (now->facts.is_paging && are_to_blame)
        name_what_cannot_move(now->ordinal, now->buffers, out);
    else if (now->facts.is_paging && !now->facts.host_was_full)
        pw_write(out,
                 " One operator's tensors exceed the GPU: it needs this %s beside %s that is in "
                 "use or too small to move.",
                 PW_SIZE(now->facts.size), PW_SIZE(in_use));
}

static void say_why_nothing_overflowed(const situation *now, const pw_remedy *remedy,
                                       pw_writer *out) {
    pw_overflow_refusal refusal = now->facts.overflow;
    if (refusal.reason == PW_NOT_ADDRESSABLE)
        pw_write(out,
                 " Nothing can overflow, since this card does not share the host's addresses.");
    else if (remedy->cannot_pin)
        pw_write(out,
                 " It cannot overflow to the host, since the driver refused to pin that much.");
    else if (refusal.reason == PW_OVER_BUDGET)
        pw_write(out, " With %s overflowed, the budget for that ran out too.",
                 PW_SIZE(refusal.in_use));
    else if (refusal.reason)
        pw_write(out, " Overflow counts against pinned_limit (%s), which ran out.",
                 PW_SIZE(pw_pinned_limit(now->facts.options)));
}

/* What only a change to the script can do. */
static void name_smaller_job(const situation *now, const pw_remedy *remedy, pw_writer *out) {
    size_t batch = now->facts.job.batch;
    if (remedy->state_exceeds_room) {
        pw_write(out, " Use a smaller or quantised model, train fewer of its weights, or add RAM.");
        return;
    }
    if (batch > 1)
        pw_write(out, " Lower the batch size, which is %zu, or shorten the inputs.", batch);
    else
        pw_write(out, " Use %s, or %s.", batch ? "shorter inputs" : "smaller tensors",
                 remedy->cannot_pin ? "a larger GPU" : "add RAM");
    if (batch != 1)
        add_cure(PAGEWEAVE_LARGE_BATCH, out);
}

static void name_the_remedy(const situation *now, const pw_remedy *remedy, pw_writer *out) {
    if (remedy->outlook == PW_NOTHING_FINISHES) {
        pw_write(out, "\nNo setting would finish this job");
        if (!remedy->cannot_pin || remedy->state_exceeds_room)
            pw_write(out, " in the %s of RAM that it can have", PW_SIZE(remedy->room));
        pw_write(out, ".");
        name_smaller_job(now, remedy, out);
        return;
    }
    if (remedy->outlook == PW_FINISHES)
        pw_write(out, "\nTo finish the job, with up to %s of RAM", PW_SIZE(remedy->room));
    else
        pw_write(out, "\nTo finish the job, provided that %s of RAM is enough%s",
                 PW_SIZE(remedy->room),
                 remedy->may_not_pin ? " and each operator fits the GPU" : "");
    pw_write(out, "%s, set\n  ", remedy->lean ? " (lean changes rounding)" : "");
    pw_write_setting(out, &now->facts.job, remedy);
}

static void explain(const situation *now, const char *advice, pw_writer *out) {
    pw_remedy remedy = pw_choose_remedy(&now->facts);
    name_the_shortage(now, out);
    say_why_no_more_moved(now, out);
    say_why_nothing_overflowed(now, &remedy, out);
    if (remedy.outlook == PW_MAY_FINISH && now->facts.job.batch > 1 && !now->facts.keeps_growing) {
        pw_write(out, " Its batch size is %zu, and a smaller one would need less.",
                 now->facts.job.batch);
        add_cure(PAGEWEAVE_LARGE_BATCH, out);
    }
    if (now->facts.keeps_growing) {
        pw_write(out,
                 "\nThe requests are getting ever larger: one tensor has been replaced by a larger "
                 "one %zu times, and is now %s.",
                 now->replacements, PW_SIZE(now->grown_size));
        add_cure(PAGEWEAVE_GROWING_TENSOR, out);
    }
    if (advice)
        pw_write(out, "\n%s", advice);
    name_the_remedy(now, &remedy, out);
}

static void write_accounts(const pw_shortage *facts, pw_writer *out) {
    pw_write(out, "has a total capacity of %s of which %s is free.\nOn the GPU: ",
             PW_SIZE(facts->gpu.total), PW_SIZE(facts->gpu.bytes[PAGEWEAVE_UNUSED]));
    pw_write_account(out, &facts->gpu);
    pw_write(out, ".\nOn the host: ");
    pw_write_account(out, &facts->host);
    pw_write(out, ".");
}

PW_OFF_PATH pageweave_status pw_out_of_memory(int ordinal, size_t size,
                                              pw_overflow_refusal overflow) {
    char text[PW_MESSAGE_BYTES];
    pw_writer out = {text, sizeof text, 0};
    situation now = {.ordinal = ordinal,
                     .facts = {.size = pw_min(size, PW_LARGEST_REQUEST), .overflow = overflow}};
    /* PyTorch's words come first, because callers match on them. */
    pw_write(&out, "CUDA out of memory. Tried to allocate %s. GPU %d ",
             size < PW_LARGEST_REQUEST ? PW_SIZE(size) : "more than 1EB memory", ordinal);
    /* Nobody reads a trial's error. */
    if (pw_is_trial())
        return PW_FAIL(PAGEWEAVE_OUT_OF_DEVICE_MEMORY, "%sis full.", text);

    PW_ASSERT_UNLOCKED();
    if (pw_binding.survey)
        pw_binding.survey(ordinal, size, &now.facts.job);
    look_at(&now);
    if (now.facts.options)
        write_accounts(&now.facts, &out);
    else
        pw_write(&out, "has no room even for a CUDA context.");
    blame_others(&now, &out);
    if (now.facts.options)
        explain(&now, pw_binding.advise ? pw_binding.advise(size) : NULL, &out);
    else
        pw_write(&out,
                 "\nNo setting would finish this job on this card, until they give memory back.");
    if (pw_binding.failed)
        pw_binding.failed(text);
    return PW_FAIL(PAGEWEAVE_OUT_OF_DEVICE_MEMORY, "%s", text);
}
