/* Seeded mixes of threads, streams and devices, with every block's contents checked. */
#include <pthread.h>
#include <stdio.h>

#include "tests/c/support.h"

enum { SLOTS = 48, STREAMS = 3 };

typedef struct {
    void *pointer;
    size_t size;
    uint64_t mark;
    CUstream stream;
} slot;

typedef struct {
    uint64_t seed;
    int device;
    size_t operations;
    CUstream streams[STREAMS];
    CUevent event;
    slot slots[SLOTS];
} player;

static void fill(player *self, slot *block) {
    static const size_t bounds[] = {4 * KIB, MIB, 6 * MIB, 40 * MIB};
    *block = (slot){.size = 8 + draw(&self->seed, bounds[draw(&self->seed, COUNT(bounds))]),
                    .mark = self->seed,
                    .stream = self->streams[draw(&self->seed, STREAMS)]};
    pageweave_status status =
        pageweave_allocate(&block->pointer, block->size, self->device, block->stream,
                           block->stream == self->streams[1] ? PAGEWEAVE_PERMANENT_STREAM : 0);
    if (status == PAGEWEAVE_OK)
        stamp(block->pointer, block->size, block->mark, block->stream);
    else if (status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
        ck_abort_msg("%s", pageweave_last_error());
}

static void empty(player *self, slot *block) {
    CUstream reader =
        draw(&self->seed, 4) ? block->stream : self->streams[draw(&self->seed, STREAMS)];
    if (reader != block->stream) {
        DRIVER(cuEventRecord(self->event, block->stream));
        DRIVER(cuStreamWaitEvent(reader, self->event, 0));
        OK(pageweave_record_stream(block->pointer, self->device, reader));
    }
    check_stamp(block->pointer, block->size, block->mark, reader);
    pageweave_free(block->pointer, block->size, self->device, block->stream);
    block->pointer = NULL;
}

static void *play(void *argument) {
    player *self = argument;
    use_device(self->device);
    DRIVER(cuEventCreate(&self->event, 0));
    for (size_t i = 1; i < STREAMS; i++)
        self->streams[i] = new_stream();
    for (size_t i = 0; i < self->operations; i++) {
        slot *block = &self->slots[draw(&self->seed, SLOTS)];
        (block->pointer ? empty : fill)(self, block);
        size_t chance = draw(&self->seed, 400);
        if (chance == 0)
            OK(pageweave_empty_cache());
        else if (chance < 4)
            OK(pageweave_validate());
        else if (chance < 8)
            DRIVER(cuStreamSynchronize(self->streams[draw(&self->seed, STREAMS)]));
    }
    for (slot *block = self->slots; block < self->slots + SLOTS; block++)
        if (block->pointer)
            empty(self, block);
    return NULL;
}

static void start_variant(int seed, const char *size) {
    static const char *const cards[] = {"schedule:late", "schedule:random",
                                        "schedule:random,vmm:off", "schedule:random,alias:refused"};
    char card[128];
    snprintf(card, sizeof card, "%s,%s,data:sparse,seed:%d", cards[seed % COUNT(cards)], size,
             seed);
    start(card, "");
    said();
}

static void expect_nothing_held(void) {
    OK(pageweave_empty_cache());
    ck_assert_int_eq(counter("handles"), 0);
    ck_assert_int_eq(counter("mappings"), 0);
}

TEST_LOOP(one_thread, 12) {
    start_variant(_i, "memory:160M");
    play(&(player){.seed = (uint64_t)_i, .operations = 4000});
    ck_assert_int_gt(device_stats().failures, 0);
    expect_nothing_held();
}
END_TEST

TEST_LOOP(four_threads_on_two_devices, 4) {
    static player players[4];
    pthread_t threads[4];
    start_variant(_i, "memory:320M,devices:2");
    for (int i = 0; i < 4; i++) {
        players[i] = (player){.seed = (uint64_t)(10 * _i + i), .device = i % 2, .operations = 2000};
        pthread_create(&threads[i], NULL, play, &players[i]);
    }
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
    expect_nothing_held();
}
END_TEST
