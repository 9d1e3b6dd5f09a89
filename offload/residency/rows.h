/* Giving an operator some rows of a paged buffer: side by side, or in a window that has the
 * buffer's own layout. What a window changes is written through to the host as it closes, so the
 * host copy and the parts stay current. These are the public functions, and all but the last need a
 * scope. */
#pragma once

#include "offload/residency/manager.h"

pageweave_status pw_read_rows(pageweave_buffer *buffer, pageweave_rows rows, void *target,
                              CUstream stream);
pageweave_status pw_window_open(pageweave_window **window, void **origin, pageweave_buffer *buffer,
                                pw_stretch shown, pageweave_rows rows, CUstream stream,
                                unsigned flags);
void pw_window_close(pageweave_window *window);
