#include "allocator/base/driver.h"

#include <dlfcn.h>
#include <string.h>

pw_driver_table pw_driver;

#define NAME(member, symbol) .member = #symbol,
const pw_driver_name_table pw_driver_names = {PW_DRIVER_BASICS(NAME) PW_DRIVER_REMAPPING(NAME)};

static void look_up(void *library, const char *symbol, void *member, const char **missing) {
    void *function = dlsym(library, symbol);
    memcpy(member, &function, sizeof function);
    if (!function)
        *missing = symbol;
}

pageweave_status pw_driver_open(void) {
    static bool opened;
    if (opened)
        return PAGEWEAVE_OK;

    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return PW_FAIL(PAGEWEAVE_DRIVER_ERROR, "no NVIDIA driver: %s", dlerror());

    const char *missing = NULL;
#define LOOK_UP(member, symbol) look_up(library, #symbol, &pw_driver.member, &missing);
    PW_DRIVER_BASICS(LOOK_UP)
    if (missing)
        return PW_FAIL(PAGEWEAVE_DRIVER_ERROR,
                       "the NVIDIA driver lacks %s; version 470 or newer is needed", missing);
    PW_DRIVER_REMAPPING(LOOK_UP)
    pw_driver.has_remapping = !missing;
    PW_DRIVER_NEWER(LOOK_UP)

    CUresult result = pw_driver.init(0);
    if (result == CUDA_ERROR_STUB_LIBRARY)
        return PW_FAIL(PAGEWEAVE_DRIVER_ERROR,
                       "libcuda.so.1 is the CUDA Toolkit's stub, not a driver; take the stubs "
                       "folder out of LD_LIBRARY_PATH");
    PW_TRY(pw_driver_check(result, PW_NAME_OF(init)));
    opened = true;
    return PAGEWEAVE_OK;
}

pageweave_status pw_driver_check(CUresult result, const char *call) {
    if (result == CUDA_SUCCESS)
        return PAGEWEAVE_OK;
    const char *name = NULL;
    if (pw_driver.error_name(result, &name) != CUDA_SUCCESS || !name)
        name = "error";
    return PW_FAIL(result == CUDA_ERROR_OUT_OF_MEMORY ? PAGEWEAVE_OUT_OF_DEVICE_MEMORY
                                                      : PAGEWEAVE_DRIVER_ERROR,
                   "%s failed with %s (%d)", call, name, (int)result);
}
