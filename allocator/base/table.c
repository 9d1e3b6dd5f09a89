#include "allocator/base/table.h"

#include <stdlib.h>

static size_t home(const pw_table *table, uintptr_t address) {
    return (size_t)(((address >> 9) * 0x9E3779B97F4A7C15ULL) >> 32) & (table->capacity - 1);
}

/* The slot that holds `address`, or the empty one where it would go. */
static size_t locate(const pw_table *table, uintptr_t address) {
    size_t at = home(table, address);
    while (table->slots[at].address && table->slots[at].address != address)
        at = (at + 1) & (table->capacity - 1);
    return at;
}

bool pw_table_reserve(pw_table *table) {
    if (2 * (table->count + 1) <= table->capacity)
        return true;
    pw_table larger = {.capacity = table->capacity ? 2 * table->capacity : 1024};
    larger.slots = calloc(larger.capacity, sizeof *larger.slots);
    if (!larger.slots)
        return false;
    for (size_t at = 0; at < table->capacity; at++)
        if (table->slots[at].address)
            pw_table_add(&larger, table->slots[at].address, table->slots[at].record);
    free(table->slots);
    *table = larger;
    return true;
}

void pw_table_add(pw_table *table, uintptr_t address, void *record) {
    table->slots[locate(table, address)] = (pw_slot){address, record};
    table->count++;
}

void *pw_table_find(const pw_table *table, uintptr_t address) {
    return table->count ? table->slots[locate(table, address)].record : NULL;
}

void *pw_table_remove(pw_table *table, uintptr_t address) {
    if (!table->count)
        return NULL;
    size_t mask = table->capacity - 1, empty = locate(table, address);
    void *record = table->slots[empty].record;
    if (!record)
        return NULL;
    /* Pull later entries back, so that no search stops early at the emptied slot. */
    for (size_t at = (empty + 1) & mask; table->slots[at].address; at = (at + 1) & mask) {
        size_t displacement = (at - home(table, table->slots[at].address)) & mask;
        if (displacement >= ((at - empty) & mask)) {
            table->slots[empty] = table->slots[at];
            empty = at;
        }
    }
    table->slots[empty] = (pw_slot){0};
    table->count--;
    return record;
}
