/* Assertions in three tiers, chosen by PW_DEBUG when the library is built.
 *
 * PW_CHECK   Always. Carrying on would corrupt a tensor.
 * PW_ASSERT  From PW_DEBUG=1. A local fact, or the order of locks.
 * PW_AUDIT   From PW_DEBUG=2. A validator, which recounts a whole structure. */
#pragma once

#include <stdbool.h>

#include "allocator/base/paths.h"
#include "pageweave.h"

#ifndef PW_DEBUG
#define PW_DEBUG 0
#endif

/* Aborts the process, naming the claim, unless it holds. */
void pw_check(bool holds, const char *function, const char *claim);

#define PW_CHECK(claim) pw_check(claim, __func__, #claim)
#define PW_ASSERT(claim) ((void)(PW_DEBUG >= 1 && (PW_CHECK(claim), true)))
#define PW_AUDIT(validation)                                                                       \
    ((void)(PW_DEBUG >= 2 &&                                                                       \
            (pw_check((validation) == PAGEWEAVE_OK, __func__, pageweave_last_error()), true)))
