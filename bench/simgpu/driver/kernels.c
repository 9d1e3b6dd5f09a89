/* The kernels that a process has loaded, and the pointers that a launch gives to one. A kernel's
 * code is read when it is first checked. */
#include <pthread.h>

#include "allocator/base/table.h"
#include "bench/simgpu/driver/kernels.h"

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

/* Unpacked, a cubin of PyTorch's takes up to tens of megabytes. */
enum { KEPT_CUBINS = 4 };

struct CUmod_st {
    const void *image; /* a fat binary, a cubin or text */
    struct CUfunc_st *functions;
};

struct CUfunc_st {
    const char *name;
    CUmodule module;
    bool is_examined, takes_list;
    sim_role role;
    sim_layout *layout; /* NULL if it cannot be read */
    struct CUfunc_st *next;
};

/* Not the simulator's lock, whose first use reads the settings: libraries register their kernels
 * while they load, and a process may fork and choose its settings after that. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pw_table by_stub;

static CUmodule new_module(const void *image) {
    CUmodule module = sim_zeroed(sizeof *module);
    module->image = image;
    return module;
}

static CUfunction new_function(CUmodule module, const char *name) {
    CUfunction function = sim_zeroed(sizeof *function);
    *function = (struct CUfunc_st){.name = name, .module = module, .next = module->functions};
    return module->functions = function;
}

static void *copy_of(const void *bytes, size_t size) {
    return memmove(sim_resize(NULL, size), bytes, size);
}

CUmodule sim_load_module(const void *image) {
    size_t size = pw_max(sim_fatbin_size(image), sim_cubin_size(image));
    return new_module(copy_of(image, size ? size : strlen(image) + 1));
}

CUfunction sim_function_named(CUmodule module, const char *name) {
    pthread_mutex_lock(&lock);
    CUfunction function = module->functions;
    while (function && strcmp(function->name, name) != 0)
        function = function->next;
    if (!function)
        function = new_function(module, copy_of(name, strlen(name) + 1));
    pthread_mutex_unlock(&lock);
    return function;
}

CUfunction sim_function_of_stub(const void *stub) {
    pthread_mutex_lock(&lock);
    CUfunction function = stub ? pw_table_find(&by_stub, (uintptr_t)stub) : NULL;
    pthread_mutex_unlock(&lock);
    return function;
}

/* What the code that nvcc generates calls when its library is loaded. */
#pragma GCC visibility push(default)
/* NOLINTBEGIN(bugprone-reserved-identifier): the runtime's own names */

typedef struct {
    int magic, version;
    const void *fatbin;
} fatbin_wrapper;

CUmodule __cudaRegisterFatBinary(const fatbin_wrapper *wrapper) {
    return new_module(wrapper->fatbin);
}

void __cudaRegisterFunction(CUmodule module, const void *stub, const char *name) {
    pthread_mutex_lock(&lock);
    if (pw_table_reserve(&by_stub)) {
        pw_table_remove(&by_stub, (uintptr_t)stub);
        pw_table_add(&by_stub, (uintptr_t)stub, new_function(module, name));
    }
    pthread_mutex_unlock(&lock);
}

char __cudaInitModule(void) { return 1; }

SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaRegisterHostVar)
SUCCEEDS(__cudaRegisterManagedVar)
SUCCEEDS(__cudaRegisterSurface)
SUCCEEDS(__cudaRegisterTexture)

/* NOLINTEND(bugprone-reserved-identifier) */
#pragma GCC visibility pop

static bool read_from_fatbin(CUfunction function, sim_layout *layout) {
    static struct {
        CUmodule module;
        sim_bytes cubin;
        unsigned architecture;
    } kept[KEPT_CUBINS];
    static size_t oldest;
    size_t i = 0;
    while (i < KEPT_CUBINS && kept[i].module != function->module)
        i++;
    if (i == KEPT_CUBINS) {
        i = oldest++ % KEPT_CUBINS;
        free((void *)kept[i].cubin.start);
        kept[i].module = function->module;
        kept[i].cubin = sim_unpack_cubin(function->module->image, &kept[i].architecture);
    }
    return sim_read_cubin(kept[i].cubin, kept[i].architecture, function->name, layout);
}

static bool read_layout(CUfunction function, sim_layout *layout) {
    const void *image = function->module->image;
    if (sim_fatbin_size(image))
        return read_from_fatbin(function, layout);
    sim_bytes cubin = {image, sim_cubin_size(image)};
    return cubin.size ? sim_read_cubin(cubin, sim_cubin_architecture(cubin), function->name, layout)
                      : sim_read_signature(image, function->name, layout);
}

static sim_role role_in(const char *kernel) {
    /* Thrust's reverse iterators start from the end of their array. */
    if (strstr(kernel, "reverse_iterator"))
        return SIM_MAY_BE_END;
    /* PyTorch's attention stores its seed only in a graph. Otherwise that tensor is on the host. */
    return strstr(kernel, "fmha_cutlass") || strstr(kernel, "flash_fwd") ? SIM_MAY_BE_ON_HOST
                                                                         : SIM_MAY_BE_NUMBER;
}

static const sim_layout *layout_of(CUfunction function) {
    pthread_mutex_lock(&lock);
    if (!function->is_examined) {
        sim_layout layout = {0};
        function->layout = read_layout(function, &layout) ? copy_of(&layout, sizeof layout) : NULL;
        function->takes_list = sim_takes_tensor_list(function->name);
        function->role = role_in(function->name);
        function->is_examined = true;
    }
    pthread_mutex_unlock(&lock);
    return function->layout;
}

/* A launch has a pointer to each parameter, or names one buffer that holds them all. */
static const unsigned char *value_of(const sim_layout *layout, size_t parameter,
                                     const sim_arguments *given) {
    if (given->parameters)
        return given->parameters[parameter];
    for (void **entry = given->extra; entry && entry[0] != CU_LAUNCH_PARAM_END; entry += 2)
        if (entry[0] == CU_LAUNCH_PARAM_BUFFER_POINTER && parameter < layout->parameter_count)
            return (const unsigned char *)entry[1] + layout->parameters[parameter].offset;
    return NULL;
}

static bool collect(CUfunction function, const sim_arguments *given, sim_launch_pointers *found) {
    const sim_layout *layout = function ? layout_of(function) : NULL;
    if (!layout)
        return false;
    for (size_t i = 0; i < layout->pointer_count; i++) {
        const unsigned char *value = value_of(layout, layout->pointers[i].parameter, given);
        if (!value)
            return false;
        uintptr_t address = 0;
        memcpy(&address, value + layout->pointers[i].offset, sizeof address);
        sim_add_pointer(found, address, function->role);
    }
    if (!function->takes_list)
        return true;
    sim_bytes first[2] = {{0}};
    for (size_t i = 0; i < 2 && i < layout->parameter_count; i++)
        if ((first[i].start = value_of(layout, i, given)))
            first[i].size = layout->parameters[i].size;
    return sim_read_tensor_list(function->name, first, given->grid, found);
}

CUresult sim_launch_kernel(CUfunction function, CUstream stream, sim_arguments given) {
    SIM_TRY(sim_launch(stream));
    if (!sim.checks_launches)
        return CUDA_SUCCESS;
    sim_launch_pointers found;
    sim_start_pointers(&found, function ? function->name : "an unknown kernel");
    if (!collect(function, &given, &found))
        found.is_unread = true;
    return sim_check_launch(&found, sim_current_device(), stream);
}
