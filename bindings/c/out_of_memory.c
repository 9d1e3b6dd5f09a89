/* Every word of the out-of-memory error, but for a binding's own. A test follows each piece of
 * advice to a finished run. */
#include "bindings/c/out_of_memory.h"

#include "allocator/device.h"
#include "allocator/live.h"
#include "bindings/c/neighbours.h"
#include "offload/host/machine.h"
#include "offload/residency/manager.h"

/* The newest activations are the failing operation's own inputs, which could not have moved. */
enum { ACTIVATIONS_IN_USE = 8 };

typedef struct {
    int ordinal;
    size_t size;
    size_t total, driver_free, limit, reserved, allocated;
    size_t pooled;  /* under the same limit, in PyTorch's own allocator */
    size_t outside; /* taken by anything but pageweave */
    size_t ever_freed, idle_activations, replacements, grown_size;
    const pw_options *options; /* NULL if the device could not be opened */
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
    now->options = device->options;
    now->total = device->total;
    now->limit = device->limit;
    now->reserved = pw_reserved(device);
    now->pooled = device->reserved_elsewhere;
    now->allocated = pw_allocated(device);
    now->ever_freed = (size_t)device->stats.allocated_bytes[PAGEWEAVE_ALL].removed;
    now->replacements = device->growth.replacements;
    now->grown_size = device->growth.newest ? device->growth.newest->size : 0;
    for (const pw_block *block = NULL; (block = pw_live_next(&device->live, block));) {
        if (block->activation && block->activation + ACTIVATIONS_IN_USE <= device->activations)
            now->idle_activations += block->size;
    }
}

static situation look_at(int ordinal, size_t size) {
    situation now = {.ordinal = ordinal, .size = size};
    pw_context *context = NULL;
    if (pw_context_get(ordinal, &context) == PAGEWEAVE_OK &&
        pw_context_enter(context) == PAGEWEAVE_OK) {
        pw_driver.memory_info(&now.driver_free, &now.total);
        pw_context_leave();
    }
    now.limit = now.total;
    pw_device *device = pw_device_peek(ordinal);
    if (device) {
        pw_lock(&device->lock);
        look_inside(device, &now);
        pw_unlock(&device->lock);
    }
    now.outside = pw_excess(now.total, now.driver_free + now.reserved + now.pooled);
    return now;
}

static size_t available(const situation *now) {
    return pw_min(now->driver_free, pw_excess(now->limit, now->reserved + now->pooled));
}

static size_t shortfall(const situation *now) { return pw_excess(now->size, available(now)); }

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
        if (room < now->allocated + now->size)
            continue;
        pw_write(out, "%sGPU %d has %s free", best < 0 ? "\n" : ", ", ordinal, PW_SIZE(room));
        best = room > most ? ordinal : best;
        most = pw_max(most, room);
    }
    if (best >= 0) {
        pw_write(out, ". To use that card alone, set CUDA_VISIBLE_DEVICES=");
        write_card_name(out, best);
    }
}

/* Returns whether they hold so much that nothing else is worth saying. */
static bool blame_others(const situation *now, pw_writer *out) {
    char names[512] = "";
    size_t named = pw_name_other_processes(now->ordinal, &(pw_writer){names, sizeof names, 0});
    bool mostly_theirs = !now->total || now->outside > now->total / 2;
    if (!mostly_theirs && named <= shortfall(now))
        return false;
    pw_write(out, "\nOther processes%s hold %s of this card%s%s.",
             names[0] ? "" : ", or other libraries in this one,",
             now->total ? PW_SIZE(named ? named : now->outside) : "nearly all",
             names[0] ? ": " : "", names);
    name_cards_with_room(now, out);
    return mostly_theirs;
}

static void name_the_budget(const situation *now, pw_writer *out) {
    if (now->size > now->total)
        pw_write(out, "\nThis one tensor is larger than the whole card.");
    else if (now->size > now->total / 4 * 3)
        pw_write(out, "\nThis one tensor is nearly the whole card (%zu%%).",
                 now->size / (now->total / 100));
    else if (available(now) < now->driver_free)
        pw_write(out,
                 "\nThe limit of %s, from device_limit or the memory fraction, ran out before the "
                 "card did. Raise it.",
                 PW_SIZE(now->limit));
    else if (!shortfall(now))
        pw_write(out, "\nThe driver would not provide or map more pages.");
    else
        pw_write(out, "\nThe card ran out: the request is %s more than is free.",
                 PW_SIZE(shortfall(now)));
}

static bool keeps_growing(const situation *now) {
    return now->grown_size > now->limit / 10 &&
           now->replacements >= (now->size > now->grown_size ? 2 : 4);
}

static void report_spilling(const situation *now, pw_writer *out) {
    pageweave_offload_stats offload;
    pageweave_get_offload_stats(&offload, sizeof offload);
    pw_write(out, "\noffload:auto has moved %s to the host, ",
             PW_SIZE(pw_account_of(now->ordinal).evicted));
    if (offload.refused_sends)
        pw_write(out, "and host_limit (%s) ran out. Raise it, if the host has the RAM.",
                 PW_SIZE(offload.host_limit));
    else
        pw_write(out, "and the rest is in use. Lower the batch size or the length.");
}

