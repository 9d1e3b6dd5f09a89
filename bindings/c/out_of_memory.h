#pragma once

#include "offload/host/overflow.h"

/* Sets the last error to say where the memory went, what ran out and which setting would finish the
 * job. Returns PAGEWEAVE_OUT_OF_DEVICE_MEMORY. Hold no lock. */
pageweave_status pw_out_of_memory(int ordinal, size_t size, pw_overflow_refusal overflow);

/* The same during a capture, in which the job cannot be surveyed. */
pageweave_status pw_graph_does_not_fit(int ordinal, size_t size);
