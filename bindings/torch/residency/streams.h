/* The streams that a script uses. It may count on autograd to keep a tensor's memory, and so use
 * the tensor on any of them without saying so. */
#pragma once

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDAStream.h>

namespace pageweave {

/* A patch tells the library of each stream that becomes current. This also catches up on what that
 * has missed: this stream, and libraries loaded since. */
c10::cuda::CUDAStream current_stream(c10::DeviceIndex device);

/* As record_stream, for each of PyTorch's own streams that has ever been current. */
void record_every_stream(const c10::DataPtr &data);

} // namespace pageweave
