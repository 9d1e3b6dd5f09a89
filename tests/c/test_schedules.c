/* Seeded mixes of threads, streams, devices and offload, against a shadow of what should be live.
 * SCHEDULE_SEED, SCHEDULE_RUNS and SCHEDULE_OPERATIONS choose others than the quick set. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/c/storage.h"

enum { SLOTS = 48, STREAMS = 3, TENSORS = 12, THREADS = 4 };

typedef struct {
    void *pointer;
    size_t size;
    uint64_t mark;
    CUstream stream;
} slot;

typedef struct {
    uint64_t seed;
    size_t operations;
    int device;
    bool alone;
    pageweave_manager *manager;
    CUstream streams[STREAMS];
    CUevent event;
    slot slots[SLOTS];
    tensor tensors[TENSORS];
    CUstream last_users[TENSORS];
} player;

static int setting(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : otherwise;
}

static bool fits(pageweave_status status) {
    REQUIRE(status == PAGEWEAVE_OK || status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY, "%s",
            pageweave_last_error());
    return status == PAGEWEAVE_OK;
}

/* A long run spends most of its operations where they are cheap to simulate, and a short one
 * would never reach the other cases at that rate. */
static bool is_stormy(const player *self, size_t operation) {
    return self->operations <= 10000 || operation % 200000 < 4000;
}

static void fill(player *self, slot *block, bool stormy) {
    static const size_t bounds[] = {4 * KIB, 256 * KIB, 3 * MIB, 40 * MIB};
    *block = (slot){.size = 8 + draw(&self->seed, bounds[draw(&self->seed, stormy ? 4 : 3)]),
                    .mark = self->seed,
                    .stream = self->streams[draw(&self->seed, STREAMS)]};
    if (fits(
            pageweave_allocate(&block->pointer, block->size, self->device, block->stream,
                               block->stream == self->streams[1] ? PAGEWEAVE_PERMANENT_STREAM : 0)))
        stamp(block->pointer, block->size, block->mark, block->stream);
}

static void empty(player *self, slot *block) {
    CUstream reader =
        draw(&self->seed, 4) ? block->stream : self->streams[draw(&self->seed, STREAMS)];
    if (reader != block->stream) {
        DRIVER(cuEventRecord(self->event, block->stream));
        DRIVER(cuStreamWaitEvent(reader, self->event, 0));
        OK(pageweave_record_stream(block->pointer, self->device, reader));
    }
    pageweave_block_info info;
    OK(pageweave_describe(block->pointer, &info, sizeof info));
    REQUIRE(info.requested == block->size && info.device == self->device,
            "a block is misdescribed");
    check_stamp(block->pointer, block->size, block->mark, reader);
    pageweave_free(block->pointer, block->size, self->device, block->stream);
    block->pointer = NULL;
}

static CUstream stream_after(player *self, CUstream earlier) {
    CUstream stream = self->streams[draw(&self->seed, STREAMS)];
    DRIVER(cuEventRecord(self->event, earlier));
    DRIVER(cuStreamWaitEvent(stream, self->event, 0));
    return stream;
}

/* No larger than the copies whose data the simulator moves when memory is sparse. Some are saved on
 * a second stream too, or read on one that only a switch of streams announces. */
static void make_tensor(player *self, tensor *made, CUstream *stream) {
    *stream = self->streams[draw(&self->seed, STREAMS)];
    pageweave_save how = {.urgency = (pageweave_urgency)draw(&self->seed, 3)};
    if (!fits(make(made, self->manager, 8 + 8 * draw(&self->seed, 32 * KIB), *stream)))
        return;
    OK(save_again(made, how, *stream));
    size_t choice = draw(&self->seed, 4);
    if (choice < 2) {
        CUstream second = stream_after(self, *stream);
        OK(pageweave_switch_stream(self->device, *stream, second));
        if (choice)
            OK(save_again(made, how, second));
        touch(made, false, second);
        OK(pageweave_switch_stream(self->device, second, NULL));
        *stream = second;
    }
    drop(made);
}

