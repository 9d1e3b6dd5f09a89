/* Frees every other block, then asks for all the free memory as one block. */
#include <pageweave.h>
#include <stdio.h>

enum { BLOCKS = 8, BLOCK_SIZE = 64 << 20 };

static void *allocate(size_t size) {
    void *block = pageweave_malloc(size, 0, NULL);
    if (!block)
        fprintf(stderr, "%s\n", pageweave_last_error());
    return block;
}

int main(void) {
    void *blocks[BLOCKS];
    for (int i = 0; i < BLOCKS; i++)
        if (!(blocks[i] = allocate(BLOCK_SIZE)))
            return 1;
    for (int i = 0; i < BLOCKS; i += 2)
        pageweave_free(blocks[i], BLOCK_SIZE, 0, NULL);
    if (!allocate((size_t)BLOCKS / 2 * BLOCK_SIZE))
        return 1;

    pageweave_device_stats stats;
    pageweave_get_device_stats(0, &stats, sizeof stats);
    printf("%d MiB allocated, %d MiB held\n",
           (int)(stats.allocated_bytes[PAGEWEAVE_ALL].current >> 20),
           (int)(stats.held_bytes[PAGEWEAVE_ALL].current >> 20));
    return 0;
}
