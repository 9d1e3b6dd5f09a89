#include "allocator/base/options.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "allocator/base/lock.h"
#include "allocator/base/parse.h"
#include "allocator/base/units.h"
#include "allocator/base/unnamed_file.h"

static bool read_size(pw_text text, void *field) {
    if (!pw_text_is(text, "auto"))
        return pw_parse_size(text, field);
    *(size_t *)field = PW_AUTO;
    return true;
}

static bool read_device_limit(pw_text text, void *field) {
    return read_size(text, field) && *(size_t *)field >= 2 * PW_MIB;
}

static bool read_page_size(pw_text text, void *field) {
    const size_t *size = field;
    return read_size(text, field) &&
           (*size == PW_AUTO || (*size && *size % (2 * PW_MIB) == 0 && *size <= PW_GIB));
}

static bool read_switch(pw_text text, void *field) {
    return pw_parse_switch(text.length ? text : pw_text_of("on"), field);
}

/* `words` are in the order of their enumeration, and end with NULL. */
static bool read_word(pw_text text, int *field, const char *const *words) {
    for (*field = 0; words[*field]; ++*field)
        if (pw_text_is(text, words[*field]))
            return true;
    return false;
}

static bool read_reuse(pw_text text, void *field) {
    return read_word(text, field, (const char *[]){"events", "sync", NULL});
}

static bool read_pool(pw_text text, void *field) {
    return read_word(text, field, (const char *[]){"pageweave", "jemalloc", NULL});
}

static bool read_offload(pw_text text, void *field) {
    bool on = true;
    if (pw_parse_switch(text, &on) && !on)
        text = pw_text_of("off");
    else if (pw_text_is(text, "checkpoint"))
        text = pw_text_of("checkpoints");
    return read_word(text, field,
                     (const char *[]){"off", "asked", "checkpoints", "auto", "all", NULL});
}

static bool read_overflow(pw_text text, void *field) {
    return read_size(pw_text_is(text, "off") ? pw_text_of("0") : text, field);
}

static bool read_verbosity(pw_text text, void *field) {
    pw_verbosity *verbose = field;
    bool on = true;
    verbose->milliseconds = 0;
    bool read = read_switch(text, &on) || pw_parse_duration(text, &verbose->milliseconds);
    verbose->on = on;
    return read;
}

static bool read_ram(pw_text text, void *field) {
    return read_size(text, field) && *(size_t *)field >= PW_MIB;
}

static bool read_path(pw_text text, void *field) {
    const char *home = getenv("HOME");
    bool at_home = home && text.length >= 2 && !memcmp(text.start, "~/", 2);
    if (at_home)
        text = (pw_text){text.start + 1, text.length - 1};
    memset(field, 0, PATH_MAX);
    return text.length &&
           snprintf(field, PATH_MAX, "%s%.*s", at_home ? home : "", PW_TEXT(text)) < PATH_MAX;
}

/* Leaves a relative path as it is. A switch or a size is far more likely a mistake than a name. */
static bool read_folder(pw_text text, void *field) {
    bool on = true;
    if (pw_text_is(text, "none") || pw_parse_switch(text, &on)) {
        memset(field, 0, PATH_MAX);
        return !on || pw_text_is(text, "none");
    }
    if (read_size(text, &(size_t){0}))
        return false;
    while (text.length > 2 && text.start[text.length - 1] == '/')
        text.length--;
    return read_path(pw_text_is(text, "~") ? pw_text_of("~/") : text, field);
}

typedef struct {
    const char *key;
    size_t offset, size;
    bool (*read)(pw_text text, void *field);
    const char *expected;
} option;

#define FIELD(name) #name, offsetof(pw_options, name), sizeof(((pw_options *)0)->name)