static void use_tensor(player *self, size_t index) {
    tensor *chosen = &self->tensors[index];
    CUstream *last = &self->last_users[index];
    size_t choice = draw(&self->seed, 8);
    if (!chosen->buffer) {
        make_tensor(self, chosen, last);
    } else if (choice < 2) {
        OK(pageweave_manager_flush(self->manager, *last));
    } else if (choice < 6) {
        *last = stream_after(self, *last);
        fits(acquire(chosen, *last));
    } else {
        /* As a script must, it has the other streams finish before the tensor goes. */
        for (size_t i = 0; i < STREAMS; i++)
            for (size_t j = 0; j < STREAMS; j++) {
                DRIVER(cuEventRecord(self->event, self->streams[i]));
                DRIVER(cuStreamWaitEvent(self->streams[j], self->event, 0));
            }
        discard(chosen);
    }
}

static void compare_with_shadow(const player *self) {
    OK(pageweave_validate());
    size_t live = 0;
    for (size_t i = 0; i < SLOTS; i++)
        live += self->slots[i].pointer ? pw_round_up(self->slots[i].size, 512) : 0;
    for (size_t i = 0; self->alone && i < TENSORS; i++)
        live += self->tensors[i].owners ? pw_round_up(self->tensors[i].size, 512) : 0;
    pageweave_device_stats stats = device_stats();
    REQUIRE(!self->alone || (int64_t)live == stats.allocated_bytes[PAGEWEAVE_ALL].current +
                                                 stats.overflow_bytes.current,
            "the statistics differ from the shadow");
}

static void *play(void *argument) {
    player *self = argument;
    use_device(self->device);
    DRIVER(cuEventCreate(&self->event, 0));
    for (size_t i = 1; i < STREAMS; i++)
        self->streams[i] = new_stream();
    for (size_t i = 0; i < self->operations; i++) {
        bool stormy = is_stormy(self, i);
        slot *block = &self->slots[draw(&self->seed, SLOTS)];
        size_t chance = draw(&self->seed, 400);
        if (chance == 0 && stormy)
            OK(draw(&self->seed, 2) ? pageweave_empty_cache() : pageweave_host_empty_cache());
        else if (chance < 3)
            compare_with_shadow(self);
        else if (chance < 8)
            DRIVER(cuStreamSynchronize(self->streams[draw(&self->seed, STREAMS)]));
        else if (chance < (stormy ? 80 : 20))
            use_tensor(self, draw(&self->seed, TENSORS));
        else if (block->pointer)
            empty(self, block);
        else
            fill(self, block, stormy);
    }
    for (slot *block = self->slots; block < self->slots + SLOTS; block++)
        if (block->pointer)
            empty(self, block);
    DRIVER(cuCtxSynchronize());
    for (size_t i = 0; i < TENSORS; i++)
        discard(&self->tensors[i]);
    return NULL;
}

/* The lists' lengths have no common factor, so that the seeds go through every combination. */
static const char *const cards[] = {"schedule:late", "schedule:random", "schedule:random,vmm:off",
                                    "schedule:random,alias:refused", "schedule:late,pinned:0"};
static const char *const options[] = {"pinned_limit:1M",
                                      "pinned_limit:3M",
                                      "",
                                      "overflow:20M,pinned_limit:24M",
                                      "pinned_limit:2M,host_limit:2M",
                                      "pinned_limit:1M,pinned_reuse:sync",
                                      "page_size:4M"};

TEST_LOOP(seeded, setting("SCHEDULE_RUNS", 24)) {
    static player players[THREADS];
    pthread_t threads[THREADS];
    int seed = setting("SCHEDULE_SEED", 0) + _i, count = seed % 4 == 3 ? THREADS : 1;
    char card[128];
    snprintf(card, sizeof card, "%s,memory:%dM,devices:2,data:sparse,seed:%d",
             cards[seed % COUNT(cards)], count == 1 ? 140 : 280, seed);
    start(card, options[seed % COUNT(options)]);
    said();
    for (int i = 0; i < count; i++) {
        use_device(i % 2);
        players[i] = (player){.seed = (uint64_t)(THREADS * seed + i),
                              .device = i % 2,
                              .operations = (size_t)(setting("SCHEDULE_OPERATIONS", 3000) / count),
                              .alone = count == 1,
                              .manager = i < 2 ? new_manager() : players[i - 2].manager};
        ck_assert_int_eq(pthread_create(&threads[i], NULL, play, &players[i]), 0);
    }
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    ck_assert(count > 1 || device_stats().failures + device_stats().overflow_blocks.added > 0);
    ck_assert_int_gt(offload_stats().bytes_to_device, 0);
    OK(pageweave_empty_cache());
    ck_assert_int_eq(counter("handles") + counter("mappings"), 0);
    ck_assert_int_eq(offload_stats().stored_bytes.current, 0);
}
END_TEST