static void report_paging(const situation *now, pw_writer *out) {
    pageweave_offload_stats offload;
    pageweave_get_offload_stats(&offload, sizeof offload);
    pw_account account = pw_account_of(now->ordinal);
    size_t in_use = pw_excess(now->allocated, account.wired);
    pw_write(out, "\noffload:all has moved %s to the host. ", PW_SIZE(account.evicted));
    if (account.host_was_full && now->size <= now->limit)
        pw_write(out, "The host is full too: host_limit is %s. Raise it, if the host has the RAM.",
                 PW_SIZE(offload.host_limit));
    else if (account.wired > in_use + now->size)
        pw_write(out,
                 "%s cannot move, because it is exported, shared with a process, captured in a "
                 "graph, or known by its address.",
                 PW_SIZE(account.wired));
    else
        pw_write(out,
                 "One operator's tensors exceed the GPU: it needs this %s beside %s that is in use "
                 "or too small to move. Lower the batch size or the length.",
                 PW_SIZE(now->size), PW_SIZE(in_use));
}

static void report_growth(const situation *now, pw_writer *out) {
    pw_write(out,
             "\nThe requests are getting ever larger: one tensor has been replaced by a larger one "
             "%zu times, and is now %s.",
             now->replacements, PW_SIZE(now->grown_size));
    add_cure(PAGEWEAVE_GROWING_TENSOR, out);
}

static void report_large_batch(pw_writer *out) {
    pw_write(out, "\nLittle is waiting for backward, so offload would free little. Lower the batch "
                  "size.");
    add_cure(PAGEWEAVE_LARGE_BATCH, out);
}

static void name_the_cure(const situation *now, const char *advice, pw_writer *out) {
    bool spilling = now->options->offload == PAGEWEAVE_OFFLOAD_AUTO;
    bool could_spill =
        !spilling && now->idle_activations > pw_max(shortfall(now), now->allocated / 16);
    if (advice)
        pw_write(out, "\n%s", advice);
    if (now->options->offload == PAGEWEAVE_OFFLOAD_ALL && pw_answers_shortages(now->ordinal)) {
        report_paging(now, out);
        return;
    }
    if (advice && !could_spill)
        return;
    if (keeps_growing(now))
        report_growth(now, out);
    else if (now->size > now->total / 4 * 3)
        pw_write(out, " Lower the batch size, or crop the longest input, to which all are padded.");
    else if (spilling && pw_answers_shortages(now->ordinal))
        report_spilling(now, out);
    else if (could_spill)
        pw_write(out,
                 "\nAbout %s is activations that wait for backward. offload:auto would have freed "
                 "that much, by moving them to the host.",
                 PW_SIZE(now->idle_activations));
    else if (now->ever_freed < now->allocated / 256)
        pw_write(out, "\nNearly all that was ever allocated is still in use, as when a model is "
                      "loaded that does not fit. offload:all keeps what does not fit on the host.");
    else
        report_large_batch(out);
}

static void report_overflow(const situation *now, pw_overflow_refusal refusal, pw_writer *out) {
    pageweave_host_stats host = pw_host_stats();
    if (refusal.reason == PW_OVER_BUDGET)
        pw_write(out, "\noverflow (%s, with %s in use) ran out too. Raise it to at least %s.",
                 PW_SIZE(now->options->overflow), PW_SIZE(refusal.in_use),
                 PW_SIZE(refusal.in_use +
                         pw_round_up(pw_min(now->size, PW_LARGEST_REQUEST), PW_ALIGNMENT)));
    else if (refusal.reason == PW_NOT_ADDRESSABLE)
        pw_write(out, "\noverflow cannot help: this card does not share the host's addresses.");
    else if ((size_t)host.pinned_limit < pw_pinned_limit(now->options))
        pw_write(out, "\noverflow needs pinned memory, and with %s pinned the driver refused more.",
                 PW_SIZE(host.pinned_bytes.current));
    else
        pw_write(out,
                 "\noverflow counts against pinned_limit (%s, with %s pinned), which ran out. "
                 "Raise it, if the host has the RAM.",
                 PW_SIZE(host.pinned_limit), PW_SIZE(host.pinned_bytes.current));
}

PW_OFF_PATH pageweave_status pw_out_of_memory(int ordinal, size_t size,
                                              pw_overflow_refusal overflow, const char *advice) {
    char text[2048];
    pw_writer out = {text, sizeof text, 0};
    situation now = look_at(ordinal, size);

    /* PyTorch's words come first, because callers match on them. */
    pw_write(&out, "CUDA out of memory. Tried to allocate %s. GPU %d ",
             size < PW_LARGEST_REQUEST ? PW_SIZE(size) : "more than 1EB memory", ordinal);
    if (now.total)
        pw_write(&out,
                 "has a total capacity of %s of which %s is free. pageweave holds %s, of which %s "
                 "is allocated; %s is in use by CUDA itself, other libraries or other processes.",
                 PW_SIZE(now.total), PW_SIZE(now.driver_free), PW_SIZE(now.reserved),
                 PW_SIZE(now.allocated), PW_SIZE(now.outside));
    else
        pw_write(&out, "has no room even for a CUDA context.");
    if (now.pooled)
        pw_write(&out, " CUDA graphs and memory pools hold %s.", PW_SIZE(now.pooled));

    if (!blame_others(&now, &out) && now.options) {
        name_the_budget(&now, &out);
        name_the_cure(&now, advice, &out);
        if (!now.options->overflow)
            pw_write(&out, "\nAs a slow last resort, overflow:SIZE puts what does not fit in "
                           "pinned host memory.");
    }
    if (overflow.reason && now.options)
        report_overflow(&now, overflow, &out);
    return PW_FAIL(PAGEWEAVE_OUT_OF_DEVICE_MEMORY, "%s", text);
}
