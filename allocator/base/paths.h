/* A request that finds a hole, and a free, run through a dozen files. With link-time optimisation
 * these make each of them one function, and keep all else out of it. */
#pragma once

#define PW_HOT_PATH __attribute__((flatten))
#define PW_OFF_PATH __attribute__((noinline))
