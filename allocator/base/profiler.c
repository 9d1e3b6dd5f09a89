#include "allocator/base/profiler.h"

#include <stdatomic.h>

#include "pageweave.h"

static void *(*_Atomic begin_span)(const char *name);
static void (*_Atomic end_span)(void *span);

void pageweave_set_profiler(void *(*begin)(const char *name), void (*end)(void *span)) {
    end_span = end;
    begin_span = begin;
}

void *pw_profile_begin(const char *name) { return begin_span ? begin_span(name) : NULL; }

void pw_profile_end(void *span) {
    if (span)
        end_span(span);
}
