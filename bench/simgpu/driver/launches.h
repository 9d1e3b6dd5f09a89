/* Checking the pointers that are given to kernels and to NVIDIA's libraries. */
#pragma once

#include <stdarg.h>

#include "bench/simgpu/driver/state.h"

/* launches.c */

typedef enum {
    SIM_MAY_BE_NUMBER,  /* a kernel's parameter, whose type is unknown */
    SIM_MAY_BE_END,     /* the same, of a kernel that is known to read backwards */
    SIM_MAY_BE_ON_HOST, /* the same, of one that is known to get host pointers and not use them */
    SIM_READ,           /* a library's operand. It may be written too */
    SIM_WRITTEN,
} sim_role;

enum { SIM_MAX_POINTERS = 512 };

typedef struct {
    uintptr_t address;
    sim_role role;
} sim_pointer;

typedef struct {
    const char *name; /* lasts as long as the process */
    bool is_unread;   /* so pointers may be missing */
    size_t count;
    sim_pointer pointers[SIM_MAX_POINTERS];
} sim_launch_pointers;

void sim_start_pointers(sim_launch_pointers *launch, const char *name);
void sim_add_pointer(sim_launch_pointers *launch, uintptr_t address, sim_role role);

/* Checks a launch, or adds it to the stream's capture. Call it without the simulator's lock: it
 * asks pageweave, which calls the driver with its own lock held. */
CUresult sim_check_launch(const sim_launch_pointers *launch, int device, CUstream stream);

/* What cudaGetSymbolAddress gives for every symbol of every module. */
extern char sim_symbol[4096];

/* graphs.c */

void sim_capture_launch(sim_graph *graph, const sim_launch_pointers *launch);

/* kernels.c. Modules and functions last as long as the process. */

typedef struct {
    void **parameters, **extra; /* as cuLaunchKernel takes them */
    unsigned grid[2];
} sim_arguments;

CUmodule sim_load_module(const void *image);
CUfunction sim_function_named(CUmodule module, const char *name);

/* The kernel that the runtime knows by this host function, or NULL. */
CUfunction sim_function_of_stub(const void *stub);
CUresult sim_launch_kernel(CUfunction function, CUstream stream, sim_arguments given);

/* routines.c: the functions of cuBLAS, cuDNN and the like, which check their operands and compute
 * nothing. */

typedef struct {
    char zeros[256]; /* for the real library's functions that have no stand-in */
    int device;
    CUstream stream;
    uintptr_t workspace;
    bool has_scalars_on_device;
} sim_handle;

/* The current GPU, or the first where this thread has no context yet. */
int sim_device_in_use(void);
sim_handle *sim_new_handle(void);

/* A signature has a letter for each integer or pointer after the handle. Floating-point values are
 * left out, since they are passed in registers of their own.
 *
 *   r  an operand             n  an int; if it is 0, nothing is touched
 *   w  a result               s  a scalar, on the host or the GPU as the handle says
 *   .  anything else          b  a buffer, and its size_t after it
 *
 * Returns false after a hazard. */
bool sim_run_routine(const char *name, const sim_handle *handle, const char *signature,
                     va_list arguments);

#define SIM_ROUTINE(name, signature, failure)                                                      \
    int name(const sim_handle *handle, ...) {                                                      \
        va_list arguments;                                                                         \
        va_start(arguments, handle);                                                               \
        bool passed = sim_run_routine(#name, handle, signature, arguments);                        \
        va_end(arguments);                                                                         \
        return passed ? 0 : (failure);                                                             \
    }
