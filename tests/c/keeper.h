/* A keeper for tests, whose tensors are blocks with a known value in every word. */
#pragma once

#include "tests/c/support.h"

typedef struct {
    pageweave_parcel *parcel;
    void *block; /* NULL while away */
    size_t size;
    uint64_t mark;
    bool busy; /* something else refers to it */
} tensor;

/* Returns the first failure of any errand. The tensors' addresses are their tags. */
pageweave_status run_errands(pageweave_ledger *ledger, CUstream stream);

/* Allocates, fills and saves a tensor, then runs errands. */
pageweave_status save(tensor *made, pageweave_ledger *ledger, size_t size,
                      pageweave_urgency urgency, CUstream stream);

/* Claims the tensor and checks every word, then runs errands. */
pageweave_status claim(tensor *saved, pageweave_ledger *ledger, CUstream stream);

void discard(tensor *saved);

pageweave_ledger *new_ledger(void);

/* One that answers shortages, for tensors on the default stream. */
pageweave_ledger *new_spilling_ledger(void);
void answer_shortage(pageweave_ledger *ledger);
pageweave_offload_stats offload_stats(void);
