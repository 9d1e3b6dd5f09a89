/* Finding the pointers among a kernel's parameters. None of this needs the simulator's lock. */
#pragma once

#include "bench/simgpu/driver/launches.h"

enum { SIM_MAX_PARAMETERS = 256 };

typedef struct {
    uint16_t offset, size; /* in the buffer that holds all parameters */
} sim_parameter;

/* Eight bytes of a parameter. */
typedef struct {
    uint16_t parameter, offset;
} sim_word;

typedef struct {
    sim_parameter parameters[SIM_MAX_PARAMETERS];
    size_t parameter_count; /* 0 where their places in the buffer are unknown */
    sim_word pointers[SIM_MAX_POINTERS];
    size_t pointer_count;
} sim_layout;

static inline void sim_add_word(sim_layout *layout, size_t parameter, size_t offset) {
    if (layout->pointer_count < SIM_MAX_POINTERS)
        layout->pointers[layout->pointer_count++] =
            (sim_word){(uint16_t)parameter, (uint16_t)offset};
}

typedef struct {
    const unsigned char *start;
    size_t size;
} sim_bytes;

/* Reads a little-endian number of up to 8 bytes, or 0 if it lies outside. */
static inline uint64_t sim_number_at(sim_bytes bytes, size_t offset, size_t size) {
    uint64_t number = 0;
    if (offset <= bytes.size && size <= bytes.size - offset)
        memcpy(&number, bytes.start + offset, size);
    return number;
}

/* fatbins.c */

/* The size of a fat binary, or 0 if the image is none. */
size_t sim_fatbin_size(const void *image);

/* Unpacks the cubin that suits the GPU best. The caller frees it. Empty if there is none. */
sim_bytes sim_unpack_cubin(const void *fatbin, unsigned *architecture);

/* cubins.c */

/* The size of a cubin, or 0 if the image is none. */
size_t sim_cubin_size(const void *image);
unsigned sim_cubin_architecture(sim_bytes cubin);
bool sim_read_cubin(sim_bytes cubin, unsigned architecture, const char *name, sim_layout *layout);

/* machine_code.c */

enum { SIM_OLDEST_DECODED = 70, SIM_NEWEST_DECODED = 90 };

typedef struct {
    sim_bytes instructions;
    unsigned architecture;
    size_t base, size;    /* of the parameters, in the first constant bank */
    bool has_clean_slots; /* so an array that the code indexes can be read too */
} sim_code;

/* Sets a flag for each 8 bytes of the parameters that the code uses as the base of an address. */
void sim_trace_addresses(sim_code code, bool *is_pointer);

/* signatures.c */

/* For a kernel in CUDA C++ or PTX. */
bool sim_read_signature(const char *source, const char *name, sim_layout *layout);

/* tensor_lists.c */

/* PyTorch's kernels for many tensors index arrays of pointers, of which only a part is filled. */
bool sim_takes_tensor_list(const char *name);

/* Whether the kernel is known to get zeros in the unused slots of its arrays. */
bool sim_has_clean_slots(const char *name);

/* Adds the filled slots of one launch, given its first two parameters and the grid.
 * Returns false if the struct is not the one that is known. */
bool sim_read_tensor_list(const char *name, const sim_bytes parameters[2], const unsigned grid[2],
                          sim_launch_pointers *found);
