/* What one process gives another so that it can map a block. */
#pragma once

#include "allocator/base/descriptors.h"

#define PW_TICKET_MARK "pgweave1"

typedef struct {
    char mark[8];
    uint64_t server, address, serial;
    uint64_t page_size, pages, offset; /* of the block in its first page */
    uint64_t device;
} pw_ticket;

_Static_assert(sizeof(pw_ticket) == sizeof(pageweave_ticket),
               "a ticket is as large as a CUDA IPC handle");

/* The words of a pw_question. */
enum { PW_ASKED_DEVICE, PW_ASKED_ADDRESS, PW_ASKED_SERIAL, PW_ASKED_POSITION };
