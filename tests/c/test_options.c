#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "allocator/base/options.h"
#include "tests/c/disk_faults.h"
#include "tests/c/support.h"

static const pw_options *fixed(void) {
    const pw_options *options = NULL;
    OK(pw_options_fix(&options));
    return options;
}

static const char *const spellings[] = {
    "headroom:1536M",
    "headroom:1.5GiB",
    "headroom:1610612736 bytes",
    "backend:lib.so.1;x.y headroom:1.5Gi",
    "backend:lib.so;x.y headroom:1.5G",
    " Headroom = 1.5 gb , ",
    "'headroom:1610612736'",
    "HEADROOM:\"1536 MiB\"",
    "headroom:1,headroom:1.5G",
    "backend:pageweave headroom:1.5G",
    "backend:pageweave; verbose; headroom:1.5 G;",
    "backend=pageweave stitch=on headroom=1.5 GiB verbose",
    "backend:/my libs/a;b.so headroom : 1.5G\nstitch:on",
    "roundup_power2_divisions:[32:256, >:1] trace:'a b:c' headroom:1.5G",
    "backend:'/a,b/lib.so',,headroom:1.5g\r\n",
};

TEST_LOOP(sizes_are_read_as_people_type_them, COUNT(spellings)) {
    OK(pageweave_configure(spellings[_i], NULL, 0));
    ck_assert_uint_eq(fixed()->headroom, 1536 * MIB);
}
END_TEST

static const struct {
    const char *options;
    size_t milliseconds;
} intervals[] = {{"verbose:90s", 90000}, {"verbose=1.5 min", 90000}, {"VERBOSE: 90 seconds", 90000},
                 {"verbose:90", 90000},  {"verbose:250ms", 250},     {"verbose:2H", 7200000},
                 {"verbose:1", 0},       {"verbose:5s,verbose", 0}};

TEST_LOOP(intervals_are_read_as_people_type_them, COUNT(intervals)) {
    size_t milliseconds = 1;
    char path[32];
    OK(pageweave_configure(intervals[_i].options, NULL, 0));
    OK(pageweave_configure("report:my runs/1,2.html", NULL, 0));
    OK(pageweave_get_log_interval(&milliseconds));
    OK(pageweave_get_report(path, sizeof path));
    ck_assert_uint_eq(milliseconds, intervals[_i].milliseconds);
    ck_assert_str_eq(path, "my runs/1,2.html");
    ck_assert(fixed()->verbose.on);
}
END_TEST

static const char *const mistakes[][2] = {
    {"disk:/mnt/a,b", "If 'b' belongs to the path before it, quote that path"},
    {"report:runs/a,b.html", "If 'b.html' belongs to the path"},
    {"pined_limit:1G", "did you mean 'pinned_limit'"},
    {"expandable_segment:True", "did you mean 'expandable_segments'"},
    {"headroom:lots", "headroom needs a size"},
    {"headroom:-1", "headroom needs a size"},
    {"headroom:1e99G", "headroom needs a size"},
    {"device_limit:0.9", "device_limit needs a size"},
    {"page_size:3M", "a multiple of 2M"},
    {"page_size:0", "a multiple of 2M"},
    {"page_size:2G", "up to 1G"},
    {"headroom:2Gx", "headroom needs a size"},
    {"per_process_memory_fraction:-1", "a number from 0 to 1"},
    {"stitch:maybe", "on or off"},
    {"trace:", "a file name"},
    {"report:", "a file name"},
    {"disk", "disk needs off or a folder"},
    {"disk:on", "disk needs off or a folder"},
    {"disk:auto", "disk needs off or a folder"},
    {"disk:100G", "its size goes in disk_limit"},
    {"disk_limit:100G", "disk_limit needs the option disk"},
    {"disk:off,disk_limit:100", "disk_limit needs a unit"},
    {"disk:/no/such folder", "'/no/such folder' does not exist"},
    {"disk:/dev/null", "'/dev/null' is not a folder"},
    {"disk:/dev/shm", "'/dev/shm' is in RAM"},
    {"disk:/proc", "'/proc' cannot be written to"},
    {"ram:64", "ram needs a size, such as 64G"},
    {"ram:lots", "ram needs a size, such as 64G"},
    {"verbose:5ms", "an interval from 10ms to 24h"},
    {"verbose:25h", "an interval from 10ms to 24h"},
    {"verbose:3weeks", "an interval from 10ms to 24h"},
    {"verbose:often", "an interval from 10ms to 24h"},
    {"overflow:16", "overflow needs a unit: write 16G, 16M, or 16B"},
    {"pinned_limit:512", "pinned_limit needs a unit"},
    {"host_limit:16000", "host_limit needs a unit"},
    {"headroom:1,5G", "headroom has a comma in its number, '1,5G'"},
    {"garbage_collection_threshold:0,6", "has a comma in its number"},
    {"headroom:2 gigs", "headroom needs a size"},
    {"offload auto", "offload needs a colon or a comma"},
    {"stitch:on ofload:auto", "did you mean 'offload'"},
    {"per_process_memory_fraction:50", "a number from 0 to 1"},
};

