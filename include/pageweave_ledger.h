/* The first release's names. This is a part of pageweave.h: include that.
 *
 * A ledger is a manager whose owner, the keeper, asks for its actions: after each save, claim and
 * flush it runs errands until there are none. A parcel is a buffer. Calls on one parcel must not
 * overlap, and a stream must outlive the parcels it was named for. */
#pragma once

typedef struct pageweave_ledger pageweave_ledger;
typedef struct pageweave_parcel pageweave_parcel;

/* A ledger lasts as long as the process. Opening the first pins the staging ring. */
PAGEWEAVE_API pageweave_status pageweave_ledger_open(pageweave_ledger **ledger, int device);

/* Has every copy out finish, in stream order, in the errands that follow. */
PAGEWEAVE_API void pageweave_ledger_flush(pageweave_ledger *ledger);

typedef enum {
    PAGEWEAVE_NO_ERRAND,
    PAGEWEAVE_SEND,         /* call pageweave_parcel_send */
    PAGEWEAVE_SEND_IF_IDLE, /* the same, if nothing else refers to the data */
    PAGEWEAVE_RELEASE,      /* call pageweave_parcel_release, then free the device memory */
    PAGEWEAVE_FETCH,        /* allocate device memory, then call pageweave_parcel_fetch */
} pageweave_errand;

/* Sets `tag` to that of the parcel meant. The keeper may pass over any errand. */
PAGEWEAVE_API pageweave_errand pageweave_next_errand(pageweave_ledger *ledger, uint64_t *tag);

/* For a ledger of PAGEWEAVE_MOVE_WHEN_NEEDED parcels in pageweave's own blocks. When the card is
 * short, the allocating thread calls `run_errands`, with no lock of the library's held. */
PAGEWEAVE_API void pageweave_ledger_answer_shortages(pageweave_ledger *ledger,
                                                     void (*run_errands)(pageweave_ledger *ledger));

PAGEWEAVE_API pageweave_status pageweave_parcel_open(pageweave_parcel **parcel,
                                                     pageweave_ledger *ledger, size_t size,
                                                     uint64_t tag);

/* Afterwards the device memory may be freed, as after a release. */
PAGEWEAVE_API pageweave_status pageweave_parcel_close(pageweave_parcel *parcel);

/* Notes that the data, now on the device, will be claimed later. Parcels are expected back in the
 * reverse order of their last saves; consecutive saves of equal `rank` are wanted together. */
PAGEWEAVE_API pageweave_status pageweave_parcel_save(pageweave_parcel *parcel,
                                                     pageweave_urgency urgency, uint64_t rank,
                                                     unsigned flags);

/* Copies the data out, after all that `stream` has been given. Past host_limit this fails with
 * PAGEWEAVE_OUT_OF_HOST_MEMORY, and the data stays on the card. Another thread may overtake an
 * errand, so this does nothing for a saved parcel that no longer waits to be sent. */
PAGEWEAVE_API pageweave_status pageweave_parcel_send(pageweave_parcel *parcel, const void *source,
                                                     pageweave_stream stream);

/* Makes the stream of the last send or fetch wait for that copy, so that the device memory can be
 * freed in its order. Fails with PAGEWEAVE_OUT_OF_HOST_MEMORY if the host has no copy. */
PAGEWEAVE_API pageweave_status pageweave_parcel_release(pageweave_parcel *parcel);

/* Starts copying the data back, into memory that was allocated on `stream`. */
PAGEWEAVE_API pageweave_status pageweave_parcel_fetch(pageweave_parcel *parcel, void *target,
                                                      pageweave_stream stream);

/* Makes the data ready for `stream`. Released data is fetched into `target` first, unless that is
 * NULL because the keeper has the data after all. */
PAGEWEAVE_API pageweave_status pageweave_parcel_claim(pageweave_parcel *parcel, void *target,
                                                      pageweave_stream stream);
