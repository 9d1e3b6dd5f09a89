#pragma once

#include "allocator/base/options.h"

/* Under `verbose`, arranges once for the counters to be printed when the process exits. */
void pw_summarize_at_exit(const pw_options *options);
