#include "offload/host/disk_file.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include "allocator/base/unnamed_file.h"

static atomic_int file = -1;
static const char *its_folder;
static bool is_forked_child;
static _Atomic int64_t bytes_written, bytes_read;

/* Or a worker that outlives its parent would keep all of the file's space. */
static void close_in_child(void) {
    close(atomic_exchange(&file, -1));
    is_forked_child = true;
}

pageweave_status pw_disk_file_open(const char *folder) {
    if (is_forked_child)
        return PW_FAIL(PAGEWEAVE_DISK_ERROR,
                       "the disk cannot be used in a forked child; use the spawn start method");
    int opened = -1;
    PW_TRY(pw_open_unnamed_file(folder, &opened));
    its_folder = folder;
    file = opened;
    pthread_atfork(NULL, NULL, close_in_child);
    return PAGEWEAVE_OK;
}

bool pw_disk_file_is_open(void) { return file >= 0; }

const char *pw_disk_file_folder(void) { return its_folder; }

pw_file_system_size pw_disk_file_system_size(void) {
    struct statvfs system = {0};
    fstatvfs(file, &system);
    return (pw_file_system_size){.total = system.f_blocks * system.f_frsize,
                                 .free = system.f_bavail * system.f_frsize};
}

size_t pw_disk_file_size_limit(void) {
    struct rlimit limit = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_FSIZE, &limit);
    return limit.rlim_cur;
}

static int allocate(int mode, pw_stretch stretch) {
    while (fallocate(file, mode, (off_t)stretch.start, (off_t)stretch.size))
        if (errno != EINTR)
            return errno;
    return 0;
}

bool pw_disk_file_release(pw_stretch stretch) {
    return !allocate(FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, stretch);
}

int pw_disk_file_reserve(pw_stretch stretch) {
    int error = allocate(0, stretch);
    /* A file system that runs out keeps what it had reserved until then. */
    if (error)
        pw_disk_file_release(stretch);
    return error;
}

/* The folder comes last, since a long name may be cut off. */
static pageweave_status fail(bool writes, const char *reason) {
    return PW_FAIL(PAGEWEAVE_DISK_ERROR, "cannot %s the disk: %s (disk:%s)",
                   writes ? "write offloaded data to" : "read offloaded data from", reason,
                   its_folder);
}

static pageweave_status transfer(bool writes, pw_stretch stretch, char *memory) {
    for (size_t done = 0; done < stretch.size;) {
        struct iovec rest = {memory + done, stretch.size - done};
        off_t position = (off_t)(stretch.start + done);
        ssize_t moved = (writes ? pwritev : preadv)(file, &rest, 1, position);
        if (moved < 0 && errno == EINTR)
            continue;
        if (moved < 0)
            return fail(writes, strerror(errno));
        /* Direct I/O can go on only from the end of a sector. */
        size_t whole = pw_round_down((size_t)moved, PW_DISK_SECTOR);
        if (!whole || whole != (size_t)moved)
            return fail(writes, writes ? "a short write" : "a short read");
        *(writes ? &bytes_written : &bytes_read) += moved;
        done += whole;
    }
    return PAGEWEAVE_OK;
}

pageweave_status pw_disk_file_write(pw_stretch stretch, char *source) {
    /* The limit may have been lowered since the space was reserved. */
    if (pw_end_of(stretch) > pw_disk_file_size_limit())
        return fail(true, "the file is larger than `ulimit -f` allows");
    return transfer(true, stretch, source);
}

pageweave_status pw_disk_file_read(pw_stretch stretch, char *target) {
    return transfer(false, stretch, target);
}

int64_t pw_disk_file_bytes_written(void) { return bytes_written; }

int64_t pw_disk_file_bytes_read(void) { return bytes_read; }
