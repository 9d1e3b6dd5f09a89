#pragma once

#include <stdbool.h>
#include <string.h>

#include "allocator/base/units.h"
#include "pageweave.h"

static inline void pw_count_up(pageweave_counter *counter, size_t amount) {
    counter->current += (int64_t)amount;
    counter->added += (int64_t)amount;
    if (counter->current > counter->peak)
        counter->peak = counter->current;
}

static inline void pw_count_down(pageweave_counter *counter, size_t amount) {
    counter->current -= (int64_t)amount;
    counter->removed += (int64_t)amount;
}

/* The same for a size class and the total together. */
static inline void pw_class_up(pageweave_counter *classes, int size_class, size_t amount) {
    pw_count_up(&classes[PAGEWEAVE_ALL], amount);
    pw_count_up(&classes[size_class], amount);
}

static inline void pw_class_down(pageweave_counter *classes, int size_class, size_t amount) {
    pw_count_down(&classes[PAGEWEAVE_ALL], amount);
    pw_count_down(&classes[size_class], amount);
}

static inline void pw_counters_reset(pageweave_counter *counters, size_t count, unsigned what) {
    for (size_t i = 0; i < count; i++) {
        if (what & PAGEWEAVE_RESET_PEAKS)
            counters[i].peak = counters[i].current;
        if (what & PAGEWEAVE_RESET_TOTALS)
            counters[i].added = counters[i].removed = 0;
    }
}

/* The caller's struct may come from an older or a newer header than ours. */
static inline void pw_copy_stats(void *theirs, size_t their_size, const void *ours, size_t size) {
    memset(theirs, 0, their_size);
    memcpy(theirs, ours, pw_min(their_size, size));
}
