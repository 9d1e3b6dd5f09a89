/* An announced use of a paged buffer. */
#pragma once

#include "offload/residency/manager.h"

/* As pageweave_buffer_access, with a scope open. */
pageweave_status pw_access(pageweave_buffer *buffer, uint64_t site, CUstream stream,
                           unsigned flags);
