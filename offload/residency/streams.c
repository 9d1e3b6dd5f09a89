#include "offload/residency/streams.h"

#include <stdlib.h>

#include "allocator/base/pending.h"

/* PyTorch's pools have 128 for each GPU. */
enum { MOST_WATCHED = 256 };

typedef struct {
    CUstream stream;
    size_t threads; /* that have it current */
} watched_stream;

/* The default stream is always watched, and is not listed. */
typedef struct {
    watched_stream streams[MOST_WATCHED];
    size_t count;
    size_t unknown_threads; /* that have an unknown stream current */
    /* The first synchronisation to begin after a thread last left an unknown stream. */
    uint64_t unknown_until;
} watch_list;

static pw_mutex lock = PW_MUTEX(PW_RANK_WATCHED_STREAMS);
static watch_list watched[PW_MAX_DEVICES];

static pageweave_status add_other(pw_users *users, pw_user wanted, pw_user **found) {
    for (*found = users->others; *found; *found = (*found)->next)
        if ((*found)->stream == wanted.stream && (*found)->identity == wanted.identity)
            return PAGEWEAVE_OK;
    if (!(*found = malloc(sizeof **found)))
        return PW_NO_METADATA();
    **found = wanted;
    (*found)->next = users->others;
    users->others = *found;
    return PAGEWEAVE_OK;
}

/* Where the driver cannot tell streams with one handle apart, each use counts as another's. */
static pageweave_status add_transient(pw_users *users, pw_context *context, CUstream stream) {
    static atomic_uint_fast64_t anonymous;
    uint64_t identity = pw_stream_identity(stream);
    pw_user wanted = {.stream = stream, .identity = identity ? identity : ~anonymous++};
    pw_user *user = NULL;
    PW_TRY(add_other(users, wanted, &user));
    PW_TRY(pw_event_need(context, &user->event));
    return PW_CALL(event_record, user->event->handle, stream);
}

pageweave_status pw_users_add(pw_users *users, pw_context *context, CUstream stream,
                              bool transient) {
    stream = pw_stream_canonical(stream);
    if (transient && stream)
        return add_transient(users, context, stream);
    if (users->anchored && users->anchor != stream)
        PW_TRY(add_other(users, (pw_user){.stream = users->anchor}, &(pw_user *){NULL}));
    users->anchor = stream;
    users->anchored = true;
    return PAGEWEAVE_OK;
}

void pw_users_clear(pw_users *users, pw_context *context) {
    for (pw_user *user = users->others, *next = NULL; user; user = next) {
        next = user->next;
        pw_event_drop(context, &user->event);
        free(user);
    }
}

/* Sets `busy` unless the stream has nothing left to do. */
static pageweave_status wait_for(CUstream anchor, CUstream stream, pw_context *context,
                                 bool *capturing, bool *busy) {
    *busy = true;
    if (stream == anchor)
        return PAGEWEAVE_OK;
    *capturing |= pw_stream_is_capturing(stream);
    if (*capturing)
        return PAGEWEAVE_OK;
    *busy = pw_driver.stream_query(stream) != CUDA_SUCCESS;
    if (!*busy)
        return PAGEWEAVE_OK;
    pw_event *event = NULL;
    PW_TRY(pw_event_take(context, &event));
    pageweave_status status = PW_CALL(event_record, event->handle, stream);
    if (status == PAGEWEAVE_OK)
        status = PW_CALL(stream_wait, anchor, event->handle, 0);
    pw_event_put(context, event);
    return status;
}

pageweave_status pw_users_follow(const pw_users *users, pw_context *context, bool *capturing) {
    *capturing |= pw_stream_is_capturing(users->anchor);
    for (const pw_user *user = users->others; user && !*capturing; user = user->next) {
        if (user->event)
            PW_TRY(PW_CALL(stream_wait, users->anchor, user->event->handle, 0));
        else if (!user->identity)
            PW_TRY(wait_for(users->anchor, user->stream, context, capturing, &(bool){false}));
    }
    return PAGEWEAVE_OK;
}

static pageweave_status follow_watched(CUstream anchor, pw_context *context, bool *capturing) {
    watch_list *list = &watched[context->ordinal];
    bool busy = false;
    PW_TRY(wait_for(anchor, NULL, context, capturing, &busy));
    for (watched_stream *each = list->streams + list->count; each-- > list->streams;) {
        PW_TRY(wait_for(anchor, each->stream, context, capturing, &busy));
        if (!busy && !each->threads)
            *each = list->streams[--list->count];
    }
    return PAGEWEAVE_OK;
}

static bool unknown_may_work(const watch_list *list, const pw_context *context) {
    return list->unknown_threads || list->unknown_until > context->last_finished;
}

pageweave_status pw_streams_follow(CUstream anchor, pw_context *context, bool *capturing) {
    pw_lock(&lock);
    pageweave_status status = follow_watched(anchor, context, capturing);
    bool unknown = unknown_may_work(&watched[context->ordinal], context);
    pw_unlock(&lock);
    PW_TRY(status);
    return unknown && !*capturing ? pw_context_synchronize(context) : PAGEWEAVE_OK;
}

bool pw_streams_may_await_unknown(const pw_context *context) {
    const watch_list *list = &watched[context->ordinal];
    pw_lock(&lock);
    bool may = unknown_may_work(list, context);
    for (size_t i = 0; may && i < list->count; i++)
        may = !pw_stream_is_capturing(list->streams[i].stream);
    pw_unlock(&lock);
    return may;
}

static pageweave_status note(watch_list *list, CUstream stream, bool entered) {
    if (!pw_stream_canonical(stream) || stream == PAGEWEAVE_UNKNOWN_STREAM)
        return PAGEWEAVE_OK;
    watched_stream *found = list->streams;
    while (found < list->streams + list->count && found->stream != stream)
        found++;
    if (found == list->streams + MOST_WATCHED)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "more than %d streams are in use at once",
                       MOST_WATCHED);
    if (found == list->streams + list->count)
        list->streams[list->count++] = (watched_stream){.stream = stream};
    /* A thread may have entered it before anyone watched. */
    found->threads = entered ? found->threads + 1 : found->threads - (found->threads > 0);
    return PAGEWEAVE_OK;
}

pageweave_status pw_streams_switch(int device, CUstream from, CUstream to) {
    PW_REFUSE_IN_CHILD();
    if (device < 0 || device >= PW_MAX_DEVICES)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "there is no GPU %d", device);
    watch_list *list = &watched[device];
    pw_context *context = NULL;
    if (from == PAGEWEAVE_UNKNOWN_STREAM)
        PW_TRY(pw_context_get(device, &context));
    pw_lock(&lock);
    if (context) {
        list->unknown_threads -= list->unknown_threads > 0;
        list->unknown_until = context->last_begun + 1;
    }
    list->unknown_threads += to == PAGEWEAVE_UNKNOWN_STREAM;
    pageweave_status status = note(list, from, false);
    if (status == PAGEWEAVE_OK)
        status = note(list, to, true);
    pw_unlock(&lock);
    return status;
}