static const option table[] = {
    {FIELD(device_limit), read_device_limit, "a size of 2M or more, such as 20G"},
    {FIELD(headroom), read_size, "a size, such as 512M"},
    {FIELD(vmm), read_switch, "on or off"},
    {FIELD(stitch), read_switch, "on or off"},
    {FIELD(host_pages), read_switch, "on or off"},
    {FIELD(page_size), read_page_size, "a multiple of 2M, up to 1G"},
    {FIELD(pinned_limit), read_size, "a size, such as 1.5G or 0"},
    {FIELD(pinned_reuse), read_reuse, "events or sync"},
    {FIELD(host_limit), read_size, "a size, such as 16G"},
    {FIELD(host_pool), read_pool, "pageweave or jemalloc"},
    {FIELD(offload), read_offload, "asked, checkpoints, auto, all or off"},
    {FIELD(overflow), read_overflow, "auto, or a size, such as 8G or 0"},
    {FIELD(lean), read_switch, "on or off"},
    {FIELD(poison), read_switch, "on or off"},
    {FIELD(trace), read_path, "a file name"},
    {FIELD(verbose), read_verbosity, "on, off or an interval from 10ms to 24h, such as 30s"},
    {FIELD(report), read_path, "a file name"},
    {FIELD(ram), read_ram, "a size, such as 64G"},
    {FIELD(disk), read_folder, "off or a folder, such as /mnt/nvme (its size goes in disk_limit)"},
    {FIELD(disk_limit), read_size, "auto, or a size, such as 200G"},
};

static const char *const torch_keys[] = {
    "expandable_segments",
    "expandable_segments_reserve",
    "expandable_segments_reserve_by_class",
    "garbage_collection_threshold",
    "graph_capture_record_stream_reuse",
    "large_segment_size_mb",
    "max_non_split_rounding_mb",
    "max_split_size_mb",
    "per_process_memory_fraction",
    "pinned_free_catch_all",
    "pinned_max_cached_size_mb",
    "pinned_max_round_threshold_mb",
    "pinned_num_register_threads",
    "pinned_reserve_segment_size_mb",
    "pinned_use_background_threads",
    "pinned_use_cuda_host_register",
    "release_lock_on_cudamalloc",
    "roundup_power2_divisions",
    "throw_on_cudamalloc_oom",
};

enum {
    OPTION_COUNT = sizeof table / sizeof *table,
    TORCH_KEY_COUNT = sizeof torch_keys / sizeof *torch_keys,
};

static pw_mutex lock = PW_MUTEX(PW_RANK_OPTIONS);
static bool configured;
static atomic_bool fixed;
static pw_options current = {.device_limit = PW_AUTO,
                             .headroom = PW_AUTO,
                             .page_size = PW_AUTO,
                             .pinned_limit = PW_AUTO,
                             .host_limit = PW_AUTO,
                             .ram = PW_AUTO,
                             .disk_limit = PW_AUTO,
                             .offload = PAGEWEAVE_OFFLOAD_ASKED,
                             .memory_fraction = 1,
                             .vmm = true,
                             .stitch = true,
                             .host_pages = true};

/* The option disk as it was last given, if it has been. */
static struct {
    bool given;
    char text[PATH_MAX];
} typed_disk;

static const option *option_named(pw_text key) {
    for (const option *known = table; known < table + OPTION_COUNT; known++)
        if (pw_text_is(key, known->key))
            return known;
    return NULL;
}

static pageweave_status refuse_key(pw_text key) {
    const char *space = memchr(key.start, ' ', key.length);
    const option *first =
        space ? option_named((pw_text){key.start, (size_t)(space - key.start)}) : NULL;
    if (first)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                       "option %s needs a colon or a comma after it, in '%.*s'", first->key,
                       PW_TEXT(key));
    const char *nearest = "backend";
    char ours[512] = "";
    for (size_t i = 0; i < OPTION_COUNT + TORCH_KEY_COUNT; i++) {
        const char *known = i < OPTION_COUNT ? table[i].key : torch_keys[i - OPTION_COUNT];
        if (pw_text_distance(key, known) < pw_text_distance(key, nearest))
            nearest = known;
        size_t used = strlen(ours);
        if (i < OPTION_COUNT)
            snprintf(ours + used, sizeof ours - used, "%s%s", i ? ", " : "", known);
    }
    return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                   "unknown option '%.*s'; did you mean '%s'? (pageweave's options are %s)",
                   PW_TEXT(key), nearest, ours);
}

/* One call's work. */
typedef struct {
    pw_options options;
    pw_text unitless[OPTION_COUNT]; /* sizes so small that a unit must have been forgotten */
    char *for_torch;                /* or NULL */
    size_t capacity;
    bool names_disk;
} reading;

