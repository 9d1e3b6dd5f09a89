/* A fat binary holds a kernel's code for several architectures, each perhaps packed. */
#include <dlfcn.h>

#include "bench/simgpu/driver/kernels.h"

enum { CUBIN = 2, PACKED_BY_LZ4 = 0x2000, PACKED_BY_ZSTD = 0x8000 };

typedef struct {
    uint32_t magic;
    uint16_t version, header_size;
    uint64_t size;
} fatbin_header;

typedef struct {
    uint16_t kind, version;
    uint32_t header_size;
    uint64_t size;
    uint32_t packed_size, unused[2], architecture, name[2];
    uint64_t flags, reserved, unpacked_size;
} fatbin_entry;

size_t sim_fatbin_size(const void *image) {
    const fatbin_header *header = image;
    return strncmp(image, "\x50\xED\x55\xBA", 4) ? 0 : header->header_size + header->size;
}

/* The libraries are optional: without one, its kernels count as unread. */
static void *function_of(const char *library, const char *name) {
    void *opened = dlopen(library, RTLD_LAZY | RTLD_LOCAL);
    return opened ? dlsym(opened, name) : NULL;
}

static bool unpack(const fatbin_entry *entry, const void *packed, void *cubin, size_t size) {
    if (entry->flags & PACKED_BY_ZSTD) {
        size_t (*zstd)(void *, size_t, const void *, size_t) = NULL;
        *(void **)&zstd = function_of("libzstd.so.1", "ZSTD_decompress");
        return zstd && zstd(cubin, size, packed, entry->packed_size) == size;
    }
    if (entry->flags & PACKED_BY_LZ4) {
        int (*lz4)(const void *, void *, int, int) = NULL;
        *(void **)&lz4 = function_of("liblz4.so.1", "LZ4_decompress_safe");
        return lz4 && lz4(packed, cubin, (int)entry->packed_size, (int)size) == (int)size;
    }
    memmove(cubin, packed, size);
    return true;
}

/* Lower is better. Code differs between architectures, and may be a stub in some, so the best is
 * what the GPU would run. But one that can be decoded beats any that cannot. */
static unsigned distance_of(unsigned architecture) {
    unsigned gpu = (unsigned)(10 * sim.card.major + sim.card.minor);
    if (architecture < SIM_OLDEST_DECODED || architecture > SIM_NEWEST_DECODED)
        return 2000;
    return architecture <= gpu ? gpu - architecture : 1000 + architecture;
}

sim_bytes sim_unpack_cubin(const void *fatbin, unsigned *architecture) {
    size_t total = sim_fatbin_size(fatbin);
    const char *start = fatbin, *payload = NULL;
    fatbin_entry entry, best = {0};
    for (size_t at = total ? ((const fatbin_header *)fatbin)->header_size : 0;
         at + sizeof entry <= total; at += entry.header_size + entry.size) {
        memcpy(&entry, start + at, sizeof entry);
        if (entry.header_size < sizeof entry || entry.header_size + entry.size > total - at)
            break;
        if (entry.kind == CUBIN &&
            (!payload || distance_of(entry.architecture) < distance_of(best.architecture))) {
            best = entry;
            payload = start + at + entry.header_size;
        }
    }
    size_t size = best.flags & (PACKED_BY_LZ4 | PACKED_BY_ZSTD) ? best.unpacked_size : best.size;
    if (!payload || !size)
        return (sim_bytes){0};
    unsigned char *cubin = sim_resize(NULL, size);
    *architecture = best.architecture;
    if (unpack(&best, payload, cubin, size))
        return (sim_bytes){cubin, size};
    free(cubin);
    return (sim_bytes){0};
}
