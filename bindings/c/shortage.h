#pragma once

#include "offload/host/overflow.h"

typedef struct {
    int ordinal;
    size_t size;
    pw_overflow_refusal overflow;
    bool is_capturing;
} pw_failed_request;

/* Makes this the thread's last shortage, sets the last error from its facts, and returns
 * PAGEWEAVE_OUT_OF_DEVICE_MEMORY. Hold no lock. */
pageweave_status pw_out_of_memory(pw_failed_request request);
