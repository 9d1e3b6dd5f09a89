#include "tests/c/disk_faults.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>

#include "tests/c/support.h"

static const struct {
    const char *setting, *words;
} faults[DISK_FAULT_KINDS] = {
    [DISK_FULL_AT_RESERVATION] = {"full", "No space left on device"},
    [DISK_FULL_AT_WRITE] = {"full_at_write", "to the disk: No space left on device"},
    [DISK_WRITE_ERROR] = {"write_error", "to the disk: Input/output error"},
    [DISK_READ_ERROR] = {"read_error", "from the disk: Input/output error"},
    [DISK_SHORT_READ] = {"short_read", "a short read"},
    [DISK_CHANGED_DATA] = {"changed", "came back from the disk changed"},
};

static int64_t fired_before;

void fail_disk(disk_fault kind, unsigned nth, bool lasting) {
    char setting[64];
    snprintf(setting, sizeof setting, "disk_fault:%s/%u%s", faults[kind].setting, nth,
             lasting ? "+" : "");
    if (nth)
        fired_before = counter("disk_faults");
    simgpu_configure(setting);
}

bool disk_fault_fired(void) { return counter("disk_faults") > fired_before; }

const char *disk_fault_words(disk_fault kind) { return faults[kind].words; }

static int lacked_flag;

void lack_open_flag(int flag) { lacked_flag = flag; }

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker sends the library's calls here */
int __real_open(const char *path, int flags, ...);
int __real_fcntl(int file, int command, ...);
__attribute__((visibility("default"))) int __wrap_fcntl(int file, int command, ...);

int open_unless_lacking(const char *path, int flags, unsigned mode) {
    if ((flags & O_TMPFILE) != O_TMPFILE || lacked_flag != O_TMPFILE)
        return __real_open(path, flags, mode);
    errno = EOPNOTSUPP;
    return -1;
}

int __wrap_fcntl(int file, int command, ...) {
    va_list rest;
    va_start(rest, command);
    long argument = va_arg(rest, long);
    va_end(rest);
    if (command != F_SETFL || lacked_flag != O_DIRECT || !(argument & O_DIRECT))
        return __real_fcntl(file, command, argument);
    errno = EINVAL;
    return -1;
}
/* NOLINTEND(bugprone-reserved-identifier) */
