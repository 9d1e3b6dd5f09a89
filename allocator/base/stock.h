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
} pw_stock;

static inline void pw_stock_put(pw_stock *stock, void *record) {
    pw_spare spare = {stock->spares};
    memcpy(record, &spare, sizeof spare);
    stock->spares = record;
    stock->count++;
}

static inline bool pw_stock_reserve(pw_stock *stock, size_t count, size_t record_size) {
    while (stock->count < count) {
        void *record = malloc(record_size);
        if (!record)
            return false;
        pw_stock_put(stock, record);
    }
    return true;
}

/* Only after a reserve. The record is not initialised. */
static inline void *pw_stock_take(pw_stock *stock) {
    pw_spare spare;
    void *record = stock->spares;
    memcpy(&spare, record, sizeof spare);
    stock->spares = spare.next;
    stock->count--;
    return record;
}
