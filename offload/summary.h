#pragma once

/* Arranges, once, for the counters to be printed when the process exits. */
void pw_summarize_at_exit(void);