static pageweave_status apply_ours(reading *read, const option *known, pw_text value) {
    if (!known->read(value, (char *)&read->options + known->offset))
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "option %s needs %s, not '%.*s'", known->key,
                       known->expected, PW_TEXT(value));
    read->names_disk |= known->read == read_folder;
    size_t bytes = 0;
    bool is_size = known->read == read_size || known->read == read_overflow;
    bool unitless = is_size && pw_text_is_number(value) && pw_parse_size(value, &bytes) && bytes &&
                    bytes < PW_MIB;
    read->unitless[known - table] = unitless ? value : (pw_text){0};
    return PAGEWEAVE_OK;
}

static pageweave_status apply_fraction(pw_options *options, pw_text value) {
    char text[64], *end = text;
    snprintf(text, sizeof text, "%.*s", PW_TEXT(value));
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", NULL);
    if (!plain)
        return PW_NO_METADATA();
    options->memory_fraction = strtod_l(text, &end, plain);
    freelocale(plain);
    if (end > text && !*end && options->memory_fraction >= 0 && options->memory_fraction <= 1)
        return PAGEWEAVE_OK;
    return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                   "option per_process_memory_fraction needs a number from 0 to 1, not '%.*s'",
                   PW_TEXT(value));
}

static pageweave_status hand_back(reading *read, const char *key, pw_text value) {
    if (pw_text_is(value, "true"))
        value = pw_text_of("True");
    else if (pw_text_is(value, "false"))
        value = pw_text_of("False");
    size_t used = read->for_torch ? strlen(read->for_torch) : 0;
    if (read->for_torch)
        snprintf(read->for_torch + used, read->capacity - used, "%s%s%s%.*s", used ? "," : "", key,
                 value.length ? ":" : "", PW_TEXT(value));
    return strcmp(key, "per_process_memory_fraction") ? PAGEWEAVE_OK
                                                      : apply_fraction(&read->options, value);
}

static pageweave_status apply_entry(reading *read, pw_text key, pw_text value) {
    if (pw_text_is(key, "backend"))
        return PAGEWEAVE_OK;
    /* "1,500M" could be either. */
    const char *comma = memchr(value.start, ',', value.length);
    if (comma && !pw_takes_a_path(key) &&
        pw_text_is_number((pw_text){value.start, (size_t)(comma - value.start)}))
        return PW_FAIL(
            PAGEWEAVE_INVALID_ARGUMENT,
            "option %.*s has a comma in its number, '%.*s'; write decimals with a point, "
            "and thousands with nothing between them",
            PW_TEXT(key), PW_TEXT(value));
    const option *known = option_named(key);
    if (known)
        return apply_ours(read, known, value);
    for (size_t i = 0; i < TORCH_KEY_COUNT; i++)
        if (pw_text_is(key, torch_keys[i]))
            return hand_back(read, torch_keys[i], value);
    return refuse_key(key);
}

static pageweave_status apply(reading *read, const char *string) {
    pw_text rest = pw_text_unwrap(pw_text_of(string)), key, value;
    for (bool follows_a_path = false; pw_next_entry(&rest, &key, &value);) {
        pageweave_status status = apply_entry(read, key, value);
        if (status != PAGEWEAVE_OK && follows_a_path && !value.length && !option_named(key))
            return PW_FAIL(status, "%s. If '%.*s' belongs to the path before it, quote that path",
                           pageweave_last_error(), PW_TEXT(key));
        PW_TRY(status);
        follows_a_path = pw_takes_a_path(key) && value.length;
    }
    for (size_t i = 0; i < OPTION_COUNT; i++)
        if (read->unitless[i].length)
            return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                           "option %s needs a unit: write %.*sG, %.*sM, or %.*sB if you mean bytes",
                           table[i].key, PW_TEXT(read->unitless[i]), PW_TEXT(read->unitless[i]),
                           PW_TEXT(read->unitless[i]));
    return PAGEWEAVE_OK;
}

/* Makes the folder's path absolute, since the script may change its directory before the file is
 * opened. It also tries the folder, so that a mistake shows before a model has been loaded. */
static pageweave_status settle_folder(char folder[PATH_MAX]) {
    /* The same words, given again from another directory, still mean the same folder. */
    if (!strcmp(folder, typed_disk.text)) {
        memcpy(folder, current.disk, PATH_MAX);
        return PAGEWEAVE_OK;
    }
    if (!folder[0])
        return PAGEWEAVE_OK;
    int file = -1;
    if (!fixed && pw_open_unnamed_file(folder, &file) != PAGEWEAVE_OK)
        return PAGEWEAVE_INVALID_ARGUMENT;
    if (file >= 0)
        close(file);
    char absolute[PATH_MAX];
    /* strncpy clears the rest, which the comparison of options reads too. */
    if (realpath(folder, absolute))
        strncpy(folder, absolute, PATH_MAX);
    return PAGEWEAVE_OK;
}

