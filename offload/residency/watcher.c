#include "offload/residency/watcher.h"

#include <time.h>

#include "allocator/base/thread.h"
#include "offload/residency/emptying.h"
#include "offload/residency/reclaim.h"
#include "offload/residency/tuning.h"

enum { EXIT_PATIENCE_SECONDS = 5 };

static atomic_bool started, exiting;
static pthread_mutex_t in_driver = PTHREAD_MUTEX_INITIALIZER;

/* Only the watcher's thread uses these. */
static int64_t last_share = INT64_MAX;
static unsigned ticks_of_rest;

/* While a shortage lasts, a job takes again what it cannot do without. Giving that back at each
 * tick would keep the job pinning, so the watcher rests unless the shortage gets worse. */
static void relieve_machine(pageweave_offload_stats store) {
    int64_t spare = pw_store_survey_ram(), share = spare + (int64_t)pw_reserved_in(store);
    ticks_of_rest -= ticks_of_rest > 0;
    if (spare >= 0 || (ticks_of_rest && share > last_share - (int64_t)PW_WORSENING))
        return;
    pw_reclaim((size_t)-spare);
    last_share = share;
    ticks_of_rest = PW_TICKS_OF_REST;
}

/* A failure leaves the memory where it is, and the job meets the cause by itself. */
static void tick(void) {
    pageweave_offload_stats store = pw_store_stats();
    if (pw_emptying_is_due(store))
        pw_reclaim_spare();
    else if (pw_reserved_in(store))
        relieve_machine(store);
    else
        pw_store_survey_ram();
}

static void *watch(void *unused) {
    pw_capture_relax();
    while (!exiting) {
        nanosleep(&(struct timespec){.tv_nsec = PW_TICK_MILLISECONDS * 1000000L}, NULL);
        pthread_mutex_lock(&in_driver);
        if (!exiting)
            tick();
        pthread_mutex_unlock(&in_driver);
    }
    return unused;
}

/* Gets the watcher out of the driver before that is torn down, unless the GPU is stuck. */
static void stop_at_exit(void) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += EXIT_PATIENCE_SECONDS;
    exiting = true;
    if (!pw_forked && !pthread_mutex_timedlock(&in_driver, &deadline))
        pthread_mutex_unlock(&in_driver);
}

void pw_watcher_start(void) {
    if (started || atomic_exchange(&started, true))
        return;
    if (pw_thread_start("pageweave RAM", watch, NULL))
        started = false;
    else
        atexit(stop_at_exit);
}

bool pw_watcher_has_started(void) { return started; }
