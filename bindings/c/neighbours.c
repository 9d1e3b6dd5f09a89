#include "bindings/c/neighbours.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "allocator/base/context.h"

enum { MOST_PROCESSES = 128, MOST_NAMED = 4 };

/* nvmlProcessInfo_v2_t and nvmlMemory_t. */
typedef struct {
    unsigned pid;
    unsigned long long used;
    unsigned gpu_instance, compute_instance;
} process_info;

typedef struct {
    unsigned long long total, free, used;
} memory_info;

static struct {
    int (*init)(void);
    int (*find)(const char *bus_id, void **gpu);
    int (*memory)(void *gpu, memory_info *memory);
    int (*processes)(void *gpu, unsigned *count, process_info *processes);
    int (*name)(unsigned pid, char *name, unsigned capacity);
} nvml;

static bool has_nvml;

static void load_nvml(void) {
    const char *names[] = {"nvmlInit_v2", "nvmlDeviceGetHandleByPciBusId_v2",
                           "nvmlDeviceGetMemoryInfo", "nvmlDeviceGetComputeRunningProcesses_v2",
                           "nvmlSystemGetProcessName"};
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL), *found[5];
    for (size_t i = 0; i < 5; i++)
        if (!library || !(found[i] = dlsym(library, names[i])))
            return;
    memcpy(&nvml, found, sizeof nvml);
    has_nvml = !nvml.init();
}

/* By bus, because NVML numbers the GPUs without regard to CUDA_VISIBLE_DEVICES. */
static void *find_gpu(int ordinal) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_nvml);
    CUdevice device = 0;
    char bus_id[32];
    void *gpu = NULL;
    return has_nvml && !pw_driver.device_get(&device, ordinal) &&
                   !pw_driver.device_bus_id(bus_id, sizeof bus_id, device) &&
                   !nvml.find(bus_id, &gpu)
               ? gpu
               : NULL;
}

static int larger_first(const void *left, const void *right) {
    unsigned long long a = ((const process_info *)left)->used;
    unsigned long long b = ((const process_info *)right)->used;
    return (a < b) - (a > b);
}

size_t pw_name_other_processes(int ordinal, pw_writer *out) {
    process_info processes[MOST_PROCESSES];
    unsigned count = MOST_PROCESSES, named = 0;
    void *gpu = find_gpu(ordinal);
    if (!gpu || nvml.processes(gpu, &count, processes))
        return PW_UNKNOWN_SHARE;
    /* In a container NVML gives the host's pids, and this process cannot be told from the rest. */
    bool sees_self = false, has_sizes = false;
    for (unsigned i = 0; i < count; i++) {
        bool is_self = processes[i].pid == (unsigned)getpid();
        sees_self |= is_self;
        has_sizes |= is_self && processes[i].used <= PW_LARGEST_REQUEST;
    }
    qsort(processes, count, sizeof *processes, larger_first);

    size_t total = 0;
    for (const process_info *each = processes; each < processes + count; each++) {
        /* WSL reports every size as "not available". */
        if (each->pid == (unsigned)getpid() || each->used > PW_LARGEST_REQUEST)
            continue;
        total += each->used;
        char path[256] = "";
        if (named++ >= MOST_NAMED)
            continue;
        if (nvml.name(each->pid, path, sizeof path))
            strcpy(path, "a process");
        path[strcspn(path, "\n\r\x1b")] = '\0';
        pw_write(out, "%s%.60s (pid %u, %s)", named > 1 ? ", " : "",
                 strrchr(path, '/') ? strrchr(path, '/') + 1 : path, each->pid,
                 PW_SIZE(each->used));
    }
    if (total && !sees_self)
        pw_write(out, ", which may include this process");
    return has_sizes ? total : PW_UNKNOWN_SHARE;
}

size_t pw_free_on_gpu(int ordinal) {
    memory_info memory = {0};
    void *gpu = find_gpu(ordinal);
    return gpu && !nvml.memory(gpu, &memory) ? memory.free : 0;
}
