/* The policy and its queues by themselves, with no driver. */
#include "offload/residency/policy.h"
#include "offload/residency/tuning.h"
#include "tests/c/support.h"

enum { MOST = 512, PERIOD = 8000 };
#define START ((int64_t)1 << 32)
#define CAPACITY (3200 * MIB)
#define WINDOW (CAPACITY / PW_WINDOW_PART)

static pw_queues queues;
static pw_entry entries[MOST];
static size_t entry_count;

static void begin(void) {
    queues = (pw_queues){.clock = {.now = START, .horizon = PW_HORIZON, .period = PERIOD},
                         .last_eviction = START,
                         .round = 1};
    entry_count = 0;
}

static void pass(uint64_t operators) {
    queues.clock.now += operators;
    queues.round += operators;
}

static void move_to(pw_entry *entry, pw_state state) {
    pw_queues_lease(&queues, entry);
    while (entry->state != state)
        pw_queues_move(&queues, entry, entry->state == PW_FETCHING ? PW_CLEAN : entry->state + 1);
    pw_queues_return(&queues, entry);
}

/* A use, after which the next is expected so much later. */
static void use(pw_entry *entry, int64_t gap, bool awaited) {
    pw_queues_lease(&queues, entry);
    entry->users = 1;
    entry->announced = true;
    entry->awaited = awaited;
    entry->next_use = queues.clock.now + gap;
    entry->lead = PW_LEAST_LEAD;
    entry->entered = queues.round;
    pw_queues_return(&queues, entry);
    entry->users = 0;
    pw_queues_update(&queues, entry);
}

static pw_entry *add(size_t size, pw_state state, int64_t gap) {
    pw_entry *entry = &entries[entry_count++];
    pw_queues_add(&queues, entry, size);
    move_to(entry, state);
    use(entry, gap, gap > 0);
    return entry;
}

static pw_action short_of(size_t bytes) {
    return pw_policy(&queues, (pw_room){.capacity = CAPACITY, .shortage = bytes});
}

static pw_action when_full(void) {
    return pw_policy(&queues, (pw_room){.capacity = CAPACITY, .allocated = CAPACITY});
}

#define EXPECT(action, expected_kind, expected_entry)                                              \
    do {                                                                                           \
        pw_action found = (action);                                                                \
        ck_assert_int_eq(found.kind, expected_kind);                                               \
        ck_assert_ptr_eq(found.entry, expected_entry);                                             \
    } while (0)

/* Carries out the write-backs that a full GPU asks for, and returns their size. */
static size_t write_ahead(void) {
    size_t bytes = 0;
    for (pw_action action; (action = when_full()).kind; bytes += action.entry->size) {
        ck_assert_int_eq(action.kind, PW_WRITE_BACK);
        move_to(action.entry, PW_WRITING);
    }
    return bytes;
}

static void compare_with_a_scan(pw_state state, uint64_t key, uint64_t from, uint64_t to) {
    pw_node *queue = queues.ready[PW_LAZY][state];
    pw_entry *outside = NULL;
    size_t bytes = 0;
    for (pw_node *node = pw_tree_first(queue); node; node = pw_tree_next(queue, node)) {
        pw_entry *entry = (pw_entry *)node;
        bytes += node->key <= key ? entry->size : 0;
        if (!outside && (entry->next_use < from || entry->next_use > to))
            outside = entry;
    }
    REQUIRE(pw_queue_bytes(queue) == queues.totals[PW_LAZY][state].bytes, "a wrong total");
    REQUIRE(pw_queue_bytes_up_to(queue, key) == bytes, "a wrong sum");
    REQUIRE(pw_queue_first_outside(queue, from, to) == outside, "a wrong buffer");
}

