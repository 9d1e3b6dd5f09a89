/* Choosing the one setting that would finish a job, from what is known when it fails.
 *
 * A failure shows only the first shortage, so the setting covers later ones too: paging for any
 * tensor, and overflow for one operator that exceeds the GPU. Neither costs anything until it is
 * needed. lean changes rounding, so it is added only where those two would not do. */
#pragma once

#include "bindings/c/account.h"
#include "offload/host/overflow.h"

typedef struct {
    const pw_options *options;
    pageweave_job job;
    pw_account gpu, host;
    size_t size;     /* of the request */
    size_t capacity; /* what pageweave may have of the GPU, headroom aside */
    size_t overflowed;
    pw_overflow_refusal overflow;
    bool host_was_full;           /* host_limit, that is */
    bool host_pages_were_refused; /* by the driver, so overflow would be too */
    bool is_paging;
    bool keeps_growing; /* one tensor, to a size that nobody knows */
} pw_shortage;

typedef struct {
    enum { PW_FINISHES, PW_MAY_FINISH, PW_NOTHING_FINISHES } outlook;

    /* What to change. */
    bool pages, lean, overflows, lifts_pinned_limit;
    size_t host_limit; /* or 0 */

    size_t room;                  /* on the host, for this process */
    bool cannot_pin, may_not_pin; /* enough for the request; for all of its operator */
    bool state_exceeds_room;      /* so smaller inputs would not help */
} pw_remedy;

/* Where one operator may exceed the GPU, it asks the driver how much can be pinned. */
pw_remedy pw_choose_remedy(const pw_shortage *shortage);
