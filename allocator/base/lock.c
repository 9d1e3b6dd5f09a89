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
