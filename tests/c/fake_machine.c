/* The linker sends the library's calls to open here. */
#include "tests/c/fake_machine.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/c/disk_faults.h"
#include "tests/c/support.h"

enum { MOST_FILES = 32 };

typedef struct {
    char path[128], text[512];
    bool exists;
} fake_file;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static fake_file files[MOST_FILES];

static void lock_files(void) { pthread_mutex_lock(&lock); }

static void unlock_files(void) { pthread_mutex_unlock(&lock); }

/* The file of that path, or else the first unused one. */
static fake_file *slot_for(const char *path) {
    fake_file *file = files;
    while (file->path[0] && strcmp(file->path, path) != 0)
        if (++file == files + MOST_FILES)
            abort();
    return file;
}

void set_machine_file(const char *path, const char *text) {
    lock_files();
    fake_file *file = slot_for(path);
    snprintf(file->path, sizeof file->path, "%s", path);
    snprintf(file->text, sizeof file->text, "%s", text ? text : "");
    file->exists = text;
    unlock_files();
}

void set_machine_ram(size_t total, size_t available) {
    char text[128];
    snprintf(text, sizeof text, "MemTotal: %zu kB\nMemFree: 0 kB\nMemAvailable: %zu kB\n",
             total / KIB, available / KIB);
    set_machine_file("/proc/meminfo", text);
}

__attribute__((constructor)) static void begin_with_plenty(void) {
    pthread_atfork(lock_files, unlock_files, unlock_files);
    set_machine_ram(1024 * GIB, 1024 * GIB);
}

static bool is_faked(const char *path) {
    return !strcmp(path, "/proc/meminfo") || !strcmp(path, "/proc/self/cgroup") ||
           !strncmp(path, "/sys/fs/cgroup/", strlen("/sys/fs/cgroup/"));
}

static int open_copy(const char *path) {
    lock_files();
    fake_file file = *slot_for(path);
    unlock_files();
    if (!file.exists) {
        errno = ENOENT;
        return -1;
    }
    int copy = memfd_create("machine", MFD_CLOEXEC);
    if (copy >= 0 && pwrite(copy, file.text, strlen(file.text), 0) < 0)
        abort();
    return copy;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
int __real_open(const char *path, int flags, ...);
__attribute__((visibility("default"))) int __wrap_open(const char *path, int flags, ...);

int __wrap_open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    bool creates = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;
    mode_t mode = creates ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return is_faked(path) ? open_copy(path) : open_unless_lacking(path, flags, mode);
}
/* NOLINTEND(bugprone-reserved-identifier) */
