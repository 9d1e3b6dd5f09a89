/* Ways to make the disk tier's file fail. */
#pragma once

#include <stdbool.h>

typedef enum {
    /* pw_disk_take gives PAGEWEAVE_OUT_OF_HOST_MEMORY. Only a take that grows the file reserves. */
    DISK_FULL_AT_RESERVATION,
    /* pw_disk_write or pw_disk_read gives PAGEWEAVE_DISK_ERROR. */
    DISK_FULL_AT_WRITE,
    DISK_WRITE_ERROR,
    DISK_READ_ERROR,
    DISK_SHORT_READ,
    DISK_CHANGED_DATA,
    DISK_FAULT_KINDS
} disk_fault;

/* Gives the nth call from now that can have this fault the fault; if `lasting`, all later ones too.
 * An nth of 0 turns faults off. */
void fail_disk(disk_fault kind, unsigned nth, bool lasting);

/* Whether one has fired since fail_disk last planted one. */
bool disk_fault_fired(void);

/* Words that the error for this fault contains. */
const char *disk_fault_words(disk_fault kind);

/* Makes every file system seem to lack O_TMPFILE or O_DIRECT, or with 0 neither. */
void lack_open_flag(int flag);

/* What the library's calls to open come to, for any file that fake_machine.c does not fake. */
int open_unless_lacking(const char *path, int flags, unsigned mode);
