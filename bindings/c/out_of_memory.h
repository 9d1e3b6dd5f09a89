#pragma once

#include <stdbool.h>

#include "allocator/base/report.h"

/* Sets the last error to say which budget ran out and what would help, and returns
 * PAGEWEAVE_OUT_OF_DEVICE_MEMORY. Why overflow did not help, and the binding's `advice`, are
 * lines to add, or NULL. */
pageweave_status pw_explain(int ordinal, size_t size, const char *overflow_refusal,
                            const char *advice);
