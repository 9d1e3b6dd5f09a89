#include "allocator/base/assertions.h"

#include <stdlib.h>

#include "allocator/base/lock.h"
#include "allocator/base/report.h"

_Thread_local unsigned pw_ranks_held;

void pw_check(bool holds, const char *function, const char *claim) {
    if (holds)
        return;
    pw_say("internal error in %s: %s", function, claim);
    abort();
}
