/* What the policy knows: each buffer's state, and when it is expected to be used next. Nothing here
 * calls the driver or takes a lock. queues.c has the table of states.
 *
 * The expectations come from two feeds, saves.c and access.c, which also set the clock. A buffer
 * that neither has reported is in no queue, so the policy never sees it.
 *
 * Each save, acquisition, flush, advance, shortage and operator begins a round. */
#pragma once

#include <stdbool.h>

#include "allocator/base/report.h"
#include "allocator/base/tree.h"

typedef enum { PW_DIRTY, PW_WRITING, PW_CLEAN, PW_EVICTED, PW_FETCHING, PW_STATES } pw_state;

/* An eager buffer leaves as soon as it can, and a lazy one only for lack of room. */
typedef enum { PW_EAGER, PW_LAZY, PW_KINDS } pw_kind;

/* Of a buffer and those below it in its queue's tree. */
typedef struct {
    size_t bytes;
    uint64_t earliest, latest; /* next use */
} pw_summary;

typedef enum { PW_NO_COPY, PW_IN_RAM, PW_ON_DISK } pw_copy_place;

/* A spare copy is of a paged buffer that is on the GPU too. The other two are in RAM, and their
 * buffers are evicted. A copy is unchanging once it has served a second eviction, or a period of
 * reading rows. */
typedef enum { PW_SPARE, PW_UNPROVEN, PW_UNCHANGING, PW_COPY_QUEUES } pw_copy_queue;

/* A buffer's host copy, as the policy sees it. */
typedef struct {
    pw_node queued; /* by `since`; an unchanging one by when it is expected to be evicted again */
    pw_node **queue;
    pw_copy_place place;
    bool is_unchanging, is_written_by_rows;
    bool is_promoted;                    /* it was dropped from the disk, to be written to RAM */
    uint64_t changed, evicted, interval; /* the last is between the latest two evictions */
    bool was_useless;                    /* so it was dropped, and the data has not changed since */
    uint64_t since;    /* the time at which it became spare, or was last evicted or used by rows */
    uint64_t patience; /* how much longer than a period it is kept as a spare */
} pw_copy_entry;

/* A buffer, as the policy sees it. */
typedef struct {
    pw_node queued; /* first, so that a queue's node leads back to its entry */
    pw_summary summary;
    pw_node known; /* by serial number, which is also the tie in each queue */
    pw_node **queue;
    size_t size;
    pageweave_urgency urgency;
    pw_state state;
    int users; /* who hold it acquired or accessed */

    uint64_t entered;   /* the round in which it got its state */
    uint64_t turn;      /* the number of its latest write-back */
    uint64_t dirtied;   /* the round of its last use before that write-back */
    uint64_t retry;     /* having been passed over, it is offered no action before this round */
    uint64_t next_use;  /* a time, or 0 if no feed has reported it */
    uint64_t untwinned; /* the time of its latest use that led to no prediction */
    uint64_t lead;      /* how long before that it may be prefetched */
    uint64_t absence;   /* how long after its last use that is */
    bool awaited;       /* that time is of a real use, so it is worth a prefetch */
    bool shifted;       /* it was prefetched because of the drift */
    bool was_written;   /* it is paged, and has been written back since it last came to the GPU */

    bool announced;    /* each use is reported, so it is idle whenever it has no users */
    bool leased;       /* some thread is working on it */
    bool awaits_flush; /* it is in use until the next flush */
    bool held;         /* it stays for now: its address has escaped, or another node needs it */
    bool wired;        /* it never moves again: a graph has its address, or a stream went unnoted */

    pw_copy_entry copy;
} pw_entry;

typedef struct {
    size_t count, bytes;
} pw_total;

/* The program's time, in the units of the feed that last reported. */
typedef struct {
    uint64_t now;
    uint64_t horizon; /* a use that lies further ahead is not prefetched */
    uint64_t period;  /* after which the program repeats itself */
    uint64_t longest_period;
    bool has_settled;     /* no longer period seems about to show */
    uint64_t quiet_until; /* nothing is used before this, so nothing is prefetched */
    /* When something comes between two steps, all that was predicted before it comes late alike.
     * The lateness of one miss is therefore applied to others, for as long as it proves right. */
    uint64_t drift, drift_until;
} pw_clock;

/* Evictions close together, of paged buffers that were written back, and had lain unused for long
 * enough to be written ahead. */
typedef struct {
    uint64_t began; /* a time */
    size_t bytes;
} pw_burst;

