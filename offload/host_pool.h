#pragma once

#include "allocator/base/report.h"

/* Recounts the pool from scratch, and names the first mismatch. */
pageweave_status pw_host_pool_validate(void);
