/* The parts under allocator/base, each by itself. */
#undef PW_DEBUG
#define PW_DEBUG 2

#include "allocator/base/context.h"
#include "allocator/base/directory.h"
#include "allocator/base/table.h"
#include "tests/c/stand_ins.h"

/* A capital takes a lock and its small letter releases it: Start, Pool, Device, and Twin of the
 * device's rank. Then: wait for the GPU, sleep on the device's lock, claim that it is held, and a
 * false check, assertion and audit. */
static const char *const scripts[][2] = {
    {"SPDhdpsDdPp", NULL},
    {"PDpd", NULL},
    {"DdwSws", NULL},
    {"DP", "in pw_lock: !(pw_ranks_held >> lock->rank)"},
    {"DT", "in pw_lock"},
    {"DD", "in pw_lock"},
    {"Pd", "in pw_unlock"},
    {"Dw", "in play: !(pw_ranks_held & ~"},
    {"PDz", "in pw_await"},
    {"Ph", "in play: pw_ranks_held >>"},
    {"1", "pageweave: internal error in play: *step != '1'\n"},
    {"2", "in play: *step != '2'"},
    {"3", "in play: option vmm needs on or off"},
};

static void play(void *script) {
    pw_mutex locks[] = {PW_MUTEX(PW_RANK_DEVICE_START), PW_MUTEX(PW_RANK_HOST_POOL),
                        PW_MUTEX(PW_RANK_DEVICE), PW_MUTEX(PW_RANK_DEVICE)};
    pthread_cond_t change = PTHREAD_COND_INITIALIZER;
    start("", "");
    OK(pw_driver_open());
    for (const char *step = script; *step; step++) {
        for (int i = 0; i < COUNT(locks); i++) {
            if (*step == "SPDT"[i])
                pw_lock(&locks[i]);
            if (*step == "spdt"[i])
                pw_unlock(&locks[i]);
        }
        if (*step == 'w')
            OK(PW_WAIT(stream_synchronize, NULL));
        if (*step == 'z')
            pw_await(&change, &locks[2]);
        if (*step == 'h')
            PW_ASSERT_LOCKED(&locks[2]);
        PW_CHECK(*step != '1');
        PW_ASSERT(*step != '2');
        PW_AUDIT(*step == '3' ? pageweave_configure("vmm:maybe", NULL, 0) : PAGEWEAVE_OK);
    }
}

TEST_LOOP(a_broken_rule_aborts_and_is_named, COUNT(scripts)) {
    const char *message = scripts[_i][1];
    said();
    ck_assert_int_eq(aborts(play, (void *)scripts[_i][0]), message != NULL);
    if (message)
        CONTAINS(said(), message);
    else
        ck_assert_str_eq(said(), "");
}
END_TEST

static size_t depth_of(const pw_node *node) {
    return node ? 1 + pw_max(depth_of(node->smaller), depth_of(node->larger)) : 0;
}

/* The nodes are in order by index, so the shadow is a flag for each. */
TEST(a_tree_agrees_with_an_array) {
    enum { NODES = 200, PER_KEY = 8 };
    pw_node nodes[NODES], *root = NULL;
    bool inside[NODES] = {0};
    uint64_t seed = 1;
    for (size_t i = 0; i < NODES; i++)
        nodes[i] = (pw_node){.key = i / PER_KEY, .tie = i % PER_KEY * NODES + i};
    for (int round = 0; round < 4000; round++) {
        size_t changed = draw(&seed, NODES), place = draw(&seed, NODES);
        if ((inside[changed] = !inside[changed]))
            pw_tree_insert(&root, &nodes[changed]);
        else
            pw_tree_remove(&root, &nodes[changed]);

        pw_node *walked = pw_tree_first(root), *from = NULL, *up_to = NULL;
        for (size_t i = 0; i < NODES; i++) {
            if (!inside[i])
                continue;
            REQUIRE(walked == &nodes[i], "round %d: node %zu is out of order", round, i);
            walked = pw_tree_next(root, walked);
            from = !from && i >= place ? &nodes[i] : from;
            up_to = i <= place ? &nodes[i] : up_to;
        }
        REQUIRE(!walked && pw_tree_from(root, nodes[place].key, nodes[place].tie) == from &&
                    pw_tree_up_to(root, nodes[place].key, nodes[place].tie) == up_to,
                "round %d: a search around node %zu went wrong", round, place);
    }
}
END_TEST

