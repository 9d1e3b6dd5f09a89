/* Which parts of the disk's file are reserved, and under data:sparse what they hold.
 *
 * A read gives exactly what was written, so checksums agree. That takes little memory, because a
 * skipped memcpy leaves the writer's buffer as it was: a cell that is written from memory which has
 * not changed since its last transfer shares that transfer's bytes. */
#include "allocator/base/table.h"
#include "bench/simgpu/driver/state.h"

#define CELL (64 * PW_KIB)

/* The start of a cell, whose other bytes are zeros. It never changes. */
typedef struct {
    size_t references, size;
    char bytes[];
} contents;

typedef struct {
    contents *held;
    bool reserved;
} cell;

static cell *cells;
static size_t cell_count, reserved_cells;
static pw_table last_seen; /* the whole cell that last came from, or went to, each address */

static cell *cell_at(size_t position) {
    size_t index = position / CELL;
    if (index >= cell_count) {
        size_t count = 2 * index + 1;
        cells = sim_resize(cells, count * sizeof *cells);
        memset(cells + cell_count, 0, (count - cell_count) * sizeof *cells);
        cell_count = count;
    }
    return &cells[index];
}

static void let_go(contents *held) {
    if (held && !--held->references)
        free(held);
}

size_t sim_image_reserved(void) { return reserved_cells * CELL; }

void sim_image_reserve(pw_stretch stretch, bool reserved) {
    for (size_t at = pw_round_up(stretch.start, CELL); at + CELL <= pw_end_of(stretch);
         at += CELL) {
        cell *whole = cell_at(at);
        reserved_cells += (size_t)reserved - (size_t)whole->reserved;
        whole->reserved = reserved;
        if (!reserved) {
            let_go(whole->held);
            whole->held = NULL;
        }
    }
}

/* Here and below it is memmove, since memcpy is shadowed. */
static contents *overlay(const contents *old, size_t offset, const char *source, size_t size) {
    size_t total = pw_max(old ? old->size : 0, offset + size);
    contents *made = sim_zeroed(sizeof *made + total);
    made->references = 1;
    made->size = total;
    if (old)
        memmove(made->bytes, old->bytes, old->size);
    memmove(made->bytes + offset, source, size);
    return made;
}

static void remember(const char *memory, contents *seen) {
    if (!pw_table_reserve(&last_seen))
        return;
    seen->references++;
    let_go(pw_table_remove(&last_seen, (uintptr_t)memory));
    pw_table_add(&last_seen, (uintptr_t)memory, seen);
}

static contents *share_or_copy(const char *source) {
    contents *last = pw_table_find(&last_seen, (uintptr_t)source);
    if (last && !memcmp(last->bytes, source, CELL)) {
        last->references++;
        return last;
    }
    contents *made = overlay(NULL, 0, source, CELL);
    remember(source, made);
    return made;
}

void sim_image_write(pw_stretch stretch, const char *source) {
    SIM_LOCK();
    for (size_t done = 0, size = 0; done < stretch.size; done += size) {
        size_t offset = (stretch.start + done) % CELL;
        size = pw_min(stretch.size - done, CELL - offset);
        cell *target = cell_at(stretch.start + done);
        contents *old = target->held;
        target->held =
            size == CELL ? share_or_copy(source + done) : overlay(old, offset, source + done, size);
        let_go(old);
    }
}

void sim_image_read(pw_stretch stretch, char *target) {
    SIM_LOCK();
    for (size_t done = 0, size = 0; done < stretch.size; done += size) {
        size_t offset = (stretch.start + done) % CELL;
        size = pw_min(stretch.size - done, CELL - offset);
        contents *held = cell_at(stretch.start + done)->held;
        size_t stored = held ? pw_min(size, pw_saturating_sub(held->size, offset)) : 0;
        if (stored)
            memmove(target + done, held->bytes + offset, stored);
        memset(target + done + stored, 0, size - stored);
        if (stored == CELL)
            remember(target + done, held);
    }
}