TEST_LOOP(a_mistake_is_named_and_changes_nothing, COUNT(mistakes)) {
    char options[128];
    snprintf(options, sizeof options, "verbose:on,%s", mistakes[_i][0]);
    ck_assert_int_eq(pageweave_configure(options, NULL, 0), PAGEWEAVE_INVALID_ARGUMENT);
    CONTAINS(pageweave_last_error(), mistakes[_i][1]);
    ck_assert(!fixed()->verbose.on);
}
END_TEST

TEST(the_keys_of_pytorch_are_handed_back) {
    char theirs[128];
    OK(pageweave_configure("backend:pageweave,expandable_segments:true,stitch:off,"
                           "roundup_power2_divisions:[32:256,>:1]",
                           theirs, sizeof theirs));
    ck_assert_str_eq(theirs, "expandable_segments:True,roundup_power2_divisions:[32:256,>:1]");
    ck_assert(!fixed()->stitch);
}
END_TEST

static const char *const paths[] = {"run 1.csv", "my trace", "run lr=0.1.csv",
                                    "a;b.csv",   "at 12:30", "1,5"};

TEST_LOOP(a_path_may_hold_what_would_part_other_options, COUNT(paths)) {
    char options[128];
    snprintf(options, sizeof options, "trace:%s overflow:16B", paths[_i]);
    OK(pageweave_configure(options, NULL, 0));
    ck_assert_str_eq(fixed()->trace, paths[_i]);
    ck_assert_uint_eq(fixed()->overflow, 16);
}
END_TEST

TEST(the_fraction_of_pytorch_is_a_limit_until_a_call_raises_it) {
    start("memory:64M", "per_process_memory_fraction:2.5e-1");
    said();
    double fraction = 0;
    OK(pageweave_get_memory_fraction(0, &fraction));
    ck_assert_double_eq(fraction, 0.25);
    ck_assert_ptr_null(pageweave_malloc(18 * MIB, 0, NULL));
    OK(pageweave_configure("per_process_memory_fraction:1", NULL, 0));
    OK(pageweave_configure("per_process_memory_fraction:0.5", NULL, 0));
    CONTAINS(said(), "per_process_memory_fraction is ignored");
    ck_assert_ptr_eq(strchr(said(), '\n'), strrchr(said(), '\n'));
    OK(pageweave_set_memory_fraction(0, 1));
    OK(pageweave_get_memory_fraction(0, &fraction));
    ck_assert_double_eq(fraction, 1);
    allocate(64 * MIB, NULL);
}
END_TEST

TEST(words_have_their_usual_synonyms) {
    OK(pageweave_configure("offload:checkpoint,overflow:off,page_size:auto", NULL, 0));
    pageweave_offload_mode mode = 0;
    OK(pageweave_get_offload_mode(&mode));
    ck_assert_int_eq(mode, PAGEWEAVE_OFFLOAD_CHECKPOINTS);
    OK(pageweave_configure("offload:False", NULL, 0));
    OK(pageweave_get_offload_mode(&mode));
    ck_assert_int_eq(mode, PAGEWEAVE_OFFLOAD_OFF);
    ck_assert_uint_eq(fixed()->overflow, 0);
}
END_TEST

TEST(lean_is_off_until_it_is_named) {
    int on = 1;
    OK(pageweave_get_lean(&on));
    ck_assert_int_eq(on, 0);
    start("", "lean");
    allocate(1, NULL);
    OK(pageweave_get_lean(&on));
    ck_assert_int_eq(on, 1);
}
END_TEST

