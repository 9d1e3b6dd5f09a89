/* The first release's offload functions, as other names for a manager's steps. */
#include "offload/residency/buffer.h"

#define MANAGER(ledger) ((pageweave_manager *)(ledger))
#define BUFFER(parcel) ((pageweave_buffer *)(parcel))

/* A keeper promised that its streams outlive its parcels. */
#define STREAM_FLAGS PAGEWEAVE_PERMANENT_STREAM

/* A keeper takes a failed step to mean that the data is on the host alone. So the step is made even
 * without the context, and its own calls to the driver fail if they must. */
static pw_scope begin(pageweave_parcel *parcel) {
    pw_scope scope;
    pw_scope_open(BUFFER(parcel)->manager->channels, &scope);
    pw_lease(BUFFER(parcel));
    return scope;
}

static pageweave_status end(pageweave_parcel *parcel, pw_scope scope, pageweave_status status) {
    pw_return(BUFFER(parcel));
    pw_scope_close(scope);
    return status;
}

#define RETURN_LEASED(parcel, step)                                                                \
    PW_REFUSE_IN_CHILD();                                                                          \
    pw_scope scope = begin(parcel);                                                                \
    return end(parcel, scope, step)

static pageweave_status out_of_turn(const char *action) {
    return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "this parcel cannot be %s now", action);
}

pageweave_status pageweave_ledger_open(pageweave_ledger **ledger, int device) {
    pageweave_manager *manager = NULL;
    pageweave_status status = pw_manager_open(&manager, device, &(pageweave_owner){0});
    *ledger = (pageweave_ledger *)manager;
    return status;
}

void pageweave_ledger_flush(pageweave_ledger *ledger) {
    if (!pw_forked)
        pw_manager_flush(MANAGER(ledger));
}

pageweave_errand pageweave_next_errand(pageweave_ledger *ledger, uint64_t *tag) {
    static const pageweave_errand errands[] = {[PW_WRITE_BACK] = PAGEWEAVE_SEND,
                                               [PW_WRITE_BACK_IF_IDLE] = PAGEWEAVE_SEND_IF_IDLE,
                                               [PW_EVICT] = PAGEWEAVE_RELEASE,
                                               [PW_PREFETCH] = PAGEWEAVE_FETCH};
    pw_scope scope;
    if (pw_scope_open(MANAGER(ledger)->channels, &scope) != PAGEWEAVE_OK)
        return PAGEWEAVE_NO_ERRAND;
    pw_action action = pw_manager_next_action(MANAGER(ledger));
    pw_scope_close(scope);
    if (action.kind) {
        *tag = (uintptr_t)BUFFER(action.entry)->storage;
        pw_return(BUFFER(action.entry));
    }
    return errands[action.kind];
}

static pageweave_status ask_the_keeper(pageweave_manager *manager) {
    manager->run_errands((pageweave_ledger *)manager);
    return PAGEWEAVE_OK;
}

void pageweave_ledger_answer_shortages(pageweave_ledger *ledger,
                                       void (*run_errands)(pageweave_ledger *ledger)) {
    pageweave_manager *manager = MANAGER(ledger);
    pw_lock(&manager->lock);
    if (!manager->run_errands && run_errands) {
        manager->run_errands = run_errands;
        manager->relieve = ask_the_keeper;
    }
    pw_unlock(&manager->lock);
}

pageweave_status pageweave_parcel_open(pageweave_parcel **parcel, pageweave_ledger *ledger,
                                       size_t size, uint64_t tag) {
    pageweave_buffer *buffer = NULL;
    pageweave_status status = pw_buffer_open(&buffer, MANAGER(ledger), size, (void *)tag);
    *parcel = (pageweave_parcel *)buffer;
    return status;
}

pageweave_status pageweave_parcel_close(pageweave_parcel *parcel) {
    return pw_buffer_close(BUFFER(parcel));
}

/* A claim of data that does not wait for a shortage lasts until it is saved or released again. */
static void end_claim(pageweave_buffer *buffer) {
    pw_buffer_count(buffer, -buffer->entry.users, 0);
}

pageweave_status pageweave_parcel_save(pageweave_parcel *parcel, pageweave_urgency urgency,
                                       uint64_t rank, unsigned flags) {
    end_claim(BUFFER(parcel));
    RETURN_LEASED(parcel, pw_buffer_save(BUFFER(parcel), (pageweave_save){urgency, rank, flags}));
}

static pageweave_status send(pageweave_buffer *buffer, const void *source, CUstream stream) {
    if (!buffer->entry.order)
        return out_of_turn("sent");
    if (buffer->entry.state != PW_DIRTY || buffer->entry.users)
        return PAGEWEAVE_OK;
    PW_TRY(pw_buffer_use(buffer, stream, STREAM_FLAGS));
    return pw_buffer_write_back(buffer, source, buffer->entry.size);
}

pageweave_status pageweave_parcel_send(pageweave_parcel *parcel, const void *source,
                                       pageweave_stream stream) {
    RETURN_LEASED(parcel, send(BUFFER(parcel), source, stream));
}

static pageweave_status release(pageweave_buffer *buffer) {
    if (buffer->entry.state == PW_DIRTY)
        return PW_FAIL(PAGEWEAVE_OUT_OF_HOST_MEMORY, "the host has no copy of this parcel");
    if (buffer->entry.state == PW_EVICTED)
        return PAGEWEAVE_OK;
    PW_TRY(pw_buffer_quiesce(buffer));
    if (buffer->entry.state == PW_CLEAN)
        pw_move(buffer, PW_EVICTED);
    end_claim(buffer);
    return PAGEWEAVE_OK;
}

pageweave_status pageweave_parcel_release(pageweave_parcel *parcel) {
    RETURN_LEASED(parcel, release(BUFFER(parcel)));
}

pageweave_status pageweave_parcel_fetch(pageweave_parcel *parcel, void *target,
                                        pageweave_stream stream) {
    pageweave_buffer *buffer = BUFFER(parcel);
    RETURN_LEASED(parcel, buffer->entry.state == PW_EVICTED
                              ? pw_buffer_prefetch(buffer, target, stream, STREAM_FLAGS)
                              : out_of_turn("fetched"));
}

static pageweave_status claim(pageweave_buffer *buffer, void *target, CUstream stream) {
    PW_TRY(pw_buffer_acquire(buffer, target, stream, STREAM_FLAGS));
    pw_buffer_count(buffer, buffer->entry.kind == PW_EAGER, 0);
    return PAGEWEAVE_OK;
}

pageweave_status pageweave_parcel_claim(pageweave_parcel *parcel, void *target,
                                        pageweave_stream stream) {
    RETURN_LEASED(parcel, claim(BUFFER(parcel), target, stream));
}
