/* What the stand-ins for NVIDIA's libraries share. */
#include "bench/simgpu/driver/launches.h"

int sim_device_in_use(void) { return sim_current_device() < 0 ? 0 : sim_current_device(); }

sim_handle *sim_new_handle(void) {
    SIM_LOCK();
    sim_handle *handle = sim_zeroed(sizeof *handle);
    handle->device = sim_device_in_use();
    return handle;
}

bool sim_run_routine(const char *name, const sim_handle *handle, const char *signature,
                     va_list arguments) {
    if (!sim.checks_launches)
        return true;
    sim_launch_pointers launch;
    sim_start_pointers(&launch, name);
    sim_add_pointer(&launch, handle->workspace, SIM_READ);
    for (const char *letter = signature; *letter; letter++) {
        /* Each takes a whole register or slot of the stack, whatever its type. */
        uintptr_t value = va_arg(arguments, uintptr_t);
        if (*letter == 'n' && !(int)value)
            return true;
        if (*letter == 'w')
            sim_add_pointer(&launch, value, SIM_WRITTEN);
        if (*letter == 'r' || (*letter == 's' && handle->has_scalars_on_device) ||
            (*letter == 'b' && va_arg(arguments, size_t)))
            sim_add_pointer(&launch, value, SIM_READ);
    }
    return sim_check_launch(&launch, handle->device, handle->stream) == CUDA_SUCCESS;
}
