/* The SIMGPU settings. */
#include <stdio.h>

#include "allocator/base/parse.h"
#include "bench/simgpu/driver/state.h"

sim_settings sim;

/* `words` ends with NULL. Returns -1 for none of them. */
static int choice(pw_text value, const char *const *words) {
    for (int i = 0; words[i]; i++)
        if (pw_text_is(value, words[i]))
            return i;
    return -1;
}

/* One size for each GPU, separated by '/'. */
static bool read_others(pw_text value) {
    memset(sim.others, 0, sizeof sim.others);
    for (size_t device = 0; device < SIM_MAX_DEVICES; device++) {
        const char *slash = memchr(value.start, '/', value.length);
        pw_text size = {value.start, slash ? (size_t)(slash - value.start) : value.length};
        if (!pw_parse_size(size, &sim.others[device]))
            return false;
        if (!slash)
            return true;
        value = (pw_text){slash + 1, value.length - size.length - 1};
    }
    return false;
}

static bool apply(pw_text key, pw_text value) {
    static const struct {
        const char *key;
        size_t *field;
    } sizes[] = {
        {"memory", &sim.card.memory},
        {"context", &sim.card.context},
        {"addresses", &sim.card.addresses},
        {"pinned", &sim.pinned},
        {"largest_pin", &sim.largest_pin},
        {"workspace", &sim.workspace},
        {"driver", &sim.driver_version},
        {"seed", &sim.seed},
        {"disk", &sim.disk},
    };
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        if (pw_text_is(key, sizes[i].key))
            return pw_parse_size(value, sizes[i].field);
    if (pw_text_is(key, "disk_read"))
        return pw_parse_size(value, &sim.disk_read) && sim.disk_read;
    if (pw_text_is(key, "disk_write"))
        return pw_parse_size(value, &sim.disk_write) && sim.disk_write;
    if (pw_text_is(key, "card"))
        return sim_find_card(value, &sim.card);
    if (pw_text_is(key, "devices"))
        return pw_parse_size(value, &sim.devices) && sim.devices <= SIM_MAX_DEVICES;
    if (pw_text_is(key, "others"))
        return read_others(value);
    if (pw_text_is(key, "vmm"))
        return pw_parse_switch(value, &sim.vmm);
    if (pw_text_is(key, "host_pages"))
        return pw_parse_switch(value, &sim.host_pages);
    if (pw_text_is(key, "exports"))
        return pw_parse_switch(value, &sim.exports);
    if (pw_text_is(key, "stub"))
        return pw_parse_switch(value, &sim.stub);
    if (pw_text_is(key, "nvml"))
        return pw_parse_switch(value, &sim.nvml);
    if (pw_text_is(key, "peers"))
        return pw_parse_switch(value, &sim.peers);

    int chosen = -1;
    if (pw_text_is(key, "data")) {
        chosen = choice(value, (const char *[]){"sparse", "real", NULL});
        sim.real_data = chosen == 1;
    } else if (pw_text_is(key, "launches")) {
        chosen = choice(value, (const char *[]){"ignored", "checked", NULL});
        sim.checks_launches = chosen == 1;
    } else if (pw_text_is(key, "alias")) {
        chosen = choice(value, (const char *[]){"works", "refused", "incoherent", NULL});
        sim.aliasing = (sim_aliasing)chosen;
    } else if (pw_text_is(key, "schedule")) {
        chosen = choice(value, (const char *[]){"late", "eager", "random", "clock", NULL});
        sim.schedule = (sim_schedule)chosen;
    }
    return chosen >= 0 || sim_read_defect(key, value);
}

void simgpu_configure(const char *settings) {
    SIM_LOCK();
    pw_text rest = pw_text_of(settings), key, value;
    while (pw_next_entry(&rest, &key, &value)) {
        if (!apply(key, value)) {
            fprintf(stderr, "simgpu: cannot read the setting '%.*s:%.*s'\n", PW_TEXT(key),
                    PW_TEXT(value));
            exit(2);
        }
    }
}

void sim_read_environment(void) {
    sim = (sim_settings){.devices = 1,
                         .driver_version = 13000,
                         .pinned = SIZE_MAX,
                         .largest_pin = SIZE_MAX,
                         .disk = SIZE_MAX,
                         .disk_read = 3500000000,
                         .disk_write = 3300000000,
                         .vmm = true,
                         .host_pages = true,
                         .exports = true,
                         .peers = true,
                         .nvml = true,
                         .real_data = true};
    sim_find_card(pw_text_of("m40"), &sim.card);
    simgpu_configure(getenv("SIMGPU"));
}

/* As the driver does, this reads the variable up to its first mistake, and for the last time at
 * cuInit. */
static size_t list_visible(const size_t **cards_shown) {
    static size_t shown[SIM_MAX_DEVICES], count;
    *cards_shown = shown;
    if (sim_initialized)
        return count;
    const char *text = getenv("CUDA_VISIBLE_DEVICES");
    for (count = 0; count < sim.devices; count++) {
        char *end = NULL;
        shown[count] = text ? strtoul(text, &end, 10) : count;
        if (shown[count] >= sim.devices || (text && end == text))
            break;
        text = text ? end + (*end == ',') : NULL;
    }
    return count;
}

size_t sim_visible_count(void) { return list_visible(&(const size_t *){NULL}); }

size_t sim_card_at(int ordinal) {
    const size_t *shown = NULL;
    return (size_t)ordinal < list_visible(&shown) ? shown[ordinal] : 0;
}
