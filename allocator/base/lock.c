#include "allocator/base/lock.h"

_Thread_local unsigned pw_ranks_held;
