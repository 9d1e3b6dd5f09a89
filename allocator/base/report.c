#include "allocator/base/report.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "allocator/base/units.h"

static _Thread_local char last_error[PW_MESSAGE_BYTES];

const char *pageweave_version(void) { return PAGEWEAVE_VERSION; }

int pageweave_abi_version(void) { return PAGEWEAVE_ABI_VERSION; }

const char *pageweave_last_error(void) { return last_error; }

PW_OFF_PATH void pw_set_error(const char *format, ...) {
    char message[PW_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_error, message, strlen(message) + 1);
}

void pw_say(const char *format, ...) {
    char message[PW_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "pageweave: %s\n", message);
}

pw_size_text pw_format_size(size_t bytes) {
    pw_size_text result;
    if (bytes < PW_KIB) {
        snprintf(result.text, sizeof result.text, "%zu bytes", bytes);
        return result;
    }
    size_t unit = bytes >= PW_GIB ? PW_GIB : bytes >= PW_MIB ? PW_MIB : PW_KIB;
    const char *name = unit == PW_GIB ? "GiB" : unit == PW_MIB ? "MiB" : "KiB";
    snprintf(result.text, sizeof result.text, "%.2f %s", (double)bytes / (double)unit, name);
    return result;
}
