/* Storages for tests: counted references to blocks, with a known word in every 512 bytes. As
 * PyTorch's do, they only swap memory. Everything that decides and orders is the library's. */
#pragma once

#include "tests/c/support.h"

typedef struct {
    pageweave_buffer *buffer;
    struct memory *owners;        /* NULL while evicted */
    struct memory *_Atomic users; /* the script's own reference, if it keeps one */
    size_t size;
    uint64_t mark;
    int saves;
    bool transient; /* its streams may be destroyed */
} tensor;

extern const pageweave_owner storage_owner;

/* One that answers shortages. */
pageweave_manager *new_manager(void);

/* Allocates and fills a tensor, to which the script refers until it drops it. */
pageweave_status make(tensor *made, pageweave_manager *manager, size_t size, CUstream stream);
void drop(tensor *used);

/* The script refers to a resident tensor again. */
void take(tensor *used);

pageweave_status save_again(tensor *used, pageweave_save save, CUstream stream);

/* Makes, saves and drops a tensor. One that moves now is then flushed. */
pageweave_status save(tensor *made, pageweave_manager *manager, size_t size,
                      pageweave_urgency urgency, CUstream stream);

/* Acquires the tensor and checks its words, without referring to it afterwards. */
pageweave_status acquire(tensor *saved, CUstream stream);

/* A kernel on the memory that the script refers to. One that writes changes the mark. */
void touch(tensor *used, bool writes, CUstream stream);

/* If the close fails, the memory is left for a second call to free. */
void discard(tensor *saved);

pageweave_offload_stats offload_stats(void);
