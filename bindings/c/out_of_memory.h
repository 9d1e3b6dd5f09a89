#pragma once

#include "offload/host/overflow.h"

/* Sets the last error to say which budget ran out and what would help, and returns
 * PAGEWEAVE_OUT_OF_DEVICE_MEMORY. The binding's `advice` is a line to add, or NULL. */
pageweave_status pw_out_of_memory(int ordinal, size_t size, pw_overflow_refusal overflow,
                                  const char *advice);
