/* A residency manager: one owner's buffers on one GPU.
 *
 * The manager's lock guards its queues and its forecast. A thread that works on a buffer leases it
 * instead, as a kernel marks a page busy, and may then wait for a transfer and call the owner. It
 * never holds two leases, and calls nothing that could want one. The leaseholder may read the
 * buffer's entry without the lock. */
#pragma once

#include "offload/copy/host_copy.h"
#include "offload/residency/forecast.h"
#include "offload/residency/history.h"
#include "offload/residency/streams.h"

/* What saves.c remembers of a buffer, and of a manager. */
typedef struct {
    int count, acquisitions; /* the second are of those saves, in this pass */
    uint64_t last_pass;      /* the last backward pass that acquired it */
} pw_saved;

typedef struct {
    uint64_t ranks, last_rank; /* how often the rank has changed, and to what */
    uint64_t pass, reached; /* the number of the backward pass, and the time that it has got to */
    uint64_t last_miss;     /* the round of the last acquisition, if that was not prefetched */
    uint64_t last_flush;    /* a round */
} pw_saves;

/* What usage.c remembers of a buffer. A visit is a run of uses of its rows that belong together. */
typedef struct {
    size_t visits;                  /* since it was last used whole */
    size_t usual_visits;            /* that came between two such uses, if they were few */
    int prompts;                    /* whole uses in a row that have followed many visits */
    uint64_t bytes_used;            /* the manager's count, at its last use */
    size_t last_offset;             /* of that use's rows */
    size_t covered, covered_before; /* by the visit, and by the last one; 0 after a whole use */
    pw_prediction next_visit;       /* with no time if the history has not heard of this one */
    size_t overhead;                /* of using it by rows, since its state last changed */
    uint64_t successor;             /* the serial number of the sparse buffer that is used next */
    pw_recurrence recurrence;
} pw_usage;

/* What parts.c and part_room.c remember of a manager. */
typedef struct {
    pw_node *by_address;     /* the parts that have memory */
    size_t temporary;        /* the largest block that rows have lately been copied to */
    uint64_t temporary_time; /* when that was */
} pw_parts;

/* What reclaim.c remembers of a manager. */
typedef struct {
    uint64_t next; /* a time */
    atomic_bool is_due;
    atomic_size_t dropped;  /* in spare copies, by which the store has not shrunk yet */
    uint64_t watched_since; /* a time */
    size_t least_room;      /* in RAM, since then */
    size_t refused;         /* promotions since then, for lack of room */
    size_t promotable;      /* what may still return from the disk to RAM */
} pw_review;

struct pageweave_buffer {
    pw_entry entry; /* first, so that the policy's answer leads back to its buffer */
    pageweave_manager *manager;
    void *storage; /* the owner's */

    /* The feeds', under the manager's lock. */
    pw_saved saved;
    uint64_t last_use; /* its place in the history */
    pw_usage usage;

    /* Under the manager's lock. A part is queued as a buffer, but has no storage or host copy. */
    pw_node *parts; /* by offset */
    bool is_part;

    /* Blocks that a failed transfer may still be filling. Nothing more is started until it stops.
     */
    void *_Atomic abandoned_part, *_Atomic abandoned_window;

    /* The leaseholder's, or the lock holder's while the buffer is not leased. */
    pw_host_copy *copy;          /* unless it is dirty */
    pageweave_window *unwritten; /* has changes that the driver would not copy to the host yet */
    pw_users users;
    pw_event *settled; /* follows its last transfer, for users other than the one that joined it */
    size_t stuck;      /* of an escaped buffer: about what it keeps of the GPU for good */
    bool anchor_used_last; /* so that it need not wait for `settled` again */
    bool may_have_home;    /* it has escaped or been placed, so its block hears of accesses */
    bool restored;         /* its memory is no longer what the program made */

    const void *escaped_address; /* NULL unless it has; changed under both the lease and the lock */

    /* For the account, which reads them without a lease. */
    _Atomic pageweave_kind use; /* the kind of its block, kept for while it has none */
    const char *_Atomic taker;  /* of its address, or NULL */
    atomic_size_t copied;       /* the size of its last host copy */
};

