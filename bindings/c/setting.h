#pragma once

#include "allocator/base/parse.h"

/* Parts of the setting, each the last of its kind, or empty. */
typedef struct {
    pw_text whole; /* without the quotes around it */
    pw_text ours, path, other;
    pw_text mistake; /* meant to name us */
} pw_backends;

__attribute__((visibility("default"))) void pageweave_find_backends(const char *setting,
                                                                    pw_backends *found);
