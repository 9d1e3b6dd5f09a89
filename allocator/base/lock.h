/* Ranked locks. A thread takes them in the order of pw_rank, at most one of each rank, and holds
 * none while it waits for the GPU or calls back into a binding. Debug builds check both. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "allocator/base/assertions.h"

typedef enum {
    PW_RANK_DEVICE_START, /* the one that is held across a wait, for a probe on a private stream */
    PW_RANK_CHANNELS,
    PW_RANK_RESIDENCY,
    PW_RANK_WATCHED_STREAMS,
    PW_RANK_STORE,
    PW_RANK_DISK,
    PW_RANK_OVERFLOW,
    PW_RANK_HOST_POOL,
    PW_RANK_DEVICE,
    PW_RANK_STAGING,
    PW_RANK_EMPTYING,
    PW_RANK_TRACE,
    PW_RANK_DESCRIPTORS,
    PW_RANK_CONTEXT_START,
    PW_RANK_OPTIONS,
    PW_RANK_EVENTS,
} pw_rank;

typedef struct {
    pthread_mutex_t mutex;
    pw_rank rank;
    bool polled; /* `taken` stands in for the mutex, which then only serves pw_await */
    atomic_bool taken;
    int sleepers; /* in pw_await */
} pw_mutex;

#define PW_MUTEX(its_rank)                                                                         \
    { .mutex = PTHREAD_MUTEX_INITIALIZER, .rank = (its_rank) }

/* For a lock that is mostly held for less time than it takes to wake a thread. Its waiters poll, so
 * releasing it is a plain store. */
#define PW_POLLED_MUTEX(its_rank)                                                                  \
    { .mutex = PTHREAD_MUTEX_INITIALIZER, .rank = (its_rank), .polled = true }

void pw_poll_for_lock(pw_mutex *lock);

/* A bit for each rank that this thread holds. Only debug builds keep it. */
extern _Thread_local unsigned pw_ranks_held;

#define PW_ASSERT_LOCKED(lock) PW_ASSERT(pw_ranks_held >> (lock)->rank & 1)
#define PW_ASSERT_UNLOCKED() PW_ASSERT(!(pw_ranks_held & ~(1U << PW_RANK_DEVICE_START)))

static inline void pw_lock(pw_mutex *lock) {
    PW_ASSERT(!(pw_ranks_held >> lock->rank));
    if (!lock->polled)
        pthread_mutex_lock(&lock->mutex);
    else if (atomic_exchange_explicit(&lock->taken, true, memory_order_acquire))
        pw_poll_for_lock(lock);
    if (PW_DEBUG)
        pw_ranks_held |= 1U << lock->rank;
}

static inline void pw_unlock(pw_mutex *lock) {
    PW_ASSERT_LOCKED(lock);
    if (PW_DEBUG)
        pw_ranks_held &= ~(1U << lock->rank);
    if (lock->polled)
        atomic_store_explicit(&lock->taken, false, memory_order_release);
    else
        pthread_mutex_unlock(&lock->mutex);
}

void pw_await_polled(pthread_cond_t *change, pw_mutex *lock);

/* Sleeps until `change` is signalled, with the thread's only lock released meanwhile. */
static inline void pw_await(pthread_cond_t *change, pw_mutex *lock) {
    PW_ASSERT(pw_ranks_held == 1U << lock->rank);
    if (lock->polled)
        pw_await_polled(change, lock);
    else
        pthread_cond_wait(change, &lock->mutex);
}

/* Wakes all who await `change` with a polled lock, which the caller holds. */
static inline void pw_wake_all(pthread_cond_t *change, pw_mutex *lock) {
    if (!lock->sleepers)
        return;
    pthread_mutex_lock(&lock->mutex);
    pthread_cond_broadcast(change);
    pthread_mutex_unlock(&lock->mutex);
}
