#include "bindings/c/paste.h"

#include "allocator/base/parse.h"

enum { LONGEST_KEPT = 768 };

static void write_entry(pw_writer *out, pw_text key, pw_text value) {
    bool is_divisible = false;
    for (size_t at = 0; at < value.length; at++)
        is_divisible |= strchr(" ,;", value.start[at]) != NULL;
    const char *quote = "";
    if (is_divisible && (pw_text_is_path(value) || pw_takes_a_path(key)))
        quote = memchr(value.start, '"', value.length) ? "'" : "\"";
    pw_write(out, "%s%.*s%s%s%.*s%s", out->length ? "," : "", PW_TEXT(key), value.length ? ":" : "",
             quote, PW_TEXT(value), quote);
}

static void write_for_a_shell(pw_writer *out, const char *text) {
    static const char safe[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.,:/";
    const char *quote = text[strspn(text, safe)] ? "'" : "";
    pw_write(out, "%s", quote);
    for (; *text; text++)
        pw_write(out, *text == '\'' ? "'\\'%c" : "%c", *text);
    pw_write(out, "%s", quote);
}

void pw_write_setting(pw_writer *out, const pageweave_job *job, const pw_remedy *remedy) {
    char limit[32];
    bool in_gibibytes = remedy->host_limit % PW_GIB == 0;
    snprintf(limit, sizeof limit, "%zu%c", remedy->host_limit / (in_gibibytes ? PW_GIB : PW_MIB),
             in_gibibytes ? 'G' : 'M');
    const struct change {
        const char *key, *value;
        bool is_made;
    } changes[] = {{"offload", "all", remedy->pages},
                   {"lean", "on", remedy->lean},
                   {"overflow", "auto", remedy->overflows},
                   {"host_limit", limit, remedy->host_limit},
                   {"pinned_limit", "auto", remedy->lifts_pinned_limit},
                   {0}};

    char text[LONGEST_KEPT + 128] = "";
    pw_writer entries = {text, sizeof text, 0};
    const char *setting = job->setting ? job->setting : getenv("PAGEWEAVE_CONF");
    pw_text rest = pw_text_unwrap(pw_text_of(setting)), key, value;
    while (pw_next_entry(&rest, &key, &value)) {
        bool is_replaced = false;
        for (const struct change *each = changes; each->key; each++)
            is_replaced |= each->is_made && pw_text_is(key, each->key);
        if (!is_replaced)
            write_entry(&entries, key, value);
    }
    bool too_long = entries.length > LONGEST_KEPT;
    entries.length = too_long ? 0 : entries.length;
    for (const struct change *each = changes; each->key; each++)
        if (each->is_made)
            write_entry(&entries, pw_text_of(each->key), pw_text_of(each->value));
    const char *variable = job->setting ? "PYTORCH_CUDA_ALLOC_CONF" : "PAGEWEAVE_CONF";
    pw_write(out, too_long ? "at the end of %s: " : "%s=", variable);
    write_for_a_shell(out, text);
}
