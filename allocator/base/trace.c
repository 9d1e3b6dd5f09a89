#include "allocator/base/trace.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "allocator/base/context.h"

enum { LONGEST_LINE = 128 };

/* Not stdio: a forked child would write out its copy of the buffer a second time. */
static pw_mutex lock = PW_MUTEX(PW_RANK_TRACE);
static int file = -1;
static char buffer[1 << 16];
static size_t buffered;
static bool exiting, broken;
static atomic_bool is_open;

static void flush(void) {
    for (size_t done = 0; done < buffered && !broken;) {
        ssize_t written = write(file, buffer + done, buffered - done);
        if (written >= 0) {
            done += (size_t)written;
        } else if (errno != EINTR) {
            pw_say("the trace ends early: %s", strerror(errno));
            broken = true;
        }
    }
    buffered = 0;
}

static void end_line(void) {
    if (exiting || buffered + LONGEST_LINE > sizeof buffer)
        flush();
}

static void flush_at_exit(void) {
    if (pw_forked)
        return;
    pw_lock(&lock);
    exiting = true;
    flush();
    pw_unlock(&lock);
}

pageweave_status pw_trace_open(const char *path) {
    if (is_open)
        return PAGEWEAVE_OK;
    /* Never overwrite: the file may be an earlier run's, or another rank's. */
    char name[PATH_MAX + 16];
    snprintf(name, sizeof name, "%s", path);
    for (unsigned number = 1;; number++) {
        file = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (file >= 0)
            break;
        if (errno != EEXIST)
            return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "cannot write the trace to %s: %s", name,
                           strerror(errno));
        snprintf(name, sizeof name, "%s.%u", path, number);
    }
    if (strcmp(name, path) != 0)
        pw_say("%s exists, so this trace goes to %s", path, name);
    buffered = (size_t)snprintf(buffer, sizeof buffer, "# pageweave trace 1\n");
    atexit(flush_at_exit);
    is_open = true;
    return PAGEWEAVE_OK;
}

PW_OFF_PATH void pw_trace(char operation, uintptr_t address, size_t bytes, int device,
                          const void *stream) {
    pw_lock(&lock);
    buffered +=
        (size_t)snprintf(buffer + buffered, LONGEST_LINE, "%c,%" PRIuPTR ",%zu,%" PRIuPTR ",%d\n",
                         operation, address, bytes, (uintptr_t)stream, device);
    end_line();
    pw_unlock(&lock);
}

void pageweave_mark_step(void) {
    if (pw_forked || !is_open)
        return;
    pw_lock(&lock);
    buffered += (size_t)snprintf(buffer + buffered, LONGEST_LINE, "s\n");
    end_line();
    pw_unlock(&lock);
}
