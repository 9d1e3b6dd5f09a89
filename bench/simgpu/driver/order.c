/* Happens-before between streams and the host, by vector clocks.
 *
 * Work is unfinished until the host has seen it end. Two unfinished accesses to the same
 * physical bytes, one of them a write, are a hazard unless the rules order them. That is
 * decided when the second is queued, so it does not depend on the schedule. */
#include "allocator/base/table.h"
#include "bench/simgpu/driver/state.h"

/* Host addresses and offsets into GPU memory share one number line. */
#define HOST_SPACE ((uint64_t)1 << 62)

/* A program may poll until an event passes, so even the latest schedule gives in. */
enum { PATIENCE = 1000, NAME_BYTES = 48, MANY_TOUCHES = 4096 };

typedef struct {
    uint64_t position, physical;
    uintptr_t address;
    size_t size;
    bool writes;
    int64_t serial;           /* of the block that it stands for, or 0 */
    const char *lasting_name; /* or NULL, for the next */
    char name[NAME_BYTES];
} touch;

static const char *name_of(const touch *made) {
    return made->lasting_name ? made->lasting_name : made->name;
}

struct sim_lane {
    bool open, blocking, legacy;
    int device;
    sim_clock clock;
    touch *touches; /* the unfinished ones, oldest first */
    size_t touch_count, touch_capacity;
};

static sim_lane lanes[SIM_MAX_LANES];
static size_t lane_count;
static sim_clock finished;
static sim_work *deferred, **deferred_end = &deferred;

static size_t index_of(const sim_lane *lane) { return (size_t)(lane - lanes); }

static void join(sim_clock *clock, const sim_clock *other) {
    for (size_t i = 0; i < lane_count; i++)
        if (other->at[i] > clock->at[i])
            clock->at[i] = other->at[i];
    if (other->ends > clock->ends)
        clock->ends = other->ends;
}

static bool one_in(unsigned odds) {
    sim.seed = sim.seed * 6364136223846793005ULL + 1442695040888963407ULL;
    return (sim.seed >> 33) % odds == 0;
}

sim_lane *sim_lane_open(int device, bool blocking, bool legacy) {
    size_t i = 0;
    while (i < lane_count && (lanes[i].open || lanes[i].clock.at[i] > finished.at[i]))
        i++;
    if (i == SIM_MAX_LANES)
        return NULL;
    lane_count = pw_max(lane_count, i + 1);
    /* The position carries on, so that old events keep their meaning. */
    sim_lane *lane = &lanes[i];
    lane->clock = finished;
    lane->clock.ends = lane->clock.queued = 0;
    lane->open = true;
    lane->blocking = blocking;
    lane->legacy = legacy;
    lane->device = device;
    return lane;
}

void sim_lane_close(sim_lane *lane) { lane->open = false; }

int sim_lane_device(const sim_lane *lane) { return lane->device; }

const sim_clock *sim_lane_clock(const sim_lane *lane) { return &lane->clock; }

void sim_lane_advance(sim_lane *lane) {
    for (const sim_lane *other = lanes; other < lanes + lane_count; other++)
        if (other->device == lane->device &&
            ((lane->legacy && other->blocking) || (lane->blocking && other->legacy)))
            join(&lane->clock, &other->clock);
    lane->clock.at[index_of(lane)]++;
    sim_wait_until(lane->clock.queued);
    lane->clock.queued = sim_now();
    sim_lane_occupy_until(lane, sim_now());
}

/* Threads meet through locks that the simulator cannot see. But a thread that waits on an event,
 * or adds to a stream, must have waited for whichever thread recorded or last added. */
void sim_lane_wait(sim_lane *lane, const sim_clock *clock) {
    sim_wait_until(clock->queued);
    join(&lane->clock, clock);
}

void sim_lane_occupy_until(sim_lane *lane, double time) {
    if (time > lane->clock.ends)
        lane->clock.ends = time;
}

void sim_defer(sim_lane *lane, sim_work work) {
    work.lane = index_of(lane);
    work.position = lane->clock.at[work.lane];
    work.next = NULL;
    *deferred_end = memcpy(sim_zeroed(sizeof work), &work, sizeof work);
    deferred_end = &(*deferred_end)->next;
    if (sim.schedule == SIM_EAGER || sim.schedule == SIM_CLOCKED ||
        (sim.schedule == SIM_RANDOM && one_in(4)))
        sim_run_up_to(&lane->clock);
}

void sim_run_up_to(const sim_clock *clock) {
    sim_work **link = &deferred;
    while (*link) {
        sim_work *work = *link;
        if (work->position > clock->at[work->lane]) {
            link = &work->next;
            continue;
        }
        if (work->function)
            work->function(work->to);
        else if (work->from)
            memmove(work->to, work->from, work->size);
        else
            memset(work->to, work->fill, work->size);
        /* An addition, because flipping a bit on the way back would undo the first flip. */
        if (work->corrupts)
            ((unsigned char *)work->to)[work->size / 2]++;
        *link = work->next;
        free(work->staging);
        free(work);
    }
    deferred_end = link;
}

void sim_finish(const sim_clock *clock) {
    sim_wait_until(clock->ends);
    sim_run_up_to(clock);
    join(&finished, clock);
    for (sim_lane *lane = lanes; lane < lanes + lane_count; lane++) {
        size_t done = 0;
        while (done < lane->touch_count &&
               lane->touches[done].position <= finished.at[index_of(lane)])
            done++;
        lane->touch_count -= done;
        if (done)
            memmove(lane->touches, lane->touches + done, lane->touch_count * sizeof(touch));
    }
}

void sim_finish_device(int device) {
    for (const sim_lane *lane = lanes; lane < lanes + lane_count; lane++)
        if (lane->device == device)
            sim_finish(&lane->clock);
}

