#include "offload/host/checksum.h"

/* Enough independent sums to hide the latency of a multiplication. */
enum { LANES = 8 };

typedef uint64_t __attribute__((may_alias)) word;

/* With either argument fixed this is a bijection, so a single difference can never vanish. A
 * multiplication spreads each bit only upward. The swap brings the high bits down for a second one,
 * without which a flipped top bit would stay one bit, and a flip in the next word could undo it. */
static inline uint64_t mix(uint64_t sum, uint64_t next) {
    const uint64_t odd = 0x9E3779B97F4A7C15ULL;
    return __builtin_bswap64((sum ^ next) * odd) * odd;
}

uint64_t pw_checksum(const void *data, size_t size) {
    uint64_t sums[LANES] = {1, 2, 3, 4, 5, 6, 7, 8};
    const word *end = (const word *)data + size / sizeof(word);
    for (const word *words = data; words < end; words += LANES) {
#pragma GCC unroll 8
        for (int lane = 0; lane < LANES; lane++)
            sums[lane] = mix(sums[lane], words[lane]);
    }
    uint64_t total = size;
#pragma GCC unroll 8
    for (int lane = 0; lane < LANES; lane++)
        total = mix(total, sums[lane]);
    return total;
}