TEST(a_long_trace_is_written_as_it_goes_and_may_be_at_home) {
    enter_scratch_folder();
    setenv("HOME", ".", 1);
    start("", "trace:~/trace.csv");
    for (int i = 0; i < 5000; i++)
        OK(pageweave_release(allocate(100, NULL)));
    struct stat status;
    ck_assert_int_eq(stat("trace.csv", &status), 0);
    ck_assert_int_gt(status.st_size, 100 * KIB);
}
END_TEST

static const char *const folders[] = {"disk:my disk",
                                      "disk:my disk//",
                                      "disk:./my disk/../my disk",
                                      "Disk = 'my disk/'",
                                      "disk:~/my disk",
                                      "disk:\"~/my disk\" lean",
                                      "disk_limit:1G;disk:my disk",
                                      "disk:my disk disk_limit:1G"};

TEST_LOOP(a_folder_is_read_as_people_type_it_and_outlasts_a_change_of_directory, COUNT(folders)) {
    char expected[PATH_MAX];
    const char *home = enter_scratch_folder();
    snprintf(expected, sizeof expected, "%s/my disk", home);
    setenv("HOME", home, 1);
    mkdir(expected, 0700);
    OK(pageweave_configure(folders[_i], NULL, 0));
    ck_assert_int_eq(chdir("/"), 0);
    OK(pageweave_configure(folders[_i], NULL, 0));
    ck_assert_str_eq(fixed()->disk, expected);
    OK(pageweave_configure(folders[_i], NULL, 0));
    OK(pageweave_configure("disk:~/./my disk", NULL, 0));
    ck_assert_int_eq(pageweave_configure("disk:elsewhere", NULL, 0), PAGEWEAVE_INVALID_ARGUMENT);
    CONTAINS(pageweave_last_error(), "disk cannot change");
    rmdir(expected);
}
END_TEST

static const char *const no_folders[] = {"disk:off", "disk:False", "disk:0", "disk:None"};

TEST_LOOP(the_disk_can_be_turned_off_again_and_keep_its_limit, COUNT(no_folders)) {
    setenv("HOME", enter_scratch_folder(), 1);
    setenv("PAGEWEAVE_CONF", "disk:~", 1);
    OK(pageweave_configure("disk_limit:1G", NULL, 0));
    OK(pageweave_configure(no_folders[_i], NULL, 0));
    OK(pageweave_configure("disk_limit:2G", NULL, 0));
    ck_assert_str_eq(fixed()->disk, "");
}
END_TEST

static void expect_folder_refused(const char *words) {
    ck_assert_int_eq(pageweave_configure("disk:.", NULL, 0), PAGEWEAVE_INVALID_ARGUMENT);
    CONTAINS(pageweave_last_error(), words);
}

TEST(a_read_only_folder_is_refused) {
    enter_scratch_folder();
    ck_assert_int_eq(chmod(".", 0555), 0);
    /* Root may write anywhere, so it acts as nobody meanwhile. */
    uid_t user = geteuid();
    ck_assert(user || !seteuid(65534));
    expect_folder_refused("cannot be written to: Permission denied");
    ck_assert_int_eq(seteuid(user), 0);
}
END_TEST

TEST(a_file_system_that_cannot_keep_the_promises_is_refused) {
    enter_scratch_folder();
    lack_open_flag(O_DIRECT);
    expect_folder_refused("cannot bypass the page cache");
    lack_open_flag(0);
    simgpu_configure("disk_fault:no_fallocate");
    expect_folder_refused("cannot reserve and free parts of a file");
}
END_TEST

TEST(the_string_wins_over_the_variable) {
    setenv("PAGEWEAVE_CONF", "headroom:1M,pinned_limit:2M", 1);
    OK(pageweave_configure("headroom:3M", NULL, 0));
    ck_assert_uint_eq(fixed()->headroom, 3 * MIB);
    ck_assert_uint_eq(fixed()->pinned_limit, 2 * MIB);
}
END_TEST

TEST(a_bad_variable_is_spoken_by_the_plain_function) {
    setenv("PAGEWEAVE_CONF", "stich:off", 1);
    said();
    ck_assert_ptr_null(pageweave_malloc(100, 0, NULL));
    CONTAINS(said(), "in PAGEWEAVE_CONF: unknown option 'stich'; did you mean 'stitch'");
}
END_TEST

TEST(options_are_fixed_by_the_first_block) {
    start("", "headroom:1M");
    allocate(100, NULL);
    OK(pageweave_configure("headroom:1M", NULL, 0));
    ck_assert_int_eq(pageweave_configure("headroom:2M", NULL, 0), PAGEWEAVE_INVALID_ARGUMENT);
    CONTAINS(pageweave_last_error(), "headroom cannot change");
}
END_TEST

