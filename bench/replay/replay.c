#include "bench/replay/replay.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "allocator/base/units.h"

enum { MOST_THREADS = 16, TIMED_PASSES = 3 };

static CUcontext context;
static size_t free_at_start;

/* NULL on a real GPU. */
static int64_t (*sim_counter)(const char *, int);
static int64_t (*sim_own_time)(void);

static void find(const char *name, void *function) {
    void *found = dlsym(RTLD_DEFAULT, name);
    memcpy(function, &found, sizeof found);
}

static size_t driver_free(void) {
    size_t free = 0, total = 0;
    cuMemGetInfo(&free, &total);
    return free;
}

bool replay_start(size_t capacity) {
    CUdeviceptr ballast = 0;
    find("simgpu_counter", &sim_counter);
    find("simgpu_own_nanoseconds", &sim_own_time);
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context))
        return false;
    size_t spare = capacity ? pw_saturating_sub(driver_free(), capacity) : 0;
    if (spare && cuMemAlloc(&ballast, spare))
        return false;
    free_at_start = driver_free();
    return true;
}

typedef struct {
    void *block;
    const replay_operation *made_by;
} slot;

typedef struct {
    const replay_plan *plan;
    CUstream streams[REPLAY_STREAMS];
    slot *slots;
    pthread_barrier_t *together;
    double pair;
    uint32_t *calls;
    int number;
    bool completed;
} player;

static bool set_up(player *self) {
    const replay_plan *plan = self->plan;
    int64_t used = 1;
    for (size_t i = 0; i < plan->count; i++)
        used = plan->operations[i].stream >= used ? plan->operations[i].stream + 1 : used;
    cuCtxSetCurrent(context);
    for (int i = 0; i < used; i++) {
        int number = self->number * (int)used + i;
        if (plan->stream_for)
            self->streams[i] = plan->stream_for(number);
        else if (number && cuStreamCreate(&self->streams[i], CU_STREAM_NON_BLOCKING))
            return false;
    }
    self->slots = calloc(plan->slots, sizeof *self->slots);
    return self->slots;
}

static void vacate(const player *self, slot *held) {
    if (held->block)
        self->plan->release(held->block, (size_t)held->made_by->size, 0,
                            self->streams[held->made_by->stream]);
    held->block = NULL;
}

