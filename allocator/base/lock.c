#include "allocator/base/lock.h"

#include <time.h>

_Thread_local unsigned pw_ranks_held;

static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

/* A holder that takes longer than the spins is in the driver, or has lost its core. */
PW_OFF_PATH void pw_poll_for_lock(pw_mutex *lock) {
    enum { SPINS = 512, NAP_NANOSECONDS = 20000 };
    for (unsigned spins = 0; atomic_load_explicit(&lock->taken, memory_order_relaxed) ||
                             atomic_exchange_explicit(&lock->taken, true, memory_order_acquire);) {
        if (spins++ < SPINS)
            relax();
        else
            nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
    }
}

/* The mutex is taken before a polled lock is released, so no waker can come in between. */
void pw_await_polled(pthread_cond_t *change, pw_mutex *lock) {
    lock->sleepers++;
    pthread_mutex_lock(&lock->mutex);
    pw_unlock(lock);
    pthread_cond_wait(change, &lock->mutex);
    pthread_mutex_unlock(&lock->mutex);
    pw_lock(lock);
    lock->sleepers--;
}
