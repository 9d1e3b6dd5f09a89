/* The cost model. docs/simulator.md gives the source of each figure. */
#include "bench/simgpu/driver/state.h"

#define MICROSECOND 1e-6
#define MEMCPY_RATE 10e9
#define HOST_BANDWIDTH 50e9
#define DISK_READ_LATENCY (53 * MICROSECOND)
#define DISK_WRITE_LATENCY (17 * MICROSECOND)

enum { BOOKINGS = 4096 };

typedef struct {
    double begins, ends;
} booking;

/* In order of time. Threads run at different times, so a later call may book an earlier gap. */
typedef struct {
    booking bookings[BOOKINGS];
    size_t count;
} timeline;

static _Thread_local double now;
static timeline links[SIM_MAX_DEVICES][2], disk;

double sim_now(void) { return now; }

void sim_spend(double seconds) { now += seconds; }

void sim_wait_until(double time) {
    if (time > now)
        now = time;
}

double sim_cost_of(const char *function) {
    static const struct {
        const char *prefix;
        double microseconds;
    } costs[] = {
        {"cuMemCreate", 71},  {"cuMemMap", 3.4},
        {"access", 38},       {"unmapping", 30},
        {"cuMemRelease", 26}, {"cuMemAddress", 10},
        {"cuMemAlloc", 85},   {"cuMemFree_", 36},
        {"cuMemGetInfo", 10}, {"cuMemcpy", 4},
        {"cuEvent", 1},       {"cuStream", 1},
        {"operator", 10},     {"a MiB of host pages", 115},
    };
    for (size_t i = 0; i < sizeof costs / sizeof *costs; i++)
        if (!strncmp(function, costs[i].prefix, strlen(costs[i].prefix)))
            return costs[i].microseconds * MICROSECOND;
    return 0;
}

double sim_kernel_seconds(double flops, bool half, size_t bytes) {
    double arithmetic = flops / (half ? sim.card.half_flops : sim.card.flops);
    double traffic = (double)bytes / sim.card.bandwidth;
    return 2 * MICROSECOND + (arithmetic > traffic ? arithmetic : traffic);
}

double sim_memcpy_seconds(size_t size) { return (double)size / MEMCPY_RATE; }

double sim_host_operator_seconds(size_t bytes) { return (double)bytes / HOST_BANDWIDTH; }

static double book(timeline *line, double earliest, double seconds) {
    booking *bookings = line->bookings;
    if (line->count == BOOKINGS) {
        line->count /= 2;
        memmove(bookings, bookings + line->count, line->count * sizeof *bookings);
    }
    size_t first = line->count;
    while (first && bookings[first - 1].ends >= earliest)
        first--;
    booking merged = {earliest, earliest + seconds};
    size_t end = first;
    for (; end < line->count && bookings[end].begins <= merged.ends; end++) {
        bool under_way = bookings[end].begins < earliest;
        merged.begins = under_way ? bookings[end].begins : merged.begins;
        merged.ends += bookings[end].ends - (under_way ? earliest : bookings[end].begins);
    }
    memmove(bookings + first + 1, bookings + end, (line->count - end) * sizeof *bookings);
    line->count += 1 + first - end;
    bookings[first] = merged;
    return merged.ends;
}

double sim_book_link(int device, bool to_device, double earliest, double seconds) {
    return book(&links[device][to_device], earliest, seconds);
}

/* The latency keeps only the caller, so it takes several threads to reach the disk's rate. */
void sim_use_disk(bool writes, size_t size) {
    double seconds = (double)size / (double)(writes ? sim.disk_write : sim.disk_read);
    sim_count.disk_seconds += seconds;
    now = book(&disk, now + (writes ? DISK_WRITE_LATENCY : DISK_READ_LATENCY), seconds);
}
