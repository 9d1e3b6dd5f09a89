/* A stand-in NVRTC, whose programs compile at once to kernels that do nothing. NVIDIA's refuses
 * old cards, and calls into parts of the driver that are not documented. */
#include <stddef.h>

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define EXPORT(declaration)                                                                        \
    __attribute__((visibility("default"))) declaration;                                            \
    declaration
/* NOLINTEND(bugprone-macro-parentheses) */

static char any_program;

/* Newer than all, so that no caller lowers the card's architecture. */
EXPORT(int nvrtcVersion(int *major, int *minor)) {
    *major = 99;
    *minor = 0;
    return 0;
}

EXPORT(int nvrtcCreateProgram(void **program)) {
    *program = &any_program;
    return 0;
}

EXPORT(int nvrtcCompileProgram(void)) { return 0; }

EXPORT(int nvrtcDestroyProgram(void)) { return 0; }

EXPORT(int nvrtcAddNameExpression(void)) { return 0; }

EXPORT(const char *nvrtcGetErrorString(void)) { return "NVRTC_SUCCESS"; }

EXPORT(int nvrtcGetLoweredName(void *program, const char *name, const char **lowered)) {
    *lowered = name;
    return !program;
}

/* Each is an empty string. */
#define OUTPUT(name)                                                                               \
    EXPORT(int nvrtcGet##name##Size(void *program, size_t *size)) {                                \
        *size = 1;                                                                                 \
        return !program;                                                                           \
    }                                                                                              \
    EXPORT(int nvrtcGet##name(void *program, char *text)) {                                        \
        *text = '\0';                                                                              \
        return !program;                                                                           \
    }

OUTPUT(PTX)
OUTPUT(CUBIN)
OUTPUT(ProgramLog)
