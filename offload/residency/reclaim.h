/* Giving offload's RAM back to the machine: dropping spare copies, demoting others to the disk, and
 * shrinking the store. It never calls an owner, so any thread may do it at any time.
 *
 * These may wait for transfers and for the disk. Hold no lock and no lease. */
#pragma once

#include "offload/residency/manager.h"

/* Gives back about that much, or as much as it can. */
pageweave_status pw_reclaim(size_t bytes);

/* Gives back the memory that holds nothing. */
pageweave_status pw_reclaim_idle(void);

/* The same, after dropping every spare copy. It also gives back the disk's unused space. */
pageweave_status pw_reclaim_spare(void);

/* Drops the spare copies that save no traffic, and finds RAM for the copies that the job reads from
 * the disk. Call it while the manager's review is due. */
pageweave_status pw_review_copies(pageweave_manager *manager);
