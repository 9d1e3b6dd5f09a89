/* Spans for the binding's profiler. */
#pragma once

/* NULL if nobody is listening. The name must last. */
void *pw_profile_begin(const char *name);
void pw_profile_end(void *span);
