/* Errors and notices for the user. */
#pragma once

#include <stdatomic.h>

#include "allocator/base/paths.h"
#include "pageweave.h"

#define PW_PRINTF(at) __attribute__((format(printf, at, (at) + 1)))

enum { PW_MESSAGE_BYTES = 3072 };

/* Sets this thread's last error. The old one may be among the arguments. */
PW_PRINTF(1) void pw_set_error(const char *format, ...);
#define PW_FAIL(status, ...) (pw_set_error(__VA_ARGS__), (pageweave_status)(status))
#define PW_NO_METADATA() PW_FAIL(PAGEWEAVE_OUT_OF_HOST_MEMORY, "no host memory for bookkeeping")

/* Returns from the calling function if `call` fails. */
#define PW_TRY(call)                                                                               \
    do {                                                                                           \
        pageweave_status tried = (call);                                                           \
        if (tried != PAGEWEAVE_OK)                                                                 \
            return tried;                                                                          \
    } while (0)

/* For validators: returns an error that names the broken invariant. */
#define PW_VERIFY(condition)                                                                       \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "broken invariant in %s: %s", __func__,     \
                           #condition);                                                            \
    } while (0)

/* One line on standard error. */
PW_PRINTF(1) void pw_say(const char *format, ...);
#define PW_SAY_ONCE(...)                                                                           \
    do {                                                                                           \
        static atomic_flag said = ATOMIC_FLAG_INIT;                                                \
        if (!atomic_flag_test_and_set(&said))                                                      \
            pw_say(__VA_ARGS__);                                                                   \
    } while (0)

typedef struct {
    char text[32];
} pw_size_text;

pw_size_text pw_format_size(size_t bytes);
/* "1.50 GiB", valid to the end of the statement. */
#define PW_SIZE(bytes) (pw_format_size((size_t)(bytes)).text)
