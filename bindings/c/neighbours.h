/* Other processes and other GPUs, as NVML sees them. It needs no context on any GPU. */
#pragma once

#include "allocator/base/writer.h"

/* Writes "python (pid 12, 3.00 GiB), ..." for the other processes on the GPU, largest first,
 * and returns what they hold together, if NVML can tell that. */
#define PW_UNKNOWN_SHARE SIZE_MAX
size_t pw_name_other_processes(int ordinal, pw_writer *out);

/* 0 if that cannot be found out. */
size_t pw_free_on_gpu(int ordinal);
