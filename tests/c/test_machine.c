#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "offload/host/machine.h"
#include "offload/host/pressure.h"
#include "tests/c/fake_machine.h"
#include "tests/c/support.h"

#define JOBS "/sys/fs/cgroup/jobs/"
#define MINE JOBS "mine/"

static void set_mib(const char *path, size_t mib) {
    char text[32];
    snprintf(text, sizeof text, "%zu\n", mib * MIB);
    set_machine_file(path, text);
}

static int64_t mib_to_spare(void) { return pw_ram_to_spare() / (int64_t)MIB; }

TEST(the_machine_keeps_an_eighth_and_at_most_8_gib) {
    start("", "ram:1G");
    set_machine_ram(32 * GIB, 10 * GIB);
    ck_assert_int_eq(mib_to_spare(), 6 * 1024);
    set_machine_ram(32 * GIB, GIB);
    ck_assert_int_eq(mib_to_spare(), -3 * 1024);
    set_machine_ram(512 * GIB, 10 * GIB);
    ck_assert_int_eq(mib_to_spare(), 2 * 1024);
}
END_TEST

TEST(the_cgroup_with_least_to_spare_counts) {
    set_machine_file("/proc/self/cgroup", "0::/jobs/mine\n");
    set_mib(MINE "memory.max", 800);
    set_machine_file(MINE "memory.high", "max\n");
    set_mib(MINE "memory.current", 500);
    ck_assert_int_eq(mib_to_spare(), 200);
    set_machine_file(MINE "memory.stat", "file 104857600\nshmem 73400320\n"
                                         "inactive_file 20971520\nactive_file 10485760\n");
    ck_assert_int_eq(mib_to_spare(), 230);
    set_mib(JOBS "memory.max", 1600);
    set_mib(JOBS "memory.current", 1350);
    ck_assert_int_eq(mib_to_spare(), 50);
    ck_assert_uint_eq(pw_survey_ram().available, 250 * MIB);
    set_mib(MINE "memory.high", 400);
    ck_assert_int_eq(mib_to_spare(), -120);
    ck_assert_uint_eq(pw_survey_ram().available, 0);
    set_machine_ram(8 * GIB, 512 * MIB);
    ck_assert_int_eq(mib_to_spare(), -512);
}
END_TEST

/* A container sees its own cgroup at the root, whatever its path says. */
TEST_LOOP(version_1_counts_the_files_of_cgroups_below, 2) {
    set_machine_file("/proc/self/cgroup", _i ? "4:memory:/docker/abc\n0::/\n" : "4:memory:/");
    set_machine_file("/sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    set_mib("/sys/fs/cgroup/memory/memory.usage_in_bytes", 500);
    set_machine_file("/sys/fs/cgroup/memory/memory.stat",
                     "inactive_file 0\nactive_file 0\n"
                     "total_inactive_file 20971520\ntotal_active_file 10485760\n");
    set_machine_ram(8 * GIB, 2 * GIB);
    ck_assert_int_eq(mib_to_spare(), 1024);
    set_mib("/sys/fs/cgroup/memory/memory.limit_in_bytes", 800);
    ck_assert_int_eq(mib_to_spare(), 230);
}
END_TEST

TEST_LOOP(what_cannot_be_read_sets_no_bound, 4) {
    const char *texts[] = {NULL, "", "MemTotal: 1024 kB\n", "MemAvailable: plenty\n"};
    set_machine_file("/proc/meminfo", texts[_i]);
    set_machine_file("/proc/self/cgroup", "0::/jobs/mine\n");
    set_mib(MINE "memory.max", 800);
    set_machine_file(MINE "memory.current", texts[_i]);
    ck_assert_int_gt(pw_ram_to_spare(), PW_LARGEST_REQUEST);
    ck_assert_uint_eq(pw_survey_ram().available, 800 * MIB);
}
END_TEST

static void *poll_until_short(void *seen) {
    while ((*(int64_t *)seen = mib_to_spare()) == 1024)
        continue;
    return NULL;
}

TEST(a_polling_thread_sees_a_change) {
    pthread_t thread;
    int64_t seen = 0;
    set_machine_ram(8 * GIB, 2 * GIB);
    ck_assert_int_eq(pthread_create(&thread, NULL, poll_until_short, &seen), 0);
    for (int i = 0; i < 1000; i++)
        set_machine_ram(8 * GIB, 2 * GIB);
    set_machine_ram(8 * GIB, 0);
    pthread_join(thread, NULL);
    ck_assert_int_eq(seen, -1024);
}
END_TEST

static void put_file(const char *name, const char *text) {
    FILE *file = fopen(name, "w");
    fputs(text, file);
    fclose(file);
}

TEST(the_lowest_cgroup_limit_above_the_process_counts) {
    enter_scratch_folder();
    mkdir("jobs", 0700);
    mkdir("jobs/mine", 0700);
    mkdir("memory", 0700);
    put_file("jobs/memory.max", "1000\n");
    put_file("jobs/mine/memory.max", "max\n");
    put_file("memory/memory.limit_in_bytes", "500\n");
    put_file("v2", "0::/jobs/mine\n");
    put_file("v1", "5:cpu:/\n4:memory:/docker/abc\n");
    ck_assert_uint_eq(pw_cgroup_limit("v2", "."), 1000);
    put_file("jobs/mine/memory.high", "700\n");
    ck_assert_uint_eq(pw_cgroup_limit("v2", "."), 700);
    ck_assert_uint_eq(pw_cgroup_limit("v1", "."), 500);
    ck_assert_uint_eq(pw_cgroup_limit("missing", "."), SIZE_MAX);
}
END_TEST

static const struct {
    size_t ranks;
    char *variables[3];
} launchers[] = {
    {4, {"LOCAL_WORLD_SIZE=4", "SLURM_STEP_TASKS_PER_NODE=1"}},
    {4, {"LOCAL_SIZE=4"}},
    {8, {"SLURM_NTASKS_PER_NODE=8"}},
    {8, {"SLURM_TASKS_PER_NODE=8(x2)", "SLURM_NODEID=1"}},
    {4, {"SLURM_STEP_TASKS_PER_NODE=4(x2),3", "SLURM_NODEID=1", "ENVIRONMENT=BATCH"}},
    {3, {"SLURM_STEP_TASKS_PER_NODE=4(x2),3,2", "SLURM_NODEID=2", "SLURM_NTASKS_PER_NODE=8"}},
    {1, {"SLURM_TASKS_PER_NODE=32", "ENVIRONMENT=BATCH"}},
    {1, {"SLURM_TASKS_PER_NODE=,(x", "LOCAL_SIZE=-2"}},
};

TEST_LOOP(ranks_share_the_machines_budgets, COUNT(launchers)) {
    const pw_options automatic = {.pinned_limit = PW_AUTO, .host_limit = PW_AUTO, .ram = PW_AUTO};
    clearenv();
    size_t pinned = pw_pinned_limit(&automatic), host = pw_host_limit(&automatic);
    ck_assert_uint_eq(pinned, pw_usable_ram() / 2);
    ck_assert_uint_eq(host, pw_usable_ram() / 3 * 2);
    for (size_t i = 0; i < 3 && launchers[_i].variables[i]; i++)
        putenv(launchers[_i].variables[i]);
    ck_assert_uint_eq(pw_pinned_limit(&automatic), pinned / launchers[_i].ranks);
    ck_assert_uint_eq(pw_host_limit(&automatic), host / launchers[_i].ranks);
}
END_TEST
