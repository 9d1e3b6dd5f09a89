/* Replays an allocation trace through pageweave on the simulated GPU, and prints as JSON what
 * the simulator counted. docs/traces.md gives the format and the meaning of each figure. */
#include <cuda.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "allocator/base/table.h"
#include "allocator/base/units.h"
#include "bench/simgpu/driver/simgpu.h"
#include "pageweave.h"

typedef struct operation {
    char kind;
    size_t bytes;
    uintptr_t stream;
    size_t allocation; /* for a free: the index of its allocation */
    void *pointer;
} operation;

typedef struct {
    operation *operations;
    size_t count, peak_live;
} trace;

static _Noreturn void stop(size_t line, const char *problem) {
    if (line)
        fprintf(stderr, "replay: line %zu: %s\n", line, problem);
    else
        fprintf(stderr, "replay: %s\n", problem);
    exit(2);
}

/* Table keys are spaced like addresses, and never 0. */
static uintptr_t key_of(uintptr_t id) { return (id << 9 | id >> 55) ^ UINTPTR_MAX; }

static bool read_fields(const char *text, uintptr_t *fields, size_t count) {
    size_t read = 0;
    for (char *end = NULL; read < count && *text == ','; text = end) {
        fields[read++] = strtoull(text + 1, &end, 10);
        if (end == text + 1)
            return false;
    }
    return read >= 3 && !text[strspn(text, " \r\n")];
}

static trace read_trace(FILE *file, uintptr_t device) {
    trace result = {0};
    pw_table live = {0};
    size_t capacity = 0, live_bytes = 0, number = 0;
    for (char line[256]; fgets(line, sizeof line, file);) {
        number++;
        if (strchr("#\r\n", line[0]))
            continue;
        uintptr_t fields[4] = {0}; /* id, bytes, stream, device */
        if (line[0] != 's' && (!strchr("af", line[0]) || !read_fields(line + 1, fields, 4)))
            stop(number, "expected a, f or s, then id, bytes and stream");
        if (line[0] != 's' && fields[3] != device)
            continue;
        if (result.count == capacity) {
            capacity = 2 * capacity + 1024;
            result.operations = realloc(result.operations, capacity * sizeof(operation));
        }
        if (!result.operations || !pw_table_reserve(&live))
            stop(number, "out of memory");

        operation next = {.kind = line[0], .bytes = fields[1], .stream = fields[2]};
        if (next.kind == 'a') {
            if (pw_table_find(&live, key_of(fields[0])))
                stop(number, "this id is already allocated");
            pw_table_add(&live, key_of(fields[0]), (void *)(result.count + 1));
            live_bytes += next.bytes;
            result.peak_live = pw_max(result.peak_live, live_bytes);
        } else if (next.kind == 'f') {
            size_t position = (size_t)pw_table_remove(&live, key_of(fields[0]));
            if (!position)
                stop(number, "this id is not allocated");
            next.allocation = position - 1;
            /* NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): realloc kept it */
            live_bytes -= result.operations[next.allocation].bytes;
        }
        result.operations[result.count++] = next;
    }
    free(live.slots);
    if (!result.peak_live)
        stop(0, "the trace holds no allocation on this device");
    return result;
}

static CUstream stream_for(uintptr_t id) {
    static pw_table streams;
    CUstream stream = id ? pw_table_find(&streams, key_of(id)) : NULL;
    if (id && !stream) {
        if (cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) || !pw_table_reserve(&streams))
            stop(0, "cannot create a stream");
        pw_table_add(&streams, key_of(id), stream);
    }
    return stream;
}

static int64_t mapping_calls(void) {
    return simgpu_counter("cuMemMap", 0) + simgpu_counter("cuMemUnmap", 0);
}

static bool run(const trace *work, size_t card, bool report) {
    char settings[96];
    snprintf(settings, sizeof settings, "data:sparse,context:0,memory:%zu", card);
    simgpu_configure(settings);
    CUcontext context = NULL;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context))
        stop(0, "cannot start the simulated GPU");

    int64_t *calls = calloc(work->count, sizeof *calls), before = 0;
    size_t steps = 0;
    bool fits = calls;
    for (operation *each = work->operations; fits && each < work->operations + work->count;
         each++) {
        if (each->kind == 'f') {
            pageweave_free(work->operations[each->allocation].pointer, 0, 0, NULL);
        } else if (each->kind == 's') {
            calls[steps++] = mapping_calls() - before;
            before = mapping_calls();
        } else {
            pageweave_status status =
                pageweave_allocate(&each->pointer, each->bytes, 0, stream_for(each->stream),
                                   PAGEWEAVE_PERMANENT_STREAM);
            if (status != PAGEWEAVE_OK && status != PAGEWEAVE_OUT_OF_DEVICE_MEMORY)
                stop(0, pageweave_last_error());
            fits = status == PAGEWEAVE_OK;
        }
    }
    if (pageweave_validate() != PAGEWEAVE_OK)
        stop(0, pageweave_last_error());
    if (fits && report) {
        printf("\"peak_held\": %" PRId64 ", \"mapping_calls\": [", simgpu_counter("held_peak", 0));
        for (size_t step = 0; step < steps; step++)
            printf("%s%" PRId64, step ? ", " : "", calls[step]);
        printf("], ");
    }
    free(calls);
    return fits;
}

/* In a child, because an allocator cannot be started twice in one process. */
static bool completes(const trace *work, size_t card, bool report) {
    int status = 0;
    fflush(stdout);
    pid_t child = fork();
    if (!child)
        exit(!run(work, card, report));
    if (child < 0 || waitpid(child, &status, 0) < 0 || !WIFEXITED(status) ||
        WEXITSTATUS(status) > 1)
        stop(0, "the replay did not run to its end");
    return !WEXITSTATUS(status);
}

int main(int count, char **arguments) {
    if (count < 2 || count > 3)
        stop(0, "usage: replay TRACE [DEVICE], where TRACE may be - for standard input");
    FILE *file = strcmp(arguments[1], "-") ? fopen(arguments[1], "r") : stdin;
    if (!file) {
        perror(arguments[1]);
        return 2;
    }
    static trace work;
    work = read_trace(file, count == 3 ? strtoul(arguments[2], NULL, 10) : 0);
    fclose(file);

    const size_t step = 2 * PW_MIB;
    size_t too_small = (work.peak_live - 1) / step;
    size_t enough = pw_max(24 * PW_GIB, 3 * work.peak_live) / step;
    printf("{\"peak_live\": %zu, ", work.peak_live);
    if (!completes(&work, enough * step, true))
        stop(0, "the trace does not complete in three times its live bytes");
    while (too_small + 1 < enough) {
        size_t middle = (too_small + enough) / 2;
        *(completes(&work, middle * step, false) ? &enough : &too_small) = middle;
    }
    printf("\"smallest_card\": %zu}\n", enough * step);
    return 0;
}
