#pragma once

#include <c10/cuda/CUDAStream.h>

#include "compat/import_slots.h"

namespace pageweave {

/* Calls `observer` whenever Python or autograd makes another stream current. Collectives, which
 * switch from inside libtorch_cuda, record their streams on their tensors themselves. */
template <void (*observer)(c10::cuda::CUDAStream from, c10::cuda::CUDAStream to)>
void observe_stream_switches() {
    void (*set_stream)(c10::cuda::CUDAStream) = [](c10::cuda::CUDAStream to) {
        auto from = c10::cuda::getCurrentCUDAStream(to.device_index());
        c10::cuda::setCurrentCUDAStream(to);
        if (from != to)
            observer(from, to);
    };
    for (const char *library : {"libtorch_python", "libc10_cuda"})
        redirect_imports(library, "_ZN3c104cuda20setCurrentCUDAStreamENS0_10CUDAStreamE",
                         reinterpret_cast<void *>(set_stream));
}

} // namespace pageweave
