#include "allocator/base/assertions.h"

#include <stdlib.h>

#include "allocator/base/report.h"

void pw_check(bool holds, const char *function, const char *claim) {
    if (holds)
        return;
    pw_say("internal error in %s: %s", function, claim);
    abort();
}
