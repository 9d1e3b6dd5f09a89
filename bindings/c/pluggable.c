/* The functions that CUDAPluggableAllocator takes.
 *
 * PyTorch does not check their result, so a failure has to be thrown. This is done through the
 * C++ ABI's own functions, which keeps the library free of C++ and of any one PyTorch. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "allocator/base/context.h"
#include "allocator/base/report.h"

typedef struct {
    const char *function, *file;
    uint32_t line;
} source_location;

/* Larger than a std::string, and a c10::Error, has ever been. */
enum { STRING_WORDS = 8, ERROR_BYTES = 1024 };

static bool find(void *library, const char *name, void *function) {
    void *found = dlsym(library, name);
    memcpy(function, &found, sizeof found);
    return found;
}

/* The constructors and the destructor, under the new and the old ABI of std::string. */
static const char *const symbols[][3] = {
    {"_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
     "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEC1EPKcRKS3_",
     "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEED1Ev"},
    {"_ZN3c105ErrorC1ENS_14SourceLocationESs", "_ZNSsC1EPKcRKSaIcE", "_ZNSsD1Ev"},
};

/* Returns only if this PyTorch lacks what it takes. */
static void throw_error(void *torch, const char *type_name, const char *message) {
    void (*make_error)(void *, source_location, void *) = NULL;
    void (*make_string)(void *, const char *, const void *) = NULL;
    void (*destroy_string)(void *) = NULL;
    void *(*allocate)(size_t) = NULL;
    void (*throw)(void *, void *, void *) = NULL;
    const char *const *names = symbols[!dlsym(torch, symbols[0][0])];
    void *type = dlsym(torch, type_name);
    if (!type || !find(torch, names[0], &make_error) || !find(torch, names[1], &make_string) ||
        !find(torch, names[2], &destroy_string) ||
        !find(torch, "__cxa_allocate_exception", &allocate) || !find(torch, "__cxa_throw", &throw))
        return;

    uint64_t text[STRING_WORDS] = {0};
    void *error = allocate(ERROR_BYTES);
    make_string(text, message, &(char){0});
    make_error(error, (source_location){"pageweave_malloc", "libpageweave.so", 0}, text);
    destroy_string(text);
    /* The first entry of its table of virtual functions is its destructor. */
    throw(error, type, **(void ***)error);
}

static bool is_in_pytorch(const void *address) {
    Dl_info place;
    const char *name = dladdr(address, &place) ? strrchr(place.dli_fname, '/') : NULL;
    return name && (!strncmp(name, "/libtorch", 9) || !strncmp(name, "/libc10", 7));
}

void *pageweave_malloc(size_t size, int device, pageweave_stream stream) {
    void *pointer = NULL;
    pageweave_status status = pageweave_allocate(&pointer, size, device, stream, 0);
    if (status == PAGEWEAVE_OK)
        return pointer;
    bool exhausted = status == PAGEWEAVE_OUT_OF_DEVICE_MEMORY;
    if (is_in_pytorch(__builtin_return_address(0))) {
        void *torch = dlopen("libc10_cuda.so", RTLD_NOW | RTLD_NOLOAD);
        if (torch)
            throw_error(torch, exhausted ? "_ZTIN3c1016OutOfMemoryErrorE" : "_ZTIN3c105ErrorE",
                        pageweave_last_error());
        pw_say("%s", pageweave_last_error());
        abort();
    }
    /* NULL is read as exhaustion, so any other cause has to be spoken. */
    if (!exhausted)
        pw_say("%s", pageweave_last_error());
    return NULL;
}

static void abort_unless_ok(pageweave_status status) {
    if (status != PAGEWEAVE_OK) {
        pw_say("%s", pageweave_last_error());
        abort();
    }
}

static atomic_bool streams_are_reported;

/* PyTorch also reports memory that is not ours, and does not say whether the stream is its own. */
static void record_for_pytorch(void *pointer, pageweave_stream stream) {
    pageweave_block_info block;
    if (pageweave_describe(pointer, &block, sizeof block) == PAGEWEAVE_OK)
        abort_unless_ok(pageweave_record_transient_stream(pointer, block.device, stream));
}

pageweave_stream_recorder pageweave_get_stream_recorder(void) {
    streams_are_reported = true;
    return record_for_pytorch;
}

/* Looking a caller up is slow, and a program frees from few places. */
static bool frees_for_pytorch(const void *caller) {
    enum { PLACES = 31 };
    static _Thread_local struct {
        const void *caller;
        bool is_pytorch;
    } known[PLACES];
    size_t place = (uintptr_t)caller % PLACES;
    if (known[place].caller != caller) {
        known[place].caller = caller;
        known[place].is_pytorch = is_in_pytorch(caller);
    }
    return known[place].is_pytorch;
}

void pageweave_free(void *pointer, size_t size, int device, pageweave_stream stream) {
    (void)size, (void)stream; /* the block knows its own */
    pw_context *context = NULL;
    /* If the GPU cannot be waited for, as while the process exits, the block is never reused. */
    if (pointer && !streams_are_reported && frees_for_pytorch(__builtin_return_address(0)) &&
        (pw_context_get(device, &context) != PAGEWEAVE_OK ||
         pw_context_synchronize(context) != PAGEWEAVE_OK))
        return;
    abort_unless_ok(pageweave_release(pointer));
}