CUresult sim_poll(const sim_clock *clock, unsigned *asked) {
    if (sim_defect.early_events)
        return CUDA_SUCCESS;
    if (sim.schedule == SIM_CLOCKED) {
        if (clock->ends > sim_now())
            return CUDA_ERROR_NOT_READY;
        sim_finish(clock);
        return CUDA_SUCCESS;
    }
    bool done = true;
    for (size_t i = 0; i < lane_count; i++)
        done &= clock->at[i] <= finished.at[i];
    if (!done && sim.schedule != SIM_EAGER && ++*asked < PATIENCE &&
        !(sim.schedule == SIM_RANDOM && one_in(4)))
        return CUDA_ERROR_NOT_READY;
    *asked = 0;
    if (!done)
        sim_finish(clock);
    return CUDA_SUCCESS;
}

static bool overlap(uint64_t a, size_t a_size, uint64_t b, size_t b_size) {
    return a < b + b_size && b < a + a_size;
}

static CUresult check_race(const sim_lane *lane, const touch *mine) {
    /* A race that the driver's own defect causes shows only as wrong data, as it would on a GPU. */
    if (sim_defect.ignores_waits || sim_defect.early_events)
        return CUDA_SUCCESS;
    for (const sim_lane *other = lanes; other < lanes + lane_count; other++) {
        uint64_t ordered = lane ? lane->clock.at[index_of(other)] : 0;
        for (size_t i = other->touch_count; i-- && other->touches[i].position > ordered;) {
            const touch *theirs = &other->touches[i];
            if (!overlap(mine->physical, mine->size, theirs->physical, theirs->size))
                continue;
            if (mine->serial && theirs->serial && mine->serial != theirs->serial)
                return sim_hazard(
                    "race: the block at 0x%zx was reused by %s without waiting for %s",
                    theirs->address, name_of(mine), name_of(theirs));
            if (!mine->serial && !theirs->serial && (mine->writes || theirs->writes))
                return sim_hazard("race: %s %s 0x%zx on %s without waiting for %s, which %s 0x%zx",
                                  name_of(mine), mine->writes ? "writes" : "reads", mine->address,
                                  lane ? "its stream" : "the host", name_of(theirs),
                                  theirs->writes ? "writes" : "reads", theirs->address);
        }
    }
    return CUDA_SUCCESS;
}

static uintptr_t fingerprint_of(const touch *made) {
    const uint64_t parts[] = {made->physical, made->address, made->size, made->writes,
                              !made->serial};
    uint64_t hash = 0;
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        hash = (hash ^ parts[i]) * 0x9E3779B97F4A7C15ULL;
        hash ^= hash >> 32;
    }
    return hash | 1;
}

/* A program may launch kernels for ever without waiting. What comes after the last launch on some
 * bytes comes after the earlier ones too, so those can go. */
static void drop_repeated_uses(sim_lane *lane) {
    pw_table seen = {0};
    size_t first_kept = lane->touch_count;
    for (size_t i = lane->touch_count; i--;) {
        const touch *each = &lane->touches[i];
        if (each->lasting_name && pw_table_find(&seen, fingerprint_of(each)))
            continue;
        if (each->lasting_name && pw_table_reserve(&seen))
            pw_table_add(&seen, fingerprint_of(each), lane);
        lane->touches[--first_kept] = *each;
    }
    lane->touch_count -= first_kept;
    memmove(lane->touches, lane->touches + first_kept, lane->touch_count * sizeof(touch));
    free(seen.slots);
}

static void remember(sim_lane *lane, touch made) {
    if (lane->touch_count == lane->touch_capacity) {
        if (lane->touch_count >= MANY_TOUCHES && sim.checks_launches)
            drop_repeated_uses(lane);
        lane->touch_capacity = pw_max(lane->touch_capacity, 2 * lane->touch_count + 64);
        lane->touches = sim_resize(lane->touches, lane->touch_capacity * sizeof made);
    }
    made.position = lane->clock.at[index_of(lane)];
    lane->touches[lane->touch_count++] = made;
}

static CUresult touch_pages(sim_lane *lane, touch made, size_t size) {
    for (size_t left = size; left; left -= made.size, made.address += made.size) {
        sim_extent extent = {.physical = HOST_SPACE + made.address, .size = left};
        sim_resolve(made.address, &extent);
        if (extent.read_only && made.writes)
            return sim_hazard("%s writes 0x%zx, which is read-only", name_of(&made), made.address);
        made.physical = extent.physical;
        made.size = pw_min(extent.size, left);
        SIM_TRY(check_race(lane, &made));
        if (lane)
            remember(lane, made);
    }
    return CUDA_SUCCESS;
}

CUresult sim_touch(sim_lane *lane, const char *name, simgpu_access access) {
    touch made = {.address = access.address, .writes = access.writes};
    memcpy(made.name, name, pw_min(strlen(name), NAME_BYTES - 1));
    return touch_pages(lane, made, access.size);
}

CUresult sim_use(sim_lane *lane, const char *name, simgpu_access access, int64_t serial) {
    touch made = {
        .address = access.address, .writes = access.writes, .serial = serial, .lasting_name = name};
    return touch_pages(lane, made, access.size);
}

CUresult sim_require_idle(const char *action, uintptr_t address, size_t size) {
    for (const sim_lane *lane = lanes; lane < lanes + lane_count; lane++)
        for (const touch *each = lane->touches; each < lane->touches + lane->touch_count; each++)
            if (overlap(address, size, each->address, each->size))
                return sim_hazard("0x%zx was %s while %s may still use it", each->address, action,
                                  name_of(each));
    return CUDA_SUCCESS;
}