TEST(the_ends_and_summaries_of_queues_agree_with_a_scan) {
    uint64_t seed = 1;
    begin();
    for (size_t i = 0; i < 100; i++)
        add(1 + draw(&seed, 1000), PW_DIRTY, 1);
    for (int i = 0; i < 3000; i++) {
        pw_entry *entry = &entries[draw(&seed, entry_count)];
        use(entry, (int64_t)draw(&seed, 200) - 100, true);
        pw_queues_lease(&queues, entry);
        pw_queues_move(&queues, entry,
                       entry->state == PW_FETCHING                  ? PW_CLEAN
                       : entry->state == PW_CLEAN && draw(&seed, 2) ? PW_DIRTY
                                                                    : entry->state + 1);
        pw_queues_return(&queues, entry);
        for (pw_state state = 0; state < PW_STATES; state++) {
            pw_node *queue = queues.ready[PW_LAZY][state];
            REQUIRE((pw_node *)queues.first[PW_LAZY][state] == pw_tree_first(queue) &&
                        (pw_node *)queues.last[PW_LAZY][state] == pw_tree_last(queue),
                    "a wrong end");
        }
        uint64_t from = START - draw(&seed, 110), to = START + draw(&seed, 110);
        compare_with_a_scan(PW_CLEAN, START - 100 + draw(&seed, 200), from, to);
        compare_with_a_scan(PW_WRITING, queues.write_backs - draw(&seed, 30), from, to);
    }
}
END_TEST

TEST(write_backs_of_one_round_are_waited_for_in_the_order_in_which_they_began) {
    begin();
    pw_entry *later = add(MIB, PW_DIRTY, 1000), *earlier = add(MIB, PW_DIRTY, 1001);
    move_to(earlier, PW_WRITING);
    move_to(later, PW_WRITING);
    EXPECT(short_of(MIB), PW_EVICT, earlier);
}
END_TEST

TEST(a_write_back_is_found_behind_any_number_that_are_needed_soon) {
    begin();
    for (int i = 0; i < 300; i++)
        add(MIB, PW_WRITING, 10);
    pw_entry *far = add(MIB, PW_WRITING, 1000);
    EXPECT(short_of(MIB), PW_EVICT, far);
}
END_TEST

TEST_LOOP(a_write_back_stands_in_for_a_dirty_buffer_only_if_its_use_is_far_too, 2) {
    begin();
    pw_entry *written = add(MIB, PW_WRITING, _i ? 3000 : 1000), *dirty = add(MIB, PW_DIRTY, 4000);
    EXPECT(short_of(MIB), _i ? PW_EVICT : PW_WRITE_BACK, _i ? written : dirty);
}
END_TEST

TEST(a_clean_buffer_goes_before_a_write_back_that_is_a_little_farther) {
    begin();
    add(MIB, PW_WRITING, 1050);
    pw_entry *clean = add(MIB, PW_CLEAN, 1000);
    EXPECT(short_of(MIB), PW_EVICT, clean);
}
END_TEST

TEST_LOOP(a_buffer_that_is_about_to_die_goes_first_only_if_it_is_clean, 2) {
    begin();
    pw_entry *weight = add(MIB, PW_CLEAN, 1000), *spent = add(MIB, _i ? PW_CLEAN : PW_DIRTY, 1);
    use(spent, 5, false);
    EXPECT(short_of(MIB), PW_EVICT, _i ? spent : weight);
}
END_TEST

/* The last of the sizes is needed too soon to be considered. */
static const struct {
    size_t wanted;
    int victim;
} fits[] = {{8, 0}, {12, 1}, {30, 2}, {45, 2}, {56, 4}, {75, 3}, {300, 0}};

TEST_LOOP(clean_victims_free_little_more_than_is_wanted, COUNT(fits)) {
    static const size_t sizes[] = {8, 8, 32, 80, 60, 90, 56};
    begin();
    for (int i = 0; i < COUNT(sizes); i++)
        add(sizes[i] * MIB, PW_CLEAN, i < COUNT(sizes) - 1 ? 1000 - i : 800);
    EXPECT(short_of(fits[_i].wanted * MIB), PW_EVICT, &entries[fits[_i].victim]);
}
END_TEST

TEST(the_search_for_a_close_fit_is_short) {
    begin();
    for (int i = 0; i <= PW_CLOSE_FIT_WALK; i++)
        add((i < PW_CLOSE_FIT_WALK ? 50 : 10) * MIB, PW_CLEAN, 1000 - i);
    EXPECT(short_of(10 * MIB), PW_EVICT, entries);
}
END_TEST

static void pass_over(size_t count, bool were_fetched) {
    for (size_t i = 0; i < count; i++) {
        pw_entry *entry = add(MIB, were_fetched ? PW_FETCHING : PW_DIRTY, 0);
        move_to(entry, PW_CLEAN);
        pass(10);
    }
}

