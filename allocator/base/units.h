#pragma once

#include <stddef.h>
#include <stdint.h>

#define PW_KIB ((size_t)1 << 10)
#define PW_MIB ((size_t)1 << 20)
#define PW_GIB ((size_t)1 << 30)

/* Beyond any machine, yet far enough from SIZE_MAX that rounding cannot wrap. */
#define PW_LARGEST_REQUEST ((size_t)1 << 60)

/* What PyTorch's allocators give, and so what kernels assume. */
#define PW_ALIGNMENT ((size_t)512)

typedef struct {
    uintptr_t start;
    size_t size;
} pw_stretch;

static inline uintptr_t pw_end_of(pw_stretch stretch) { return stretch.start + stretch.size; }

static inline size_t pw_min(size_t a, size_t b) { return a < b ? a : b; }

static inline size_t pw_max(size_t a, size_t b) { return a > b ? a : b; }

/* a - b, stopping at zero. */
static inline size_t pw_saturating_sub(size_t a, size_t b) { return a > b ? a - b : 0; }

static inline size_t pw_round_down(size_t value, size_t unit) { return value / unit * unit; }

static inline size_t pw_round_up(size_t value, size_t unit) {
    return pw_round_down(value + unit - 1, unit);
}
