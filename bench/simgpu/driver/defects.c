/* The settings that make the simulated driver or disk defective, so that pageweave and its selftest
 * can be shown to notice. */
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "bench/simgpu/driver/state.h"

/* Smaller copies stay sound, so that a program lives long enough to compute wrong results. */
#define SMALLEST_CORRUPTED (64 * PW_KIB)

sim_defects sim_defect;

/* FUNCTION, or FUNCTION/CODE. */
static bool read_broken_call(pw_text value, sim_breakage breakage) {
    const char *slash = memchr(value.start, '/', value.length);
    pw_text name = {value.start, slash ? (size_t)(slash - value.start) : value.length};
    /* The driver's and the runtime's launches all pass through this one function. */
    pw_text site = pw_text_is(name, "cuLaunchKernel") ? pw_text_of("sim_launch") : name;
    snprintf(sim_defect.function, sizeof sim_defect.function, "%.*s", PW_TEXT(site));
    sim_defect.breakage = breakage;
    sim_defect.error = CUDA_ERROR_UNKNOWN;
    if (!slash)
        return name.length;
    return pw_parse_size((pw_text){slash + 1, value.length - name.length - 1}, &sim_defect.error);
}

static struct {
    sim_disk_fault kind;
    size_t countdown;
    bool lasting;
} disk_fault;

/* KIND, KIND/NTH or KIND/NTH+. */
static bool read_disk_fault(pw_text value) {
    /* In the order of sim_disk_fault. */
    static const char *const kinds[] = {"off",        "full",        "full_at_write", "write_error",
                                        "read_error", "short_read",  "changed",       "interrupted",
                                        "partial",    "no_fallocate"};
    const char *slash = memchr(value.start, '/', value.length);
    pw_text name = {value.start, slash ? (size_t)(slash - value.start) : value.length};
    disk_fault.countdown = 1;
    disk_fault.lasting = !slash || value.start[value.length - 1] == '+';
    if (slash &&
        !pw_parse_size((pw_text){slash + 1, value.length - name.length - 1 - disk_fault.lasting},
                       &disk_fault.countdown))
        return false;
    for (disk_fault.kind = 0; disk_fault.kind < sizeof kinds / sizeof *kinds; disk_fault.kind++)
        if (pw_text_is(name, kinds[disk_fault.kind]))
            return true;
    return false;
}

bool sim_disk_fault_is_due(sim_disk_fault kind) {
    if (kind != disk_fault.kind || !disk_fault.countdown)
        return false;
    bool due = disk_fault.countdown == 1;
    disk_fault.countdown -= !(due && disk_fault.lasting);
    sim_count.disk_faults += due;
    return due;
}

bool sim_read_defect(pw_text key, pw_text value) {
    if (pw_text_is(key, "disk_fault"))
        return read_disk_fault(value);
    if (pw_text_is(key, "fail"))
        return read_broken_call(value, SIM_FAILS);
    if (pw_text_is(key, "hang"))
        return read_broken_call(value, SIM_HANGS);
    if (pw_text_is(key, "crash"))
        return read_broken_call(value, SIM_CRASHES);

    const struct {
        const char *key, *value;
        bool *present;
    } defects[] = {
        {"corrupt", "pinned", &sim_defect.corrupts_pinned},
        {"corrupt", "pageable", &sim_defect.corrupts_pageable},
        {"waits", "ignored", &sim_defect.ignores_waits},
        {"events", "early", &sim_defect.early_events},
        {"relaxed", "ignored", &sim_defect.ignores_relaxed_mode},
        {"remap", "forgets", &sim_defect.remap_forgets},
        {"rounding", "random", &sim_defect.random_rounding},
    };
    for (size_t i = 0; i < sizeof defects / sizeof *defects; i++) {
        if (pw_text_is(key, defects[i].key) && pw_text_is(value, defects[i].value)) {
            *defects[i].present = true;
            return true;
        }
    }
    return false;
}

CUresult sim_break_call(const char *function) {
    size_t length = strlen(sim_defect.function);
    if (!length || strncmp(function, sim_defect.function, length) != 0 ||
        (function[length] && strcmp(function + length, "_v2") != 0))
        return CUDA_SUCCESS;
    if (sim_defect.breakage == SIM_CRASHES)
        raise(SIGSEGV);
    if (sim_defect.breakage == SIM_HANGS)
        for (;;)
            pause();
    return (CUresult)sim_defect.error;
}

bool sim_corrupts(size_t size, bool pageable) {
    return size >= SMALLEST_CORRUPTED &&
           (pageable ? sim_defect.corrupts_pageable : sim_defect.corrupts_pinned);
}