TEST(a_tree_filled_in_order_stays_shallow) {
    static pw_node nodes[4096];
    pw_node *root = NULL;
    for (int i = 0; i < COUNT(nodes); i++) {
        nodes[i].tie = (uint64_t)i * 2 * MIB;
        pw_tree_insert(&root, &nodes[i]);
    }
    ck_assert_uint_lt(depth_of(root), 48);
}
END_TEST

TEST(the_directory_finds_what_a_walk_finds) {
    enum { CELLS = 300, SLOTS = 64 };
    static pw_holes holes;
    static pw_directory directory;
    static pw_free_list records;
    pw_range *taken[SLOTS] = {0};
    uint64_t seed = 1;
    ck_assert(pw_directory_open(&directory, CELLS * MIB, MIB) && pw_ranges_reserve(&records, 1));
    pw_directory_place(&directory, GIB, CELLS * MIB);
    holes.directory = &directory;
    const pw_range *first = pw_span_open(&records, &holes, GIB, CELLS * MIB, NULL);
    for (int round = 0; round < 20000; round++) {
        pw_range **slot = &taken[draw(&seed, SLOTS)];
        size_t size = 256 * KIB * (1 + draw(&seed, round % 50 ? 12 : 400));
        pw_range *hole = pw_holes_fit(&holes, size);
        REQUIRE(pw_ranges_reserve(&records, 1), "no memory");
        if (*slot)
            pw_holes_give(&records, &holes, *slot, 0);
        *slot = hole && !*slot ? pw_holes_carve(&records, hole, hole->start, size) : NULL;

        uintptr_t start = GIB + 256 * KIB * draw(&seed, 4 * CELLS);
        uintptr_t end = start + 1 + draw(&seed, GIB + CELLS * MIB - start);
        const pw_range *walked = first;
        while (walked && (!walked->holes || walked->size < MIB || pw_range_end(walked) <= start))
            walked = walked->after;
        REQUIRE(pw_directory_find(&directory, start, end) ==
                    (walked && walked->start < end ? walked : NULL),
                "round %d found the wrong hole", round);
    }
}
END_TEST

TEST(what_is_absent_is_not_found) {
    static pw_table table;
    static pw_holes holes;
    ck_assert(pw_table_reserve(&table));
    pw_table_add(&table, 512, &holes);
    ck_assert_ptr_null(pw_table_remove(&table, 1024));
    ck_assert_ptr_eq(pw_table_remove(&table, 512), &holes);
    ck_assert_ptr_null(pw_holes_largest(&holes));
}
END_TEST

static CUresult count_a_hundred(int *count) {
    *count = 100;
    return CUDA_SUCCESS;
}

TEST(cards_beyond_the_last_ordinal_are_not_visible) {
    OK(pw_driver_open());
    pw_driver.device_count = count_a_hundred;
    ck_assert_int_eq(pw_context_get(64, &(pw_context *){NULL}), PAGEWEAVE_INVALID_ARGUMENT);
    CONTAINS(pageweave_last_error(), "there is no GPU 64: 64 visible");
}
END_TEST

static CUresult name_nothing(CUresult result, const char **name) {
    *name = NULL;
    return result == CUDA_ERROR_UNKNOWN ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

TEST(an_error_without_a_name_keeps_its_number) {
    pw_driver.error_name = name_nothing;
    ck_assert_int_eq(pw_driver_check(CUDA_ERROR_UNKNOWN, "cuInit"), PAGEWEAVE_DRIVER_ERROR);
    ck_assert_str_eq(pageweave_last_error(), "cuInit failed with error (999)");
    ck_assert_int_eq(pw_driver_check(CUDA_ERROR_NOT_READY, "cuInit"), PAGEWEAVE_DRIVER_ERROR);
    ck_assert_str_eq(pageweave_last_error(), "cuInit failed with error (600)");
}
END_TEST

static CUresult refuse_to_tell(CUstream stream, CUstreamCaptureStatus *capture) {
    return stream && capture ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT : CUDA_ERROR_INVALID_VALUE;
}

TEST(a_stream_that_cannot_be_asked_has_no_identity) {
    start("", "");
    OK(pw_driver_open());
    CUstream stream = new_stream();
    ck_assert_uint_ne(pw_stream_identity(stream), 0);
    pw_driver.stream_capture_status = refuse_to_tell;
    ck_assert_uint_eq(pw_stream_identity(stream), 0);
    pw_driver.stream_capture_status = cuStreamIsCapturing;
    pw_driver.stream_id = NULL;
    ck_assert_uint_eq(pw_stream_identity(stream), 0);
}
END_TEST