struct pageweave_manager {
    pw_mutex lock;
    pthread_cond_t returned;
    pw_queues queues;
    pw_forecast forecast;
    pw_saves saves;
    pw_history history;               /* with no log, unless the owner answers shortages */
    uint64_t found_writing[PW_KINDS]; /* the last round in which a write-back had not ended */
    pw_parts parts;
    pw_review review;
    bool is_demoting;     /* to make way for the next write-back */
    uint64_t bytes_used;  /* adds up the size of each use's buffer */
    uint64_t last_sparse; /* the serial number of the sparse buffer that was used last */
    pw_channel *channels;
    pw_context *context;
    pageweave_owner owner;

    /* Carries out actions until there are none. NULL unless the manager answers shortages. */
    pageweave_status (*_Atomic relieve)(pageweave_manager *manager);
    pageweave_manager *opened_before;

    /* The owner has been woken, and no work is left from before it opened its buffers. */
    atomic_bool awake;
    atomic_size_t stuck;

    /* After an attempt to migrate escaped data: the round before which none is brought back. */
    _Atomic uint64_t lull_until;
    atomic_bool threads_were_busy, pinning_was_refused;
};

/* Managers are never closed. Opening the first pins the staging ring. */
pageweave_status pw_manager_open(pageweave_manager **manager, int device,
                                 const pageweave_owner *owner);

/* Goes through those of all GPUs, from NULL to NULL. */
pageweave_manager *pw_manager_after(const pageweave_manager *manager);

/* The policy's next action, with its buffer leased. An action that is not carried out is not
 * offered again in this round. Needs a scope open. */
pw_action pw_manager_next_action(pageweave_manager *manager);

void pw_lease(pageweave_buffer *buffer);
void pw_return(pageweave_buffer *buffer);

/* Takes the manager's lock at a moment when the buffer is not leased. */
void pw_lock_unleased(pageweave_buffer *buffer);

/* Ends an acquisition, an access or a window. It needs no lease. */
void pw_buffer_end_use(pageweave_buffer *buffer);

/* NULL if that buffer has been closed. */
pageweave_buffer *pw_lease_by_serial(pageweave_manager *manager, uint64_t serial);

/* These need the buffer leased. The second is for a copy that has moved while the state stayed. */
void pw_move(pageweave_buffer *buffer, pw_state state);
void pw_note_copy_place(pageweave_buffer *buffer);

/* It needs the buffer leased, or in use. */
void pw_wire(pageweave_buffer *buffer);

/* What these learn of the GPU and the host informs the policy. */
void pw_note_full_device(pageweave_manager *manager);
void pw_note_full_host(pageweave_manager *manager);
void pw_note_no_way_made(pageweave_manager *manager);

/* As pw_belongs_on_disk. */
bool pw_prefers_disk(pageweave_buffer *buffer);

/* Whether a copy of that size should return from the disk to RAM. If so, it counts as promoted. */
bool pw_claim_promotion(pageweave_manager *manager, size_t size);

/* Whether some manager on the GPU answers shortages. */
bool pw_answers_shortages(int device);

/* What this thread's shortage still lacks, or 0 if it has none. */
size_t pw_shortage_left(pageweave_manager *manager);

/* Has those managers free about `bytes`, and sets `freed` to what they did. Hold no lock. */
pageweave_status pw_relieve_shortage(int device, size_t bytes, size_t *freed);

/* The same for what a block of `size` lacks. */
pageweave_status pw_relieve_for_block(int device, size_t size, size_t *freed);

typedef struct {
    const char *name;
    size_t bytes; /* on the GPU */
} pw_taker;

enum { PW_MOST_TAKERS = 64 };

typedef struct {
    size_t evicted[PAGEWEAVE_KINDS], on_disk[PAGEWEAVE_KINDS]; /* the first are in RAM */
    size_t spare, spare_on_disk;                 /* host copies of what is on the GPU too */
    size_t escaped;                              /* what escaped buffers have on the GPU */
    pw_taker takers[PW_MOST_TAKERS];             /* of their addresses, in no order */
    bool host_was_full;                          /* in the last shortage of a manager that pages */
    bool threads_were_busy, pinning_was_refused; /* so that escaped buffers could not migrate */
} pw_whereabouts;

/* Adds those of all the GPU's managers. */
void pw_tally_buffers(int device, pw_whereabouts *found);

pageweave_status pw_managers_validate(void);
