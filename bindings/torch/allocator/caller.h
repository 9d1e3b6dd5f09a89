/* What can be told about a request from the thread that makes it. */
#pragma once

#include <cstddef>

namespace pageweave {

/* PAGEWEAVE_ACTIVATION, or 0. */
unsigned activation_flag(size_t size);

/* Whether cuDNN wants a workspace, and would try another algorithm if it got none. */
int is_cudnn_trial();

} // namespace pageweave
