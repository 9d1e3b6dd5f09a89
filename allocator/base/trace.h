/* Records GPU allocations in the file that the trace option names (docs/traces.md). */
#pragma once

#include "allocator/base/report.h"

/* Opens the file, unless that has been done. The caller serialises calls. */
pageweave_status pw_trace_open(const char *path);

void pw_trace(char operation, uintptr_t address, size_t bytes, int device, const void *stream);
