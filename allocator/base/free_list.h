/* Recycled records of one size, so that the hit path never calls malloc and a
 * multi-step change can secure all its records before it starts. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

typedef struct pw_spare {
    struct pw_spare *next;
} pw_spare;

typedef struct {
    pw_spare *spares;
    size_t count;
} pw_free_list;

static inline void pw_free_list_put(pw_free_list *list, void *record) {
    pw_spare spare = {list->spares};
    memcpy(record, &spare, sizeof spare);
    list->spares = record;
    list->count++;
}

static inline bool pw_free_list_reserve(pw_free_list *list, size_t count, size_t record_size) {
    while (list->count < count) {
        void *record = malloc(record_size);
        if (!record)
            return false;
        pw_free_list_put(list, record);
    }
    return true;
}

/* Only after a reserve. The record is not initialised. */
static inline void *pw_free_list_take(pw_free_list *list) {
    pw_spare spare;
    void *record = list->spares;
    memcpy(&spare, record, sizeof spare);
    list->spares = spare.next;
    list->count--;
    return record;
}