static pageweave_status settle_disk(reading *read) {
    if (read->names_disk)
        return settle_folder(read->options.disk);
    if (read->options.disk_limit == PW_AUTO || typed_disk.given)
        return PAGEWEAVE_OK;
    return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                   "option disk_limit needs the option disk too, such as disk:/mnt/nvme");
}

static pageweave_status configure(const char *string, char *for_torch, size_t capacity) {
    reading read = {.options = current};
    if (!configured && apply(&read, getenv("PAGEWEAVE_CONF")) != PAGEWEAVE_OK)
        return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT, "in PAGEWEAVE_CONF: %s", pageweave_last_error());
    read.for_torch = for_torch;
    read.capacity = capacity;
    PW_TRY(apply(&read, string));
    char typed[PATH_MAX];
    memcpy(typed, read.options.disk, sizeof typed);
    PW_TRY(settle_disk(&read));

    for (const option *known = table; fixed && known < table + OPTION_COUNT; known++)
        if (memcmp((char *)&read.options + known->offset, (char *)&current + known->offset,
                   known->size) != 0)
            return PW_FAIL(PAGEWEAVE_INVALID_ARGUMENT,
                           "option %s cannot change once memory has been allocated", known->key);
    /* No error, since PyTorch gives none. */
    if (fixed && read.options.memory_fraction != current.memory_fraction)
        PW_SAY_ONCE("per_process_memory_fraction is ignored once memory has been allocated; call "
                    "torch.cuda.set_per_process_memory_fraction instead");
    if (!fixed)
        current = read.options;
    if (read.names_disk) {
        typed_disk.given = true;
        memcpy(typed_disk.text, typed, sizeof typed);
    }
    configured = true;
    return PAGEWEAVE_OK;
}

pageweave_status pageweave_configure(const char *options, char *torch_options, size_t capacity) {
    if (!capacity)
        torch_options = NULL;
    if (torch_options)
        torch_options[0] = '\0';
    pw_lock(&lock);
    pageweave_status status = configure(options, torch_options, capacity);
    pw_unlock(&lock);
    return status;
}

static pageweave_status peek(const void *field, void *value, size_t size) {
    /* A forked child must not wait for a thread that it does not have. */
    if (fixed) {
        memcpy(value, field, size);
        return PAGEWEAVE_OK;
    }
    pw_lock(&lock);
    pageweave_status status = configured ? PAGEWEAVE_OK : configure("", NULL, 0);
    memcpy(value, field, size);
    pw_unlock(&lock);
    return status;
}

pageweave_status pageweave_get_offload_mode(pageweave_offload_mode *mode) {
    int offload = 0;
    pageweave_status status = peek(&current.offload, &offload, sizeof offload);
    *mode = (pageweave_offload_mode)offload;
    return status;
}

pageweave_status pageweave_get_lean(int *on) {
    bool lean = false;
    pageweave_status status = peek(&current.lean, &lean, sizeof lean);
    *on = lean;
    return status;
}

pageweave_status pageweave_get_tracing(int *on) {
    char first = 0;
    pageweave_status status = peek(current.trace, &first, sizeof first);
    *on = first != 0;
    return status;
}

pageweave_status pageweave_get_report(char *path, size_t capacity) {
    char whole[PATH_MAX];
    pageweave_status status = peek(current.report, whole, sizeof whole);
    snprintf(path, capacity, "%s", whole);
    return status;
}

pageweave_status pageweave_get_log_interval(size_t *milliseconds) {
    return peek(&current.verbose.milliseconds, milliseconds, sizeof *milliseconds);
}

size_t pw_ram_option(void) {
    size_t ram = PW_AUTO;
    peek(&current.ram, &ram, sizeof ram);
    return ram;
}

pageweave_status pw_options_fix(const pw_options **options) {
    pw_lock(&lock);
    pageweave_status status = configured ? PAGEWEAVE_OK : configure("", NULL, 0);
    fixed = status == PAGEWEAVE_OK;
    pw_unlock(&lock);
    *options = &current;
    return status;
}

const pw_options *pw_options_if_fixed(void) { return fixed ? &current : NULL; }
