/* Finds a block's record from its address: open addressing, at most half full. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uintptr_t address; /* 0 in an empty slot */
    void *record;
} pw_slot;

typedef struct {
    pw_slot *slots;
    size_t capacity, count;
} pw_table;

/* Makes room for one more. Until that is used, pw_table_add cannot fail. */
bool pw_table_reserve(pw_table *table);
void pw_table_add(pw_table *table, uintptr_t address, void *record);
void *pw_table_find(const pw_table *table, uintptr_t address);
void *pw_table_remove(pw_table *table, uintptr_t address);
