#include "allocator/base/descriptors.h"

#include <errno.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "allocator/base/lock.h"
#include "allocator/base/thread.h"

static pw_mutex starting = PW_MUTEX(PW_RANK_DESCRIPTORS);
static int listener = -1;
static uint64_t own_name;
static pw_answer *answerer;

/* A descriptor, or why there is none. */
typedef struct {
    char refusal[256];
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct iovec text;
    struct msghdr header;
} reply;

static void prepare(reply *message) {
    *message = (reply){.text = {message->refusal, sizeof message->refusal},
                       .header = {.msg_iov = &message->text,
                                  .msg_iovlen = 1,
                                  .msg_control = message->control,
                                  .msg_controllen = sizeof message->control}};
}

static struct sockaddr_un address_of(uint64_t server) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "pageweave-%016" PRIx64, server);
    return address;
}

static bool is_our_user(int connection) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    return !getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) &&
           (peer.uid == geteuid() || peer.uid == 0);
}

static void answer_one(int connection) {
    /* A client that has been stopped must not keep the others waiting for ever. */
    struct timeval patience = {.tv_sec = 10};
    pw_question question;
    if (!is_our_user(connection) ||
        setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) ||
        recv(connection, &question, sizeof question, 0) != sizeof question)
        return;

    reply message;
    prepare(&message);
    int descriptor = -1;
    if (answerer(&question, &descriptor) == PAGEWEAVE_OK) {
        struct cmsghdr *rights = CMSG_FIRSTHDR(&message.header);
        *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof descriptor),
                                   .cmsg_level = SOL_SOCKET,
                                   .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
    } else {
        snprintf(message.refusal, sizeof message.refusal, "%.255s", pageweave_last_error());
        message.header.msg_controllen = 0;
    }
    sendmsg(connection, &message.header, MSG_NOSIGNAL);
    if (descriptor >= 0)
        close(descriptor);
}

static void *serve(void *unused) {
    for (;;) {
        int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (connection >= 0) {
            answer_one(connection);
            close(connection);
        } else if (errno == EBADF || errno == ENOTSOCK) {
            return unused;
        } else {
            usleep(10000); /* until a descriptor is free */
        }
    }
}

/* Or a client would wait on the child's copy, which no thread serves, once we are gone. */
static void stop_listening(void) {
    close(listener);
    listener = -1;
}

static pageweave_status start(pw_answer *answer) {
    answerer = answer;
    int error = getrandom(&own_name, sizeof own_name, 0) == sizeof own_name ? 0 : errno;
    struct sockaddr_un address = address_of(own_name);
    if (!error && ((listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)) < 0 ||
                   bind(listener, (struct sockaddr *)&address, sizeof address) ||
                   listen(listener, SOMAXCONN)))
        error = errno;
    if (!error)
        error = pw_thread_start("pageweave share", serve, NULL);
    if (error) {
        stop_listening();
        return PW_FAIL(PAGEWEAVE_DRIVER_ERROR, "cannot listen for other processes: %s",
                       strerror(error));
    }
    pthread_atfork(NULL, NULL, stop_listening);
    return PAGEWEAVE_OK;
}

pageweave_status pw_descriptors_serve(pw_answer *answer, uint64_t *server) {
    pw_lock(&starting);
    pageweave_status status = listener < 0 ? start(answer) : PAGEWEAVE_OK;
    *server = own_name;
    pw_unlock(&starting);
    return status;
}

static pageweave_status ask(int connection, uint64_t server, const pw_question *question,
                            int *descriptor) {
    struct sockaddr_un address = address_of(server);
    reply message;
    prepare(&message);
    if (TEMP_FAILURE_RETRY(connect(connection, (struct sockaddr *)&address, sizeof address)) ||
        TEMP_FAILURE_RETRY(send(connection, question, sizeof *question, MSG_NOSIGNAL)) < 0 ||
        TEMP_FAILURE_RETRY(recvmsg(connection, &message.header, MSG_CMSG_CLOEXEC)) <= 0)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                       "the sending process does not answer: it has ended, or runs as another "
                       "user or in another network namespace");
    const struct cmsghdr *rights = CMSG_FIRSTHDR(&message.header);
    if (!rights || rights->cmsg_len != CMSG_LEN(sizeof *descriptor))
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "%.255s",
                       message.refusal[0] ? message.refusal : "too many open files");
    memcpy(descriptor, CMSG_DATA(rights), sizeof *descriptor);
    return PAGEWEAVE_OK;
}

pageweave_status pw_descriptor_request(uint64_t server, const pw_question *question,
                                       int *descriptor) {
    int connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (connection < 0)
        return PW_FAIL(PAGEWEAVE_DRIVER_ERROR, "cannot reach another process: %s", strerror(errno));
    pageweave_status status = ask(connection, server, question, descriptor);
    close(connection);
    return status;
}
