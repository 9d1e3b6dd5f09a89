/* Kernels that come as text: PTX, or the CUDA C++ that the stand-in NVRTC passes on uncompiled. */
#include <ctype.h>

#include "bench/simgpu/driver/kernels.h"

static const char *after_spaces(const char *text) { return text + strspn(text, " \t\r\n"); }

/* The text after "NAME(" where the kernel is declared. */
static const char *find_parameters(const char *source, const char *name) {
    for (const char *at = source; *name && (at = strstr(at, name)); at++) {
        const char *next = after_spaces(at + strlen(name));
        if (at > source && isspace((unsigned char)at[-1]) && *next == '(')
            return next + 1;
    }
    return NULL;
}

static const char *end_of_parameter(const char *text) {
    for (int depth = 0; *text && (depth || (*text != ',' && *text != ')')); text++)
        depth += (*text == '<' || *text == '(') - (*text == '>' || *text == ')');
    return text;
}

static const char *find_in(pw_text text, const char *part) {
    return memmem(text.start, text.length, part, strlen(part));
}

/* PyTorch's jiterator passes its operands as in "Array<char*, 2+1> data". */
static size_t count_pointers(pw_text parameter) {
    static const char array[] = "Array<char*,";
    const char *found = find_in(parameter, array);
    if (found) {
        char *end = NULL;
        size_t count = strtoul(found + strlen(array), &end, 10);
        while (*after_spaces(end) == '+')
            count += strtoul(after_spaces(end) + 1, &end, 10);
        return pw_min(count, SIM_MAX_POINTERS);
    }
    if (find_in(parameter, ".param"))
        return (find_in(parameter, ".u64") || find_in(parameter, ".b64")) &&
               !find_in(parameter, "[");
    return find_in(parameter, "*") && !find_in(parameter, "<");
}

bool sim_read_signature(const char *source, const char *name, sim_layout *layout) {
    const char *at = find_parameters(source, name);
    for (size_t index = 0; at && index < SIM_MAX_PARAMETERS; index++) {
        const char *end = end_of_parameter(at);
        size_t count = count_pointers((pw_text){at, (size_t)(end - at)});
        for (size_t i = 0; i < count; i++)
            sim_add_word(layout, index, i * sizeof(void *));
        at = *end == ',' ? end + 1 : NULL;
    }
    /* A kernel that shows no pointer has them in a struct. */
    return layout->pointer_count;
}
