/* What can be told about a request from the thread that makes it. */
#pragma once

#include <cstddef>

#include "pageweave.h"

namespace pageweave {

/* PAGEWEAVE_ACTIVATION, or 0. */
unsigned activation_flag(size_t size);

/* Whether cuDNN wants a workspace, and would try another algorithm if it got none. */
int is_cudnn_trial();

/* Python's part in the error for a request that failed. */
void survey_job(int device, size_t size, pageweave_job *job);
void report_failure(const char *error);

} // namespace pageweave
