/* A stand-in NVRTC, whose programs compile at once to their own source, where the simulated driver
 * reads a kernel's signature. NVIDIA's refuses old cards, and calls into parts of the driver that
 * are not documented. */
#include <stdlib.h>
#include <string.h>

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define EXPORT(declaration)                                                                        \
    __attribute__((visibility("default"))) declaration;                                            \
    declaration
/* NOLINTEND(bugprone-macro-parentheses) */

/* Newer than all, so that no caller lowers the card's architecture. */
EXPORT(int nvrtcVersion(int *major, int *minor)) {
    *major = 99;
    *minor = 0;
    return 0;
}

EXPORT(int nvrtcCreateProgram(char **program, const char *source)) {
    *program = strdup(source);
    return !*program;
}

EXPORT(int nvrtcCompileProgram(void)) { return 0; }

EXPORT(int nvrtcDestroyProgram(char **program)) {
    free(*program);
    *program = NULL;
    return 0;
}

EXPORT(int nvrtcAddNameExpression(void)) { return 0; }

EXPORT(const char *nvrtcGetErrorString(void)) { return "NVRTC_SUCCESS"; }

EXPORT(int nvrtcGetLoweredName(void *program, const char *name, const char **lowered)) {
    *lowered = name;
    return !program;
}

#define OUTPUT(name, contents)                                                                     \
    EXPORT(int nvrtcGet##name##Size(const char *program, size_t *size)) {                          \
        *size = program ? strlen(contents) + 1 : 0;                                                \
        return !program;                                                                           \
    }                                                                                              \
    EXPORT(int nvrtcGet##name(const char *program, char *text)) {                                  \
        if (program)                                                                               \
            memcpy(text, contents, strlen(contents) + 1);                                          \
        return !program;                                                                           \
    }

OUTPUT(PTX, program)
OUTPUT(CUBIN, program)
OUTPUT(ProgramLog, "")
