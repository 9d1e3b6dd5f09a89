/* NVML. It sees all of the machine's GPUs. A GPU's handle is its PCI bus: its place, plus one. */
#include <stdio.h>
#include <unistd.h>

#include "bench/simgpu/driver/state.h"

#pragma GCC diagnostic ignored "-Wmissing-prototypes"
#pragma GCC visibility push(default)

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, OTHER_PID = 4242424 };

typedef struct {
    unsigned pid;
    unsigned long long used;
    unsigned gpu_instance, compute_instance;
} process_info;

SUCCEEDS(nvmlInit)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlShutdown)

int nvmlDeviceGetCount_v2(unsigned *count) {
    SIM_LOCK();
    *count = (unsigned)sim.devices;
    return 0;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) { return (int)cuDriverGetVersion(version); }

int nvmlSystemGetDriverVersion(char *version, unsigned capacity) {
    SIM_LOCK();
    int branch = sim.driver_version >= 13000 ? 580 : sim.driver_version >= 12000 ? 535 : 470;
    snprintf(version, capacity, "%d.0", branch);
    return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, uintptr_t *card) {
    const char *bus = strchr(bus_id, ':');
    *card = bus ? strtoul(bus + 1, NULL, 16) : 0;
    return *card ? 0 : INVALID_ARGUMENT;
}

static size_t held_by_this_process(uintptr_t card) {
    for (int ordinal = 0; (size_t)ordinal < sim_visible_count(); ordinal++)
        if (sim_card_at(ordinal) == card - 1)
            return (size_t)sim_count.held[ordinal].now + sim_count.overhead[ordinal];
    return 0;
}

int nvmlDeviceGetMemoryInfo(uintptr_t card, unsigned long long total_free_used[3]) {
    SIM_LOCK();
    total_free_used[0] = sim.card.memory;
    total_free_used[2] = sim.others[card - 1] + held_by_this_process(card);
    total_free_used[1] = pw_saturating_sub(sim.card.memory, total_free_used[2]);
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v2(uintptr_t card, unsigned *count, process_info *found) {
    SIM_LOCK();
    if (!sim.nvml)
        return NOT_SUPPORTED;
    if (*count < 2)
        return *count = 2, INSUFFICIENT_SIZE;
    *count = 0;
    if (held_by_this_process(card))
        found[(*count)++] = (process_info){(unsigned)getpid(), held_by_this_process(card), 0, 0};
    if (sim.others[card - 1])
        found[(*count)++] = (process_info){OTHER_PID, sim.others[card - 1], 0, 0};
    return 0;
}

int nvmlSystemGetProcessName(unsigned pid, char *name, unsigned capacity) {
    snprintf(name, capacity, "/usr/bin/%s", pid == OTHER_PID ? "other-job" : "python");
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses(uintptr_t card, unsigned *count) {
    *count = 0;
    return card ? 0 : INVALID_ARGUMENT;
}

int nvmlDeviceGetMaxPcieLinkGeneration(uintptr_t card, unsigned *generation) {
    SIM_LOCK();
    *generation = (unsigned)sim.card.pcie_generation;
    return card ? 0 : INVALID_ARGUMENT;
}

int nvmlDeviceGetCurrPcieLinkWidth(uintptr_t card, unsigned *width) {
    SIM_LOCK();
    *width = (unsigned)sim.card.pcie_lanes;
    return card ? 0 : INVALID_ARGUMENT;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }

int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }

int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }

#pragma GCC visibility pop
