/* The structs in which PyTorch passes many tensors to one kernel. The code indexes their arrays at
 * run time, and the slots that are not used hold whatever the stack did. The grid says how many
 * are. ATen/native/cuda/MultiTensorApply.cuh and Shape.cu declare them. */
#include "bench/simgpu/driver/kernels.h"

enum { MOST_LISTS = 5, MOST_BLOCKS = 320, WORD = 8 };

/* Newer builds for CUDA 13 have seven times as many slots and blocks, and a wider index. */
typedef struct {
    size_t scale, index_size;
} list_shape;

static bool is_cat(const char *name) { return strstr(name, "CatArrInputTensorMetadata"); }

bool sim_takes_tensor_list(const char *name) {
    return is_cat(name) || strstr(name, "multi_tensor_apply_kernel");
}

/* As IndexKernel.cu declares them. */
bool sim_has_clean_slots(const char *name) { return strstr(name, "gpu_index_kernel"); }

static void add_slots(sim_bytes list, size_t first, size_t count, sim_launch_pointers *found) {
    for (size_t slot = first; slot < first + count; slot++)
        sim_add_pointer(found, sim_number_at(list, slot * WORD, WORD), SIM_MAY_BE_NUMBER);
}

/* The struct's last template argument, as in "TensorListMetadataILi3EE". */
static size_t count_lists(const char *name) {
    const char *at = strstr(name, "MetadataI");
    at = at ? strstr(at, "Li") : NULL;
    return at ? strtoul(at + 2, NULL, 10) : 0;
}

/* Each has an array of pointers for each list, the sizes, perhaps a scalar or a pointer for each
 * tensor, and then the tensor and the chunk of each block of the grid. */
static bool read_foreach(const char *name, sim_bytes list, size_t blocks, list_shape shape,
                         sim_launch_pointers *found) {
    static const size_t plain[MOST_LISTS] = {110, 64, 48, 36, 30},
                        with_scalars[MOST_LISTS] = {96, 64, 48, 36, 30},
                        with_complex_doubles[MOST_LISTS] = {72, 60, 48, 36, 30};
    size_t lists = count_lists(name);
    if (!lists || lists > MOST_LISTS || !blocks || blocks > shape.scale * MOST_BLOCKS)
        return false;
    bool has_scalars = strstr(name, "ScalarListMetadata");
    bool has_steps = strstr(name, "FusedOptimizerTensorListMetadata");
    size_t slots = (strstr(name, "ScalarListMetadataIN3c107complexIdEE") ? with_complex_doubles
                    : has_scalars                                        ? with_scalars
                                                                         : plain)[lists - 1];
    slots *= shape.scale;
    size_t arrays = (lists + 1) * slots * WORD;
    size_t tail = shape.scale * MOST_BLOCKS * (shape.index_size + sizeof(int));
    size_t between = has_steps ? shape.scale * with_scalars[lists - 1] * WORD : 0;
    /* Scalars take 1, 2, 4, 8 or 16 bytes each. */
    for (size_t size = 1; has_scalars && size <= 16; size *= 2)
        if (pw_round_up(arrays + size * slots + tail, WORD) == list.size)
            between = size * slots;
    if (pw_round_up(arrays + between + tail + (has_scalars ? 0 : sizeof(int)), WORD) != list.size)
        return false;

    size_t last_index = arrays + between + (blocks - 1) * shape.index_size;
    size_t used = pw_min(sim_number_at(list, last_index, shape.index_size) + 1, slots);
    for (size_t i = 0; i < lists; i++)
        add_slots(list, i * slots, used, found);
    if (has_steps)
        add_slots(list, arrays / WORD, used, found);
    return true;
}

bool sim_read_tensor_list(const char *name, const sim_bytes parameters[2], const unsigned grid[2],
                          sim_launch_pointers *found) {
    if (!is_cat(name))
        return read_foreach(name, parameters[0], grid[0], (list_shape){1, 1}, found) ||
               read_foreach(name, parameters[0], grid[0], (list_shape){7, 2}, found);
    /* The inputs come first, and each has a row of the grid. */
    add_slots(parameters[1], 0, grid[1], found);
    return (size_t)grid[1] * WORD <= parameters[1].size;
}
