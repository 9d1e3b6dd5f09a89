/* What offload needs of the host pool, beyond the public functions. */
#pragma once

#include "offload/chunks.h"

/* A block in the given tier, with no room to grow added. NULL if the tier has none. A tier of
 * PW_TIERS gives what pageweave_host_allocate does. It goes back through pageweave_host_release. */
pageweave_status pw_host_lease(pw_tier tier, size_t size, void **pointer);

/* What could still be pinned if all idle chunks were traded in. */
size_t pw_host_pinned_room(void);

/* Pins the staging ring unless that has been tried, and keeps it for good. The size may be 0. */
pageweave_status pw_host_ring(char **memory, size_t *size);

pageweave_status pw_host_pool_empty(void);

/* Recounts the pool from scratch, and names the first mismatch. */
pageweave_status pw_host_pool_validate(void);

pageweave_status pw_host_record_stream(void *pointer, int device, CUstream stream, bool transient);
