/* Finding GPU memory for parts and windows. Hold no lease. Each gives NULL if there is none. */
#pragma once

#include "offload/residency/manager.h"

/* Rows are about to be copied to a block of this size, for which parts should leave room. */
void pw_note_temporary(pageweave_manager *manager, size_t size);

/* For a part that is only worth keeping: it displaces nothing that is needed in each period.
 * `temporary` is the size of the block that it will be copied to, which exists already. */
void *pw_room_for_part(pageweave_manager *manager, size_t size, size_t temporary, CUstream stream);

/* For a block that an operator needs. */
void *pw_room_at_any_cost(pageweave_manager *manager, size_t size, CUstream stream);
