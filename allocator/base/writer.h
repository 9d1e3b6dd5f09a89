/* Text built up in a fixed buffer. As with snprintf, `length` goes on counting past its end. */
#pragma once

#include <stdarg.h>
#include <stdio.h>

#include "allocator/base/report.h"
#include "allocator/base/units.h"

typedef struct {
    char *buffer;
    size_t capacity, length;
} pw_writer;

PW_PRINTF(2) static inline void pw_write(pw_writer *out, const char *format, ...) {
    size_t room = pw_saturating_sub(out->capacity, out->length);
    va_list arguments;
    va_start(arguments, format);
    out->length +=
        (size_t)vsnprintf(room ? out->buffer + out->length : NULL, room, format, arguments);
    va_end(arguments);
}
