/* These take the C library's names inside the test program, and are hidden from other objects. */
#include "tests/c/stand_ins.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>

enum { MOST_HIDDEN = 4, ABORTED = 86 };

#define ABSENT "pageweave-absent"

static struct {
    const char *name;
    const symbol *symbols;
    int count;
} library;

static const char *hidden[MOST_HIDDEN], *caller;
static int hidden_count;
static bool has_caller;
static const char *_Atomic failing;
static atomic_int failing_error;

void stand_in(const char *name, const symbol *symbols, int count) {
    library.name = name;
    library.symbols = symbols;
    library.count = count;
}

void hide(const char *name) {
    ck_assert_int_lt(hidden_count, MOST_HIDDEN);
    hidden[hidden_count++] = name;
}

void pretend_caller(const char *path) {
    has_caller = true;
    caller = path;
}

void fail_system(const char *function, int error) {
    failing_error = error;
    failing = function;
}

bool system_fault_fired(void) { return !failing; }

/* A real search for something absent also leaves a message for dlerror. */
static const char *unless_hidden(const char *name) {
    for (int i = 0; name && i < hidden_count; i++)
        if (!strcmp(name, hidden[i]))
            return ABSENT;
    return name;
}

static void *real_dlsym(void *handle, const char *name) {
    const char *versions[] = {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"};
    void *found = NULL, *(*real)(void *, const char *) = NULL;
    for (int i = 0; !found && i < COUNT(versions); i++)
        found = dlvsym(RTLD_NEXT, "dlsym", versions[i]);
    memcpy(&real, &found, sizeof real);
    return real(handle, name);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): these are declarations */
#define REPLACE(type, name, parameters)                                                            \
    type replaced_##name parameters __asm__(#name);                                                \
    type replaced_##name parameters
#define FIND_REAL(name)                                                                            \
    __typeof__(replaced_##name) *real = NULL;                                                      \
    memcpy(&real, &(void *){real_dlsym(RTLD_NEXT, #name)}, sizeof real)
#define FALLIBLE(type, name, parameters, arguments)                                                \
    REPLACE(type, name, parameters) {                                                              \
        FIND_REAL(name);                                                                           \
        return is_due(#name) ? -1 : real arguments;                                                \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

REPLACE(void *, dlsym, (void *handle, const char *name)) {
    if (handle != &library)
        return real_dlsym(handle, unless_hidden(name));
    void *found = NULL;
    for (int i = 0; i < library.count; i++)
        if (!strcmp(name, library.symbols[i].name))
            memcpy(&found, &library.symbols[i].address, sizeof found);
    return found ? found : real_dlsym(RTLD_DEFAULT, ABSENT);
}

REPLACE(void *, dlopen, (const char *name, int flags)) {
    FIND_REAL(dlopen);
    bool stands_in = name && library.name && !strcmp(name, library.name);
    return stands_in ? &library : real(unless_hidden(name), flags);
}

REPLACE(int, dladdr, (const void *address, Dl_info *place)) {
    FIND_REAL(dladdr);
    *place = (Dl_info){.dli_fname = caller};
    return has_caller ? caller != NULL : real(address, place);
}

static bool is_due(const char *function) {
    const char *wanted = failing;
    if (!wanted || strcmp(wanted, function) != 0 ||
        !atomic_compare_exchange_strong(&failing, &wanted, NULL))
        return false;
    errno = failing_error;
    return true;
}

FALLIBLE(ssize_t, getrandom, (void *bytes, size_t size, unsigned flags), (bytes, size, flags))
FALLIBLE(int, socket, (int domain, int type, int protocol), (domain, type, protocol))
FALLIBLE(int, bind, (int file, const void *address, unsigned size), (file, address, size))
FALLIBLE(int, listen, (int file, int backlog), (file, backlog))
FALLIBLE(int, accept4, (int file, void *address, unsigned *size, int flags),
         (file, address, size, flags))
FALLIBLE(int, connect, (int file, const void *address, unsigned size), (file, address, size))
FALLIBLE(int, getsockopt, (int file, int level, int name, void *value, unsigned *size),
         (file, level, name, value, size))
FALLIBLE(int, setsockopt, (int file, int level, int name, const void *value, unsigned size),
         (file, level, name, value, size))
FALLIBLE(ssize_t, send, (int file, const void *bytes, size_t size, int flags),
         (file, bytes, size, flags))
FALLIBLE(ssize_t, recvmsg, (int file, void *message, int flags), (file, message, flags))

static void leave_aborted(int number) {
    (void)number;
    leave_child(ABORTED);
}

bool aborts(void (*body)(void *), void *argument) {
    struct sigaction before;
    sigaction(SIGABRT, &(struct sigaction){.sa_handler = leave_aborted}, &before);
    int status = in_child(body, argument);
    sigaction(SIGABRT, &before, NULL);
    ck_assert_msg(WIFEXITED(status) && (!status || WEXITSTATUS(status) == ABORTED),
                  "the child ended with status %d", status);
    return status;
}
