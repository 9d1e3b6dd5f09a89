/* The linker sends the library's calls here. */
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>

#include "tests/c/support.h"

static atomic_uint countdown;
static atomic_bool is_lasting, fired;

void fail_host(unsigned nth, bool lasting) {
    is_lasting = lasting;
    countdown = nth;
}

bool host_fault_fired(void) { return fired; }

static bool is_due(void) {
    if (!countdown)
        return false;
    bool due = countdown == 1;
    countdown -= !(due && is_lasting);
    if (due)
        fired = true;
    return due;
}

/* NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses): the linker's names */
#define WRAP(type, name, failure, parameters, arguments)                                           \
    type __real_##name parameters;                                                                 \
    __attribute__((visibility("default"))) type __wrap_##name parameters;                          \
    type __wrap_##name parameters { return is_due() ? failure : __real_##name arguments; }

WRAP(void *, malloc, NULL, (size_t size), (size))
WRAP(void *, calloc, NULL, (size_t count, size_t size), (count, size))
WRAP(void *, realloc, NULL, (void *old, size_t size), (old, size))
WRAP(int, pthread_create, EAGAIN,
     (pthread_t * thread, const pthread_attr_t *attributes, void *(*body)(void *), void *argument),
     (thread, attributes, body, argument))
/* NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses) */
