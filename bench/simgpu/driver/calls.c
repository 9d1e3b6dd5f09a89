/* What happens around every call: locking, counting, planted faults and sticky errors. */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "bench/simgpu/driver/state.h"

sim_counters sim_count;
bool sim_initialized;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static bool started;
bool sim_forked;
static sim_site *sites;
static char hazard[4096];

static struct {
    char function[64];
    unsigned countdown;
    bool lasting;
    CUresult error;
    int64_t fired;
} fault;

static void after_fork(void) {
    lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    sim_forked = sim_initialized;
}

static bool fault_is_due(const char *name) {
    if (!fault.countdown || (fault.function[0] && strcmp(fault.function, name) != 0))
        return false;
    bool due = fault.countdown == 1;
    fault.countdown -= !(due && fault.lasting);
    fault.fired += due;
    return due;
}

static _Thread_local unsigned depth;
static _Thread_local int64_t own_time;
static _Thread_local bool is_timed; /* the clock takes longer than most calls, so only on request */

static int64_t real_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

int64_t simgpu_own_nanoseconds(void) {
    is_timed = true;
    return own_time;
}

CUresult sim_enter(sim_site *site, sim_needs needs) {
    if (!depth++ && is_timed)
        own_time -= real_time();
    pthread_mutex_lock(&lock);
    if (!started) {
        started = true;
        pthread_atfork(NULL, NULL, after_fork);
        sim_read_environment();
    }
    if (!site)
        return CUDA_SUCCESS;
    if (!site->calls++) {
        site->next = sites;
        site->cost = sim_cost_of(site->name);
        sites = site;
    }
    sim_spend(site->cost);
    if (needs >= SIM_FALLIBLE)
        SIM_TRY(sim_break_call(site->name));
    if (needs >= SIM_FALLIBLE && fault_is_due(site->name))
        return fault.error;
    if ((needs >= SIM_FALLIBLE && sim_forked) || (needs >= SIM_NEEDS_INIT && !sim_initialized))
        return CUDA_ERROR_NOT_INITIALIZED;
    if (needs >= SIM_NEEDS_HEALTH && hazard[0])
        return CUDA_ERROR_ILLEGAL_ADDRESS;
    if (needs >= SIM_NEEDS_CONTEXT && sim_current_device() < 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    return CUDA_SUCCESS;
}

void sim_leave(const CUresult *entered) {
    (void)entered;
    pthread_mutex_unlock(&lock);
    if (!--depth && is_timed)
        own_time += real_time();
}

CUresult sim_hazard(const char *format, ...) {
    if (!hazard[0]) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(hazard, sizeof hazard, format, arguments);
        va_end(arguments);
        fprintf(stderr, "simgpu: hazard: %s\n", hazard);
    }
    return CUDA_ERROR_ILLEGAL_ADDRESS;
}

const char *simgpu_hazard(void) { return hazard; }

void simgpu_fail(const char *function, unsigned nth, bool lasting, int error) {
    SIM_LOCK();
    snprintf(fault.function, sizeof fault.function, "%s", function ? function : "");
    fault.countdown = nth;
    fault.lasting = lasting;
    fault.error = (CUresult)error;
}

static void *must_exist(void *memory) {
    if (!memory) {
        fputs("simgpu: out of host memory\n", stderr);
        abort();
    }
    return memory;
}

void *sim_resize(void *memory, size_t size) { return must_exist(realloc(memory, size)); }

void *sim_zeroed(size_t size) { return must_exist(calloc(1, size)); }

static int64_t calls_to(const char *name) {
    int64_t calls = 0;
    for (const sim_site *site = sites; site; site = site->next)
        if (!name || !strcmp(site->name, name))
            calls += site->calls;
    return calls;
}

int64_t simgpu_counter(const char *name, int device) {
    SIM_LOCK();
    if (!strncmp(name, "cu", 2))
        return calls_to(name);
    const sim_level *held = &sim_count.held[(unsigned)device % SIM_MAX_DEVICES];
    const struct {
        const char *name;
        int64_t value;
    } figures[] = {
        {"calls", calls_to(NULL)},
        {"nanoseconds", (int64_t)(sim_now() * 1e9)},
        {"kernel_nanoseconds", (int64_t)(sim_count.kernel_seconds * 1e9)},
        {"faults", fault.fired},
        {"random_rounding", sim_defect.random_rounding},
        {"held", held->now},
        {"held_peak", held->peak},
        {"pinned", sim_count.pinned.now},
        {"pinned_peak", sim_count.pinned.peak},
        {"addresses", sim_count.addresses.now},
        {"addresses_peak", sim_count.addresses.peak},
        {"mappings", sim_count.mappings.now},
        {"mappings_peak", sim_count.mappings.peak},
        {"unmappings", sim_count.unmappings},
        {"handles", sim_count.handles.now},
        {"events", sim_count.events.now},
        {"launches", calls_to("sim_launch")},
        {"launches_checked", sim_count.launches_checked},
        {"launches_unread", sim_count.launches_unread},
        {"host_waits", sim_count.host_waits},
        {"bytes_to_host", sim_count.bytes_to_host},
        {"bytes_to_device", sim_count.bytes_to_device},
        {"bytes_to_disk", sim_count.bytes_to_disk},
        {"bytes_from_disk", sim_count.bytes_from_disk},
        {"disk_nanoseconds", (int64_t)(sim_count.disk_seconds * 1e9)},
        {"disk_reserved", (int64_t)sim_image_reserved()},
        {"disk_faults", sim_count.disk_faults},
        {"pageable_copies", sim_count.pageable_copies},
        {"workspace_convolutions", sim_count.workspace_convolutions},
    };
    for (size_t i = 0; i < sizeof figures / sizeof *figures; i++)
        if (!strcmp(figures[i].name, name))
            return figures[i].value;
    fprintf(stderr, "simgpu: there is no counter '%s'\n", name);
    abort();
}

void simgpu_reset_peaks(void) {
    SIM_LOCK();
    for (size_t device = 0; device < SIM_MAX_DEVICES; device++)
        sim_count.held[device].peak = sim_count.held[device].now;
    sim_count.pinned.peak = sim_count.pinned.now;
    sim_count.addresses.peak = sim_count.addresses.now;
    sim_count.mappings.peak = sim_count.mappings.now;
}