/* What was last reported, which tells how long an eager buffer's copy has had to run. */
typedef enum { PW_OPERATING, PW_SAVING, PW_FLUSHING, PW_ADVANCING, PW_ACQUIRING } pw_phase;

#define PW_NEVER ((uint64_t)1 << 62)

typedef struct {
    /* A buffer that may be acted on is in one of these, by its next use. */
    pw_node *ready[PW_KINDS][PW_STATES], *until_flush;
    pw_node *staying;  /* dirty only because their spare copies were useless */
    pw_node *deferred; /* by retry */
    pw_node *known;
    pw_total totals[PW_KINDS][PW_STATES];
    pw_entry *first[PW_KINDS][PW_STATES], *last[PW_KINDS][PW_STATES]; /* in `ready` */

    pw_node *copies[PW_COPY_QUEUES];
    size_t demotable_bytes,
        disk_bytes; /* of evicted buffers' copies in RAM; of those on the disk */

    pw_clock clock;
    uint64_t last_eviction;        /* a time */
    pw_burst burst, largest_burst; /* the latest, and the largest of the last period */

    pw_phase phase;
    uint64_t round, serial;
    uint64_t write_backs, evictions; /* ever */
    uint64_t stale_before;           /* prefetches from earlier rounds guessed wrong */
    uint64_t prefetch_paused;   /* the round in which a prefetch was offered and is not yet made */
    uint64_t host_refusal;      /* the last round in which the host had no room */
    uint64_t making_way_failed; /* the last round in which a copy could not be dropped or demoted */
    size_t leases;
    size_t freed_bytes; /* by evictions, ever */
} pw_queues;

static inline pw_kind pw_kind_of(const pw_entry *entry) {
    return entry->urgency == PAGEWEAVE_MOVE_WHEN_NEEDED ? PW_LAZY : PW_EAGER;
}

/* Nothing is known of its next use, so it ranks by its age. */
static inline bool pw_is_unpredicted(const pw_entry *entry) {
    return entry->next_use == entry->untwinned;
}

/* Its parts take its place, so it goes before all others. */
static inline bool pw_is_ranked_last(const pw_entry *entry) { return entry->next_use > PW_NEVER; }

static inline size_t pw_lazily_evicted(const pw_queues *queues) {
    return queues->totals[PW_LAZY][PW_EVICTED].bytes;
}

/* The next three take a queue in `ready`, of buffers that are clean or being written. */
static inline size_t pw_queue_bytes(const pw_node *queue) {
    return queue ? ((const pw_entry *)queue)->summary.bytes : 0;
}

/* The size of those whose key is this or less. */
size_t pw_queue_bytes_up_to(const pw_node *queue, uint64_t key);

/* The first whose next use lies before `from` or after `to`, or NULL. */
pw_entry *pw_queue_first_outside(pw_node *queue, uint64_t from, uint64_t to);

void pw_queues_add(pw_queues *queues, pw_entry *entry, size_t size);
pw_entry *pw_queues_find(const pw_queues *queues, uint64_t serial);

/* A leased buffer is in no queue. */
void pw_queues_lease(pw_queues *queues, pw_entry *entry);
void pw_queues_return(pw_queues *queues, pw_entry *entry);

/* These need the buffer leased. Its urgency can only rise. */
void pw_queues_remove(pw_queues *queues, pw_entry *entry);
void pw_queues_move(pw_queues *queues, pw_entry *entry, pw_state state);
void pw_queues_place_copy(pw_queues *queues, pw_entry *entry, pw_copy_place place);
void pw_queues_hasten(pw_queues *queues, pw_entry *entry, pageweave_urgency urgency);

/* Rows of an evicted buffer are used, so its copy is not one that the job has stopped using. */
void pw_queues_use_copy(pw_queues *queues, pw_entry *entry, bool writes);

/* Call it after changing any other field of a buffer that is not leased. */
void pw_queues_update(pw_queues *queues, pw_entry *entry);

/* Data that stays in use, such as a weight, is asked about less and less often. */
void pw_queues_defer(const pw_queues *queues, pw_entry *entry);

/* Offers again what has been deferred to a round up to `round`; and what has awaited a flush. */
void pw_queues_wake(pw_queues *queues, uint64_t round);
void pw_queues_flush(pw_queues *queues);

/* Recounts them from scratch, and names the first mismatch. */
pageweave_status pw_queues_validate(const pw_queues *queues);
