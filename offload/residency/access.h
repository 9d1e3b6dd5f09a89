/* The feed of what operators use. Time is counted in operators, and history.c predicts each
 * buffer's next use from the period before. */
#pragma once

#include "offload/residency/manager.h"

void pw_begin_operator(pageweave_manager *manager, uint64_t site);

/* As pageweave_buffer_access, with a scope open. */
pageweave_status pw_access(pageweave_buffer *buffer, uint64_t site, CUstream stream,
                           unsigned flags);
