#include "bindings/c/remedy.h"

#include "offload/host/machine.h"
#include "offload/host/pool.h"

/* The backward of a softmax, for one, has three tensors of a size. */
enum { TENSORS_OF_AN_OPERATOR = 3 };

/* In bytes, on the GPU and the host together. */
typedef struct {
    size_t state;       /* weights, gradients and optimizer state, with what is to come */
    size_t cache;       /* the KV cache that is sure to come */
    size_t activations; /* at the failure, with temporaries and the request */
    size_t likely;      /* all of them by the end of the step, if its layers are alike */
    size_t most;
} demand;

static demand foresee(const pw_shortage *now) {
    const pageweave_job *job = &now->job;
    size_t bytes[PW_TENSOR_KINDS];
    for (int kind = 0; kind < PW_TENSOR_KINDS; kind++)
        bytes[kind] = now->gpu.bytes[kind] + now->host.bytes[kind];
    size_t state =
        bytes[PAGEWEAVE_WEIGHTS] + bytes[PAGEWEAVE_GRADIENTS] + bytes[PAGEWEAVE_OPTIMIZER_STATE];
    size_t saved = bytes[PAGEWEAVE_ACTIVATIONS], passing = bytes[PAGEWEAVE_TEMPORARIES] + now->size;
    demand found = {.state = pw_saturating_sub(state, now->host.declared) + job->state_to_come,
                    .cache = pw_max(bytes[PAGEWEAVE_KV_CACHE], job->least_cache),
                    .activations = saved + passing};

    /* The running layer has saved anything from all of its share to none, or if it is the first, a
     * quarter. */
    size_t layers = pw_max(job->layers, 1);
    size_t most_of_a_layer = job->layer ? saved / job->layer : job->layers ? 4 * saved : saved;
    found.likely = found.state + found.cache + passing + saved / (job->layer + 1) * layers;
    found.most =
        found.state + pw_max(found.cache, job->largest_cache) + passing + most_of_a_layer * layers;
    return found;
}

/* An eighth is left to the system. Budgets that the user set are trusted: there may be swap. */
static size_t room_on_host(const pw_shortage *now) {
    const pw_account *host = &now->host;
    size_t share = host->total / pw_survey_ram().ranks;
    size_t usable = pw_min(share, host->total - host->bytes[PAGEWEAVE_OTHER_PROCESSES]);
    size_t taken = host->bytes[PAGEWEAVE_RUNTIME] + (now->job.is_loading ? 0 : host->declared);
    size_t room = pw_saturating_sub(usable, taken + share / 8);
    room = pw_round_down(room, room >= 12 * PW_GIB ? PW_GIB
                               : room >= PW_GIB    ? 128 * PW_MIB
                                                   : PW_MIB);
    size_t allowed = now->options->host_limit != PW_AUTO ? now->options->host_limit : 0;
    size_t beside = now->options->overflow != PW_AUTO ? now->options->overflow : 0;
    return pw_max(room, pw_min(allowed + beside, PW_LARGEST_REQUEST));
}

static bool driver_refused(const pw_shortage *now) {
    return now->host_pages_were_refused || now->overflow.reason == PW_NOT_ADDRESSABLE ||
           (now->overflow.reason == PW_NOT_PINNED &&
            (size_t)pw_host_stats().pinned_limit < pw_pinned_limit(now->options));
}

/* What the largest operator takes, or 0 if the GPU can hold that. */
static size_t beyond_the_gpu(const pw_shortage *now, size_t largest) {
    bool is_stuck = now->is_paging && !now->host_was_full && largest >= now->size;
    size_t operands = TENSORS_OF_AN_OPERATOR * largest;
    return is_stuck || operands > now->capacity ? operands : 0;
}

static void choose_budgets(const pw_shortage *now, bool needs_pinning, pw_remedy *remedy) {
    const pw_options *options = now->options;
    size_t limit = pw_host_limit(options), room = remedy->room;
    remedy->pages = now->job.can_page && !now->is_paging;
    remedy->overflows = options->overflow != PW_AUTO && !driver_refused(now);
    remedy->lifts_pinned_limit =
        needs_pinning && !driver_refused(now) && options->pinned_limit < room;
    /* What is available changes a little from run to run. */
    if (room > limit + limit / 8 || limit > room + room / 8)
        remedy->host_limit = room;
    else
        remedy->room = limit;
}

static bool brings_relief(const pw_shortage *now, const pw_remedy *remedy) {
    bool more_room = remedy->host_limit > pw_host_limit(now->options);
    if (remedy->pages)
        return true;
    if (now->host_was_full)
        return more_room;
    return !remedy->cannot_pin &&
           (remedy->overflows || remedy->lifts_pinned_limit || (more_room && now->overflow.reason));
}

/* Overflow is sure to need the request, and may need all the operands. */
static void ask_about_pinning(const pw_shortage *now, size_t operands, pw_remedy *remedy) {
    remedy->may_not_pin = remedy->cannot_pin = driver_refused(now);
    if (remedy->cannot_pin || !operands || now->size > remedy->room || remedy->state_exceeds_room)
        return;
    remedy->may_not_pin =
        !pw_driver_would_pin(pw_min(now->overflowed + operands, remedy->room / 2));
    remedy->cannot_pin = remedy->may_not_pin && !pw_driver_would_pin(now->overflowed + now->size);
}

/* By what is certain. An earlier pass, or a model's first stage, can mislead the estimates. */
static bool is_hopeless(const pw_shortage *now, demand wanted, const pw_remedy *remedy) {
    bool exceeds_gpu = now->size > now->capacity + now->capacity / 8;
    return (exceeds_gpu && (remedy->cannot_pin || now->size > remedy->room)) ||
           wanted.state + wanted.cache + wanted.activations > now->capacity + remedy->room ||
           !brings_relief(now, remedy);
}

pw_remedy pw_choose_remedy(const pw_shortage *now) {
    const pageweave_job *job = &now->job;
    demand wanted = foresee(now);
    pw_remedy remedy = {.room = room_on_host(now),
                        .lean = beyond_the_gpu(now, job->largest_unlean)};
    remedy.state_exceeds_room = wanted.state > now->capacity + remedy.room;

    size_t largest = pw_max(now->size, now->gpu.largest);
    size_t operands =
        remedy.lean && job->largest_unlean >= largest ? 0 : beyond_the_gpu(now, largest);
    ask_about_pinning(now, operands, &remedy);
    choose_budgets(now, operands || !job->can_page, &remedy);

    /* Nobody can say how much lean would save, so while it may help a job is not given up. */
    size_t both = now->capacity + remedy.room, kept = wanted.state + wanted.cache;
    bool hopeless = is_hopeless(now, wanted, &remedy);
    bool is_short_of_pins = operands && remedy.may_not_pin;
    bool lean_may_help = job->can_be_lean && wanted.likely - kept > wanted.likely / 8;
    remedy.lean |= lean_may_help && (hopeless || is_short_of_pins || wanted.likely > both);

    size_t need = pw_saturating_sub(wanted.most + operands + now->overflowed, now->capacity);
    bool is_foreseen = job->can_page && job->is_foreseeable && !now->keeps_growing && now->capacity;
    if (kept > both || (hopeless && !remedy.lean))
        remedy.outlook = PW_NOTHING_FINISHES;
    else if (is_foreseen && !is_short_of_pins && need + need / 2 <= remedy.room)
        remedy.outlook = PW_FINISHES;
    else
        remedy.outlook = PW_MAY_FINISH;
    return remedy;
}
