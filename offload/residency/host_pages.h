/* Which escaped data lies on the GPU, and which in host pages.
 *
 * Kernels can use both, so this is a matter of room and speed alone. All but the last function
 * need a scope open. */
#pragma once

#include "allocator/migration.h"
#include "offload/residency/manager.h"

/* What the manager can use of the GPU, also before the first shortage has shown that. */
size_t pw_capacity(pageweave_manager *manager);

bool pw_can_map_host_pages(pageweave_manager *manager);

/* Whether so many more escaped bytes should be on the GPU. */
bool pw_belongs_on_gpu(pageweave_manager *manager, size_t size);

/* Tells the user, once, that host pages are in use. */
void pw_announce_host_pages(const pageweave_manager *manager);

/* Fails unless host_limit has room for so many bytes of host pages. */
pageweave_status pw_make_host_room(size_t size, bool may_wait);

/* Migrates the coldest homes to the host, until `bytes` are freed or none can go. Where the job
 * would otherwise fail, it should `insist`, and wait longer for other threads. */
pageweave_status pw_demote(pageweave_manager *manager, size_t bytes, bool insist);

/* Brings one home back to the GPU, evicting paged buffers for it. It stays if there is no room. */
pageweave_status pw_promote(pageweave_manager *manager, pw_stretch home);

/* Does that to the hottest home on the host, if it is due. It costs little while none is. */
pageweave_status pw_promote_if_due(pageweave_manager *manager);

/* The `relieve` function of a manager. A shortage of SIZE_MAX leaves escaped data be. */
pageweave_status pw_relieve(pageweave_manager *manager);
