#pragma once

#include <stdbool.h>

#include "allocator/base/report.h"

/* Sets the last error to say which budget ran out and what would help, and returns
 * PAGEWEAVE_OUT_OF_DEVICE_MEMORY. If `overflow_refused`, the last error so far says why. `advice`
 * is the binding's own line, or NULL. */
pageweave_status pw_explain(int ordinal, size_t size, bool overflow_refused, const char *advice);