/* A step ends as a training step does, by reading the loss. */
static inline bool play(const player *self, const replay_operation *next) {
    slot *held = &self->slots[next->slot];
    if (next->kind == REPLAY_FREE) {
        vacate(self, held);
    } else if (next->kind == REPLAY_ALLOCATE) {
        *held =
            (slot){self->plan->allocate((size_t)next->size, 0, self->streams[next->stream]), next};
        return held->block;
    }
    return next->kind != REPLAY_STEP || !cuCtxSynchronize();
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void note_step(int64_t *triple, int64_t steps_before) {
    triple[0] = sim_counter("calls", 0) - steps_before;
    triple[1] = sim_counter("cuMemMap", 0) + sim_counter("unmappings", 0);
    triple[2] = sim_counter("nanoseconds", 0);
}

static void raise_to(int64_t *peak, int64_t value) { *peak = value > *peak ? value : *peak; }

bool replay_memory(const replay_plan *plan, int64_t *samples, size_t sample_count, int64_t *steps) {
    /* Asking a GPU costs more than most calls, and only a slow call can have changed the answer.
     */
    enum { SLOW_NANOSECONDS = 5000 };
    player self = {.plan = plan};
    int64_t live = 0, held = 0, step = 0;
    bool fits = set_up(&self);
    for (size_t i = 0; fits && i < plan->count; i++) {
        const replay_operation *next = &plan->operations[i];
        int64_t began = sim_counter ? sim_own_time() : now();
        fits = play(&self, next);
        if (sim_counter && sim_own_time() != began)
            held = sim_counter("held", 0);
        else if (!sim_counter && now() - began > SLOW_NANOSECONDS)
            held = (int64_t)pw_saturating_sub(free_at_start, driver_free());
        live += next->kind == REPLAY_FREE ? -next->size : next->size;
        raise_to(&samples[2 * (i * sample_count / plan->count)], live);
        raise_to(&samples[2 * (i * sample_count / plan->count) + 1], held);
        if (next->kind == REPLAY_STEP && sim_counter) {
            note_step(steps + 3 * step, step + 1);
            step++;
        }
    }
    if (sim_counter)
        note_step(steps + 3 * step, step);
    free(self.slots);
    return fits;
}

static int64_t own_time(void) { return now() - (sim_own_time ? sim_own_time() : 0); }

static size_t timed_count(const replay_plan *plan) { return plan->count - plan->set_up; }

static bool pass(player *self, bool each_call) {
    const replay_plan *plan = self->plan;
    bool fits = true;
    pthread_barrier_wait(self->together);
    int64_t began = own_time();
    for (size_t i = plan->set_up; self->completed && fits && i < plan->count; i++) {
        int64_t before = each_call ? own_time() : 0;
        fits = play(self, &plan->operations[i]);
        if (each_call)
            self->calls[i - plan->set_up] =
                (uint32_t)pw_min((size_t)(own_time() - before), UINT32_MAX);
    }
    double pair = 2 * (double)(own_time() - began) / (double)timed_count(plan);
    self->pair = self->pair > 0 && self->pair < pair ? self->pair : pair;
    for (size_t i = 0; self->completed && i < plan->slots; i++)
        if (self->slots[i].made_by && self->slots[i].made_by >= plan->operations + plan->set_up)
            vacate(self, &self->slots[i]);
    return self->completed && fits;
}

/* The best of a few passes, since the machine's other work can only add time. */
static void *time_passes(void *argument) {
    player *self = argument;
    self->completed = set_up(self);
    for (size_t i = 0; self->completed && i < self->plan->set_up; i++)
        self->completed = play(self, &self->plan->operations[i]);
    for (int i = 0; i < TIMED_PASSES + 2; i++)
        self->completed = pass(self, i == TIMED_PASSES + 1);
    free(self->slots);
    return NULL;
}

static int ascending(const void *left, const void *right) {
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

static double clock_cost(void) {
    enum { READS = 100000 };
    int64_t began = own_time();
    for (int i = 0; i < READS; i++)
        own_time();
    return (double)(own_time() - began) / READS;
}

bool replay_time(const replay_plan *plan, int threads, double nanoseconds[3]) {
    player players[MOST_THREADS];
    pthread_t running[MOST_THREADS];
    pthread_barrier_t together;
    size_t count = timed_count(plan) * (size_t)threads;
    uint32_t *calls = threads > 0 && threads <= MOST_THREADS ? calloc(count, sizeof *calls) : NULL;
    if (!calls)
        return false;
    pthread_barrier_init(&together, NULL, (unsigned)threads);
    for (int i = 0; i < threads; i++) {
        players[i] = (player){.plan = plan,
                              .number = i,
                              .together = &together,
                              .calls = calls + (size_t)i * timed_count(plan)};
        if (pthread_create(&running[i], NULL, time_passes, &players[i]))
            abort();
    }
    bool completed = true;
    nanoseconds[0] = 0;
    for (int i = 0; i < threads; i++) {
        pthread_join(running[i], NULL);
        completed &= players[i].completed;
        nanoseconds[0] += players[i].pair / threads;
    }
    qsort(calls, count, sizeof *calls, ascending);
    const uint32_t found[] = {calls[count / 2], calls[count * 99 / 100]};
    const double overhead = clock_cost();
    for (size_t i = 0; i < 2; i++)
        nanoseconds[1 + i] = found[i] > overhead ? found[i] - overhead : 0;
    free(calls);
    return completed;
}
