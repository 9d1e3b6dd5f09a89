#include "offload/residency/threads.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "allocator/device.h"

/* Threads that wait for Python's lock wake every 5 ms, so a longer silence might never come. */
enum { SILENCE_NANOSECONDS = 1000000 };

typedef struct {
    bool all_asleep;
    unsigned long long sleeps; /* how often they have gone to sleep, in all */
} census;

static void count_thread(const char *id, census *found) {
    char path[320], text[8192];
    snprintf(path, sizeof path, "/proc/self/task/%s/status", id);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = file < 0 ? 0 : read(file, text, sizeof text - 1);
    if (file >= 0)
        close(file);
    text[length < 0 ? 0 : length] = 0;
    static const char SLEEPS[] = "\nvoluntary_ctxt_switches:";
    const char *sleeps = strstr(text, SLEEPS);
    found->all_asleep &= strstr(text, "\nState:\tS") || strstr(text, "\nState:\tZ");
    found->sleeps += 1 + (sleeps ? strtoull(sleeps + sizeof SLEEPS - 1, NULL, 10) : 0);
}

static census count_other_threads(void) {
    DIR *threads = opendir("/proc/self/task");
    census found = {.all_asleep = threads};
    long self = syscall(SYS_gettid);
    for (const struct dirent *each = NULL; found.all_asleep && (each = readdir(threads));) {
        long id = strtol(each->d_name, NULL, 10);
        if (id && id != self)
            count_thread(each->d_name, &found);
    }
    if (threads)
        closedir(threads);
    return found;
}

static int64_t milliseconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

pageweave_status pw_await_stillness(pw_device *device, unsigned patience, bool *is_still) {
    int64_t deadline = 0;
    for (*is_still = false; !*is_still && (!deadline || milliseconds_now() < deadline);) {
        census before = count_other_threads();
        PW_TRY(pw_device_await_users(device));
        deadline = deadline ? deadline : milliseconds_now() + patience;
        if (before.all_asleep && !before.sleeps) {
            *is_still = true;
            break;
        }
        nanosleep(&(struct timespec){.tv_nsec = SILENCE_NANOSECONDS}, NULL);
        census after = count_other_threads();
        *is_still = before.all_asleep && after.all_asleep && before.sleeps == after.sleeps;
    }
    return PAGEWEAVE_OK;
}
