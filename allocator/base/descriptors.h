/* Handing file descriptors to other processes of the same user.
 *
 * They go over an abstract Unix socket, because taking one with pidfd_getfd needs the right to
 * trace its owner, which containers and Yama deny. Each is made on demand, so none stays open. */
#pragma once

#include "allocator/base/report.h"

typedef struct {
    uint64_t words[4];
} pw_question;

/* Runs on the serving thread. The descriptor is closed once it has been sent. */
typedef pageweave_status pw_answer(const pw_question *question, int *descriptor);

/* Starts this process's server, unless it runs, and gives its name. */
pageweave_status pw_descriptors_serve(pw_answer *answer, uint64_t *server);

/* The caller closes the descriptor. */
pageweave_status pw_descriptor_request(uint64_t server, const pw_question *question,
                                       int *descriptor);
