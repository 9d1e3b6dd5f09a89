#include "allocator/base/unnamed_file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>
#include <unistd.h>

static pageweave_status refuse(const char *folder, const char *reason) {
    return PW_FAIL(PAGEWEAVE_DISK_ERROR, "option disk needs a folder on a disk, but '%s' %s",
                   folder, reason);
}

static pageweave_status refuse_for_error(const char *folder, int error) {
    if (error == ENOENT && access(folder, F_OK))
        return refuse(folder, "does not exist");
    if (error == ENOTDIR)
        return refuse(folder, "is not a folder");
    char reason[128];
    snprintf(reason, sizeof reason, "cannot be written to: %s", strerror(error));
    return refuse(folder, reason);
}

/* A container's overlay file system has no O_TMPFILE before Linux 6.10. There the file has a name
 * for a moment, while it is still empty. */
static int create(const char *folder) {
    int file = open(folder, O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (file >= 0 || errno != EOPNOTSUPP)
        return file;
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/.pageweave-XXXXXX", folder);
    file = mkostemp(path, O_CLOEXEC);
    if (file >= 0)
        unlink(path);
    return file;
}

/* Otherwise Btrfs writes each block to a new place, outside the space that was reserved for it.
 * Other file systems refuse or ignore the flag. */
static void ask_for_writes_in_place(int file) {
    long flags = 0;
    ioctl(file, FS_IOC_GETFLAGS, &flags);
    flags |= FS_NOCOW_FL;
    ioctl(file, FS_IOC_SETFLAGS, &flags);
}

/* Why the file cannot serve, or NULL. */
static const char *prepare(int file) {
    struct statfs system = {0};
    fstatfs(file, &system);
    if (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC)
        return "is in RAM (tmpfs or ramfs); to use more RAM, raise host_limit instead";
    ask_for_writes_in_place(file);
    if (fcntl(file, F_SETFL, O_DIRECT))
        return "is on a file system that cannot bypass the page cache (O_DIRECT); ext4 and XFS can";
    if (fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1) && errno == EOPNOTSUPP)
        return "is on a file system that cannot reserve and free parts of a file (fallocate); ext4 "
               "and XFS can";
    return NULL;
}

pageweave_status pw_open_unnamed_file(const char *folder, int *descriptor) {
    int file = create(folder);
    if (file < 0)
        return refuse_for_error(folder, errno);
    const char *reason = prepare(file);
    if (reason) {
        close(file);
        return refuse(folder, reason);
    }
    *descriptor = file;
    return PAGEWEAVE_OK;
}
