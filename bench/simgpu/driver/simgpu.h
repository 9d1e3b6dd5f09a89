/* Controls of the simulated GPU, for tests and benchmarks (docs/simulator.md). */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
#include <cuda.h>

/* Applies settings on top of the SIMGPU variable. A mistake ends the process, naming it. */
void simgpu_configure(const char *settings);

/* A figure by name, such as "held_peak", or the number of calls to a driver function. */
int64_t simgpu_counter(const char *name, int device);
void simgpu_reset_peaks(void);

/* The real time that this thread has spent inside the simulator since it first asked. */
int64_t simgpu_own_nanoseconds(void);

/* Fails the nth call from now to `function`, or to any if NULL; if `lasting`, all later ones
 * too. An nth of 0 turns faults off. */
void simgpu_fail(const char *function, unsigned nth, bool lasting, int error);

/* The first thing that would have gone wrong on a GPU, or "". It makes later calls fail. */
const char *simgpu_hazard(void);

typedef struct {
    uintptr_t address;
    size_t size;
    bool writes;
} simgpu_access;

/* Whether a kernel on that GPU could use the GPU memory at this address. */
int simgpu_reaches(uintptr_t address, int device);

/* Announces a kernel whose work the caller then does at once, on the CPU. Its accesses count as
 * unfinished until the host has waited for them. */
CUresult simgpu_kernel(const char *name, int device, void *stream, const simgpu_access *accesses,
                       size_t count);

/* Charges the cost model for an operator that does this much arithmetic and memory traffic. */
CUresult simgpu_charge(int device, void *stream, double flops, bool half, size_t bytes);

/* Adds what that operator reads and writes in mapped host memory. */
CUresult simgpu_charge_link(int device, void *stream, size_t read, size_t written);

/* The same for an operator on the host's own cores. */
void simgpu_charge_host(size_t bytes);

/* Announces that the CPU is about to touch host memory. */
CUresult simgpu_host_access(const char *name, const simgpu_access *accesses, size_t count);

#pragma GCC visibility pop
