/* Putting blocks into homes, and moving homes between the GPU and the host. This is mechanism
 * alone: the residency manager decides when. All but the first take the GPU's lock themselves.
 * Those that are given a stream need the context entered. */
#pragma once

#include "allocator/types.h"

/* More flags for pw_block_allocate_at. Without waiting, free pages cannot be traded for a home's.
 */
#define PW_ON_HOST (1U << 16)
#define PW_WITHOUT_WAITING (1U << 17)

/* As pw_place: at the reserved address that the block has, or else in a home of its own. A home
 * that has memory already keeps it, wherever that is. May release the lock. */
pageweave_status pw_place_in_home(pw_device *device, pw_block *block, unsigned flags);

pageweave_status pw_address_reserve(pw_device *device, size_t size, pw_home_use use,
                                    uintptr_t *address, bool *is_fresh);
void pw_address_release(pw_device *device, uintptr_t address);

/* Whether the driver can put host pages behind the GPU's addresses. The first call tries it out, on
 * a stream that the caller lends. */
bool pw_has_host_pages(pw_device *device, CUstream stream);

typedef struct {
    size_t on_gpu;   /* bytes */
    size_t stuck;    /* of those, what could not migrate if the block kept its address */
    pw_stretch home; /* empty if it has none */
    int64_t age;     /* how many blocks have been allocated since */
} pw_block_state;

/* This and the next three do nothing for other memory, such as a block that has overflowed. */
pw_block_state pw_block_state_of(const void *pointer);

/* The block keeps its address from now on, and unless it is wired, what can migrate may. */
void pw_block_fix(const void *pointer, bool wired);
void pw_block_unfix(const void *pointer);

/* Notes a use. It fails if the driver has left the block's home unusable, and does so again. */
pageweave_status pw_block_touch(const void *pointer);

typedef struct {
    size_t movable_bytes;  /* on the GPU */
    pw_stretch coldest;    /* of those homes; empty if there is none */
    pw_stretch hottest;    /* of those on the host */
    bool hottest_was_used; /* since it went there */
} pw_homes_survey;

pw_homes_survey pw_survey_homes(pw_device *device);

/* Replaces the memory behind the home at `start`, and copies the data on `stream`. No other thread
 * may give the GPU work on it meanwhile. Does nothing if the home has gone or is there already. */
pageweave_status pw_home_migrate(pw_device *device, uintptr_t start, bool to_host, CUstream stream);
