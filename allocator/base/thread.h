#pragma once

#include <pthread.h>
#include <signal.h>

/* Starts a detached thread, or returns the error. Signals are left to the program's own threads. */
static inline int pw_thread_start(const char *name, void *(*body)(void *), void *argument) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&thread, NULL, body, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) {
        pthread_setname_np(thread, name);
        pthread_detach(thread);
    }
    return error;
}
