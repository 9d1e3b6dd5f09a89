/* Stand-ins for what the library asks of the loader and the kernel. Each lasts until the test's
 * process ends. Unless told otherwise, every call goes on to the real function. */
#pragma once

#include "tests/c/support.h"

typedef struct {
    const char *name;
    void (*address)(void);
} symbol;

#define SYMBOL(name, function)                                                                     \
    { name, (void (*)(void))(function) }

/* Makes dlopen of this name give a library with just these symbols. One at a time. */
void stand_in(const char *library, const symbol *symbols, int count);

/* Makes a real library or symbol impossible to find. */
void hide(const char *name);

/* Makes dladdr place every address in this file, or in none if it is NULL. */
void pretend_caller(const char *path);

/* Makes the next call to this socket function, or to getrandom, fail with `error`. */
void fail_system(const char *function, int error);
bool system_fault_fired(void);

/* Whether `body` aborts, in a child that keeps its count of the branches taken. */
bool aborts(void (*body)(void *), void *argument);