TEST(victims_with_no_prediction_are_scattered_once_they_have_been_fetched) {
    begin();
    pass_over(160, true);
    for (int i = 0; i < 20; i++)
        move_to(short_of(MIB).entry, PW_EVICTED);
    for (size_t first = 0; first < 160; first += 20) {
        int evicted = 0;
        for (size_t i = first; i < first + 20; i++)
            evicted += entries[i].state == PW_EVICTED;
        REQUIRE(first < 60 ? !evicted : evicted >= 3 && evicted <= 5, "%d from %zu", evicted,
                first);
    }
}
END_TEST

TEST(victims_with_no_prediction_go_by_age_until_then) {
    begin();
    pw_entry *dirty = add(MIB, PW_DIRTY, 0);
    pass(10);
    pass_over(100, false);
    EXPECT(short_of(MIB), PW_WRITE_BACK, dirty);
    move_to(dirty, PW_EVICTED);
    EXPECT(short_of(MIB), PW_EVICT, dirty + 1);
}
END_TEST

TEST_LOOP(scattering_takes_no_buffer_that_is_ranked_otherwise_or_too_large, 3) {
    begin();
    pass_over(1, true);
    pass(1000);
    if (_i)
        add(_i == 1 ? MIB : 2 * WINDOW, PW_CLEAN, _i == 1 ? -1 : 0);
    EXPECT(short_of(MIB), PW_EVICT, entries);
}
END_TEST

TEST_LOOP(an_age_counts_for_less_than_a_known_distance, 2) {
    begin();
    pw_entry *old = add(MIB, PW_CLEAN, _i ? 0 : -1);
    pass(1050);
    pw_entry *predicted = add(MIB, PW_CLEAN, 1000);
    EXPECT(short_of(MIB), PW_EVICT, _i ? predicted : old);
}
END_TEST

/* They are overdue in the second run. */
TEST_LOOP(clean_victims_count_by_their_bytes_however_many_they_are, 2) {
    begin();
    for (int i = 0; i < 100; i++)
        add(WINDOW / 200, PW_CLEAN, _i ? -3000 : 3000);
    for (int i = 0; i < 200; i++)
        add(WINDOW / 200, PW_DIRTY, 2000);
    add(WINDOW, PW_CLEAN, 1000);
    ck_assert_uint_eq(write_ahead(), WINDOW / 2);
}
END_TEST

static void evict_at_once(size_t bytes, uint64_t unused_for) {
    pw_entry *entry = add(bytes, PW_DIRTY, 10 * PERIOD);
    pass(unused_for);
    move_to(entry, PW_EVICTED);
}

static const struct {
    size_t burst, always, halfway;
    uint64_t unused_for;
} bursts[] = {{200, 50, 100, 1000}, {2000, 100, 200, 1000}, {200, 0, 0, 10}};

TEST_LOOP(write_backs_begin_gradually_ahead_of_a_burst, COUNT(bursts)) {
    uint64_t lead = PERIOD / PW_BURST_LEAD_PART;
    begin();
    for (int i = 0; i < 100; i++)
        add(10 * MIB, PW_DIRTY, 5 * PERIOD);
    evict_at_once(bursts[_i].burst * MIB, bursts[_i].unused_for);
    evict_at_once(MIB, bursts[_i].unused_for);
    pass(PERIOD - bursts[_i].unused_for - lead);
    ck_assert_uint_eq(write_ahead(), WINDOW + bursts[_i].always * MIB);
    pass(lead / 2);
    ck_assert_uint_eq(write_ahead(), bursts[_i].halfway * MIB);
    pass(lead / 2);
    ck_assert_uint_eq(write_ahead(), 0);
}
END_TEST

TEST(a_burst_that_does_not_come_again_is_forgotten) {
    begin();
    evict_at_once(200 * MIB, 1000);
    evict_at_once(MIB, PERIOD);
    ck_assert_uint_eq(queues.largest_burst.bytes, MIB);
}
END_TEST

TEST_LOOP(a_prefetch_waits_for_a_long_write_back_only_if_no_other_is_in_flight, 3) {
    begin();
    pw_entry *written = add(_i == 2 ? WINDOW : 3 * WINDOW, PW_WRITING, 1000);
    pass(1);
    add(MIB, PW_EVICTED, 1);
    if (_i)
        add(MIB, PW_FETCHING, 1);
    EXPECT(when_full(), _i == 1 ? PW_NO_ACTION : PW_EVICT, _i == 1 ? NULL : written);
}
END_TEST
