/* What a residency manager knows: each buffer's state, and when it is expected to be used next.
 * Nothing here calls the driver or takes a lock. queues.c has the table of states.
 *
 * A buffer is eager if it leaves as soon as it can, and lazy if it leaves only for lack of room.
 * Those two are saved and acquired. A paged buffer is accessed instead, and an escaped one is a
 * paged one that has to keep its address, and is in no queue. A manager has the first two kinds or
 * the last two.
 *
 * Each save, acquisition, flush, advance, shortage and operator begins a round. */
#pragma once

#include <stdbool.h>

#include "offload/residency/history.h"

typedef enum { PW_DIRTY, PW_WRITING, PW_CLEAN, PW_EVICTED, PW_FETCHING, PW_STATES } pw_state;
typedef enum { PW_EAGER, PW_LAZY, PW_PAGED, PW_ESCAPED, PW_KINDS } pw_kind;

/* In operators: how far ahead paged buffers are prefetched at most. A transformer's layer has about
 * 100. */
enum { PW_HORIZON = 192 };

/* A buffer, as the policy sees it. */
typedef struct {
    pw_node queued; /* first, so that a queue's node leads back to its entry */
    pw_node known;  /* by serial number, which is also the tie in each queue */
    pw_node **queue;
    size_t size;
    pw_kind kind;
    pageweave_urgency urgency;
    pw_state state;
    int users; /* who hold it acquired or accessed */
    /* Its place among the saves, of which the highest is needed first; or if it is paged, the time
     * of its next use. 0 if there is none. */
    uint64_t order;
    uint64_t entered;       /* the round in which it got its state */
    uint64_t retry;         /* having been passed over, it is offered no action before this round */
    uint64_t acquired_pass; /* the last backward pass that acquired it */
    int saves, acquisitions; /* the second are of those saves, in this pass */
    bool leased;             /* some thread is working on it */
    bool awaits_flush;       /* it was saved to move now, and is in use until then */
    bool wired; /* it never moves again: a graph has its address, or a stream went unnoted */

    bool awaited;      /* its order is that of a real use, so it is worth a prefetch */
    bool shifted;      /* it was prefetched because of the drift */
    uint64_t last_use; /* in the history */
    uint64_t lead;     /* how many operators ahead of its use it is prefetched */
} pw_entry;

typedef struct {
    size_t count, bytes;
} pw_total;

typedef struct {
    /* A buffer that may be acted on is in one of these, by order. */
    pw_node *ready[PW_KINDS][PW_STATES], *until_flush;
    pw_node *deferred; /* by retry */
    pw_node *known;
    pw_total totals[PW_KINDS][PW_STATES];

    bool only_idle; /* the owner never lets go, so data that is in use is not even copied */
    enum { PW_SAVING, PW_FLUSHING, PW_ADVANCING, PW_ACQUIRING } phase;
    uint64_t round, last_flush, serial;
    uint64_t order, last_rank;
    uint64_t cursor; /* the order of the last acquisition: what lies below it is wanted next */
    uint64_t pass;
    uint64_t last_miss;       /* the round of the last acquisition, if that was not prefetched */
    uint64_t stale_before;    /* prefetches from earlier rounds guessed wrong */
    uint64_t prefetch_paused; /* the round in which a prefetch was offered and is not yet made */
    size_t leases;
    size_t freed_bytes; /* by evictions, ever */

    pw_history history; /* with no log, unless the manager pages */
    /* When something comes between two steps, all that was predicted before it comes late alike.
     * The lateness of one miss is therefore applied to others, for as long as it proves right. */
    uint64_t drift, drift_until;
    uint64_t last_eviction; /* a time */
    uint64_t quiet_until;   /* a time before which nothing is prefetched */
    uint64_t host_refusal;  /* the last round in which the host had no room */
} pw_queues;

static inline bool pw_is_paged(const pw_entry *entry) { return entry->kind >= PW_PAGED; }

static inline size_t pw_lazily_evicted(const pw_queues *queues) {
    return queues->totals[PW_LAZY][PW_EVICTED].bytes + queues->totals[PW_PAGED][PW_EVICTED].bytes;
}

void pw_queues_add(pw_queues *queues, pw_entry *entry, size_t size);
pw_entry *pw_queues_find(const pw_queues *queues, uint64_t serial);

/* A leased buffer is in no queue. */
void pw_queues_lease(pw_queues *queues, pw_entry *entry);
void pw_queues_return(pw_queues *queues, pw_entry *entry);

/* These need the buffer leased. */
void pw_queues_remove(pw_queues *queues, pw_entry *entry);
void pw_queues_move(pw_queues *queues, pw_entry *entry, pw_state state);
void pw_queues_save(pw_queues *queues, pw_entry *entry, pageweave_urgency urgency, uint64_t rank);
void pw_queues_acquire(pw_queues *queues, pw_entry *entry, bool missed);
void pw_queues_set_kind(pw_queues *queues, pw_entry *entry, pw_kind kind);

void pw_queues_begin_operator(pw_queues *queues, uint64_t site);

/* Counts one more user. The buffer need not be leased. */
void pw_queues_access(pw_queues *queues, pw_entry *entry, uint64_t site);

/* Data that stays in use, such as a weight, is asked about less and less often. */
void pw_queues_defer(const pw_queues *queues, pw_entry *entry);

void pw_queues_count(pw_queues *queues, pw_entry *entry, int users, int saves);

/* Offers again what has been deferred to a round up to `round`. */
void pw_queues_wake(pw_queues *queues, uint64_t round);

void pw_queues_flush(pw_queues *queues);
void pw_queues_advance(pw_queues *queues);

/* Recounts them from scratch, and names the first mismatch. */
pageweave_status pw_queues_validate(const pw_queues *queues);
