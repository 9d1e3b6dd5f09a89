/* A user's program from the first release. It is compiled against that release's header, beside
 * it, and runs on today's library. Never change it to make it pass. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pageweave.h"

#define MIB ((size_t)1 << 20)
#define EXPECT(condition) expect(condition, #condition)
#define DO(call) expect((call) == PAGEWEAVE_OK, #call)

/* A struct of the release's size, and bytes after it that the library must leave alone. */
#define GUARDED(type)                                                                              \
    struct {                                                                                       \
        type fields;                                                                               \
        int64_t guard;                                                                             \
    }
enum { UNTOUCHED = 0x5AFE };

static void expect(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "%s: %s\n", what, pageweave_last_error());
        exit(1);
    }
}

static const char *advise(size_t size) { return size ? "Our own advice." : NULL; }

static void use_the_device(void) {
    void *block = pageweave_malloc(3 * MIB + 1, 0, NULL), *too_large = NULL;
    GUARDED(pageweave_block_info) info = {.guard = UNTOUCHED};
    DO(pageweave_describe(block, &info.fields, sizeof info.fields));
    EXPECT(info.fields.size == 3 * MIB + 512 && info.fields.serial == 1 && info.guard == UNTOUCHED);

    pageweave_extent extents[4];
    EXPECT(pageweave_list_extents(0, extents, 4) == 2);
    EXPECT(extents[0].state == PAGEWEAVE_LIVE && extents[1].state == PAGEWEAVE_FREE);
    EXPECT(extents[0].size + extents[1].size == 4 * MIB);

    size_t largest = 0;
    DO(pageweave_set_memory_fraction(0, 0.5));
    DO(pageweave_largest_block(0, &largest));
    EXPECT(largest == 60 * MIB);
    EXPECT(pageweave_allocate(&too_large, 64 * MIB, 0, NULL, PAGEWEAVE_PERMANENT_STREAM) ==
           PAGEWEAVE_OUT_OF_DEVICE_MEMORY);
    EXPECT(strstr(pageweave_last_error(), "Our own advice.") != NULL);
    DO(pageweave_enable_peer(0, 0));
    DO(pageweave_record_stream(block, 0, NULL));
    pageweave_free(block, 3 * MIB + 1, 0, NULL);
    DO(pageweave_empty_cache());

    GUARDED(pageweave_device_stats) stats = {.guard = UNTOUCHED};
    pageweave_reset_device_stats(0, PAGEWEAVE_RESET_PEAKS);
    pageweave_get_device_stats(0, &stats.fields, sizeof stats.fields);
    EXPECT(stats.fields.held_bytes[PAGEWEAVE_LARGE].removed == 4 * MIB &&
           stats.fields.failures == 1);
    EXPECT(stats.fields.page_size == 2 * MIB && stats.fields.last_serial == 1 &&
           stats.guard == UNTOUCHED);
}

static void use_the_host(void) {
    void *block = NULL;
    DO(pageweave_host_allocate(&block, MIB));
    DO(pageweave_host_record_stream(block, 0, NULL));
    GUARDED(pageweave_host_stats) stats = {.guard = UNTOUCHED};
    pageweave_reset_host_stats(PAGEWEAVE_RESET_TOTALS);
    pageweave_get_host_stats(&stats.fields, sizeof stats.fields);
    EXPECT(stats.fields.live_bytes.current == MIB && stats.fields.pinned_limit == 256 * MIB &&
           stats.guard == UNTOUCHED);
    DO(pageweave_host_release(block));
    DO(pageweave_host_empty_cache());
}

static void offload(void) {
    pageweave_ledger *ledger = NULL;
    pageweave_parcel *parcel = NULL;
    uint64_t tag = 0;
    void *block = pageweave_malloc(8 * MIB, 0, NULL);
    DO(pageweave_ledger_open(&ledger, 0));
    DO(pageweave_parcel_open(&parcel, ledger, 8 * MIB, 7));
    DO(pageweave_parcel_save(parcel, PAGEWEAVE_MOVE_NOW, 0, 0));
    EXPECT(pageweave_next_errand(ledger, &tag) == PAGEWEAVE_SEND && tag == 7);
    DO(pageweave_parcel_send(parcel, block, NULL));
    pageweave_ledger_flush(ledger);
    EXPECT(pageweave_next_errand(ledger, &tag) == PAGEWEAVE_RELEASE);
    DO(pageweave_parcel_release(parcel));
    DO(pageweave_parcel_fetch(parcel, block, NULL));
    DO(pageweave_parcel_claim(parcel, block, NULL));
    DO(pageweave_parcel_close(parcel));
    DO(pageweave_release(block));
    pageweave_ledger_answer_shortages(ledger, pageweave_ledger_flush);

    GUARDED(pageweave_offload_stats) stats = {.guard = UNTOUCHED};
    pageweave_get_offload_stats(&stats.fields, sizeof stats.fields);
    EXPECT(stats.fields.bytes_to_host == 8 * MIB && stats.fields.bytes_to_device == 8 * MIB &&
           stats.guard == UNTOUCHED);
}

int main(void) {
    char text[4096];
    pageweave_offload_mode mode = PAGEWEAVE_OFFLOAD_OFF;
    DO(pageweave_configure(
        "device_limit:64M,pinned_limit:256M,offload:checkpoints,max_split_size_mb:64", text,
        sizeof text));
    DO(pageweave_get_offload_mode(&mode));
    EXPECT(!strcmp(text, "max_split_size_mb:64") && mode == PAGEWEAVE_OFFLOAD_CHECKPOINTS);
    pageweave_set_binding(&(pageweave_binding){.advise = advise}, sizeof(pageweave_binding));
    use_the_device();
    use_the_host();
    offload();
    DO(pageweave_validate());
    EXPECT(pageweave_stats_json(text, sizeof text) < sizeof text && pageweave_version()[0]);
    puts(text);
    return 0;
}