/* Whatever the text, it is applied whole or named as a mistake, and what PyTorch is handed fits
 * the room that was promised and reads back the same. */
TEST(mutated_options_never_do_harm) {
    static const char *const pieces[] = {"backend",
                                         "device_limit",
                                         "headroom",
                                         "stitch",
                                         "vmm",
                                         ";",
                                         "per_process_memory_fraction",
                                         "page_size",
                                         "pinned_limit",
                                         "pinned_reuse",
                                         "host_limit",
                                         "host_pool",
                                         "offload",
                                         "overflow",
                                         "trace",
                                         "verbose",
                                         "expandable_segments",
                                         "roundup_power2_divisions",
                                         ":",
                                         ":",
                                         ":",
                                         "=",
                                         ",",
                                         ",",
                                         ",",
                                         " ",
                                         "\"",
                                         "'",
                                         "[",
                                         "]",
                                         "~/",
                                         "-",
                                         ".",
                                         "0",
                                         "2",
                                         "1.5",
                                         "99999999999999999999",
                                         "1e9",
                                         "M",
                                         "GiB",
                                         "kb",
                                         "on",
                                         "off",
                                         "true",
                                         "auto",
                                         "sync",
                                         "jemalloc",
                                         "checkpoint",
                                         "\t",
                                         "\xff",
                                         "%s%n"};
#ifdef COVERAGE
    enum { ROUNDS = 5000 }; /* counting branches makes each far slower */
#else
    enum { ROUNDS = 100000 };
#endif
    uint64_t seed = 7;
    int accepted = 0;
    for (int round = 0; round < ROUNDS; round++) {
        char text[512] = "", again[512];
        for (size_t count = 1 + draw(&seed, 9); count--;)
            strncat(text, pieces[draw(&seed, COUNT(pieces))], 32);
        if (!draw(&seed, 4))
            text[draw(&seed, strlen(text))] = (char)draw(&seed, 256);
        size_t room = strlen(text) + 1;
        char *theirs = malloc(room);
        if (pageweave_configure(text, theirs, room) == PAGEWEAVE_OK) {
            accepted++;
            OK(pageweave_configure(text, again, sizeof again));
            REQUIRE(!strcmp(theirs, again), "'%s' gave '%s', cut to '%s'", text, again, theirs);
        } else {
            REQUIRE(strstr(pageweave_last_error(), "option"), "'%s' is not explained", text);
        }
        free(theirs);
    }
    ck_assert_int_gt(accepted, ROUNDS / 100);
}
END_TEST

TEST(truth_is_handed_back_as_pytorch_spells_it) {
    char theirs[128];
    OK(pageweave_configure("expandable_segments:FALSE,pinned_free_catch_all:true", theirs,
                           sizeof theirs));
    ck_assert_str_eq(theirs, "expandable_segments:False,pinned_free_catch_all:True");
}
END_TEST

TEST(a_path_stays_as_it_is_without_a_home_and_must_fit) {
    static char options[PATH_MAX + 16] = "trace:";
    memset(options + strlen(options), 'x', PATH_MAX);
    ck_assert_int_eq(pageweave_configure(options, NULL, 0), PAGEWEAVE_INVALID_ARGUMENT);
    CONTAINS(pageweave_last_error(), "trace needs a file name");
    unsetenv("HOME");
    OK(pageweave_configure("trace:~/trace.csv", NULL, 0));
    ck_assert_ptr_null(pw_options_if_fixed());
    ck_assert_str_eq(fixed()->trace, "~/trace.csv");
}
END_TEST

TEST(a_bad_variable_fails_the_first_reading_of_an_option) {
    pageweave_offload_mode mode = 0;
    setenv("PAGEWEAVE_CONF", "offload:on", 1);
    ck_assert_int_eq(pageweave_get_offload_mode(&mode), PAGEWEAVE_INVALID_ARGUMENT);
    ck_assert_int_eq(pageweave_get_memory_fraction(0, &(double){0}), PAGEWEAVE_INVALID_ARGUMENT);
    CONTAINS(pageweave_last_error(), "offload needs asked, checkpoints, auto, all or off");
    setenv("PAGEWEAVE_CONF", "offload:auto", 1);
    OK(pageweave_get_offload_mode(&mode));
    ck_assert_int_eq(mode, PAGEWEAVE_OFFLOAD_AUTO);
}
END_TEST
