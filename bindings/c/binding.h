#pragma once

#include <stdbool.h>

#include "pageweave.h"

/* Set before the first allocation, and then only read. */
extern pageweave_binding pw_binding;

static inline bool pw_is_trial(void) { return pw_binding.is_trial && pw_binding.is_trial(); }
