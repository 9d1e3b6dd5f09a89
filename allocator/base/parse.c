#include "allocator/base/parse.h"

#include <string.h>

#include "allocator/base/units.h"

/* None of this uses <ctype.h> or strtod, whose answers depend on the user's locale. */
static bool is_space(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }

static bool is_digit(char c) { return c >= '0' && c <= '9'; }

static bool is_quote(char c) { return c == '"' || c == '\''; }

static int fold(char c) { return c == '-' ? '_' : c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c; }

static pw_text from(pw_text text, size_t offset) {
    offset = pw_min(offset, text.length);
    return (pw_text){text.start + offset, text.length - offset};
}

static pw_text trim(pw_text text) {
    while (text.length && is_space(text.start[0]))
        text = from(text, 1);
    while (text.length && is_space(text.start[text.length - 1]))
        text.length--;
    return text;
}

pw_text pw_text_of(const char *string) {
    return string ? (pw_text){string, strlen(string)} : (pw_text){"", 0};
}

pw_text pw_text_unwrap(pw_text text) {
    text = trim(text);
    if (text.length >= 2 && is_quote(text.start[0]) &&
        memchr(text.start + 1, text.start[0], text.length - 1) == text.start + text.length - 1)
        return trim((pw_text){text.start + 1, text.length - 2});
    return text;
}

static bool is_one_of(char c, const char *set) { return c && strchr(set, c); }

static bool is_in_word(char c) { return (fold(c) >= 'a' && fold(c) <= 'z') || fold(c) == '_'; }

static bool contains(pw_text text, const char *part) {
    return memmem(text.start, text.length, part, strlen(part));
}

bool pw_text_is_path(pw_text text) {
    return contains(text, "/") || contains(text, ".so.") ||
           pw_text_is(from(text, pw_saturating_sub(text.length, 3)), ".so");
}

bool pw_text_is_number(pw_text text) {
    while (text.length && (is_digit(text.start[0]) || text.start[0] == '.'))
        text = from(text, 1);
    return !text.length;
}

enum { SECOND = 1000, MINUTE = 60 * SECOND, HOUR = 60 * MINUTE };

/* In milliseconds, or 0 for any other word. */
static int time_unit(pw_text word) {
    static const struct {
        const char *name;
        int length;
    } units[] = {{"ms", 1},          {"s", SECOND},       {"sec", SECOND},     {"secs", SECOND},
                 {"second", SECOND}, {"seconds", SECOND}, {"m", MINUTE},       {"min", MINUTE},
                 {"mins", MINUTE},   {"minute", MINUTE},  {"minutes", MINUTE}, {"h", HOUR},
                 {"hour", HOUR},     {"hours", HOUR}};
    for (size_t i = 0; i < sizeof units / sizeof *units; i++)
        if (pw_text_is(word, units[i].name))
            return units[i].length;
    return 0;
}

bool pw_takes_a_path(pw_text key) {
    return pw_text_is(key, "trace") || pw_text_is(key, "report") || pw_text_is(key, "disk");
}

/* Whether the space or semicolon that `text` starts with stands for a comma. Paths hold these too,
 * and a space may come before a unit. */
static bool separates(pw_text text, char previous, bool in_path) {
    bool semicolon = text.start[0] == ';';
    pw_text word = trim(from(text, 1));
    size_t length = 0;
    while (length < word.length &&
           (is_in_word(word.start[length]) || (length && is_digit(word.start[length]))))
        length++;
    pw_text after = trim(from(word, length));
    bool alone = !after.length || is_one_of(after.start[0], ",;") || is_space(word.start[length]);
    if (semicolon)
        return !in_path || alone || is_one_of(after.start[0], ":=");
    if (!length || (after.length && after.start[0] == ':'))
        return length;
    bool is_unit = is_digit(previous) && (is_one_of((char)fold(word.start[0]), "bkmgt") ||
                                          time_unit((pw_text){word.start, length}));
    return !in_path && (alone ? !is_unit : after.start[0] == '=');
}

static pw_text before_punctuation(pw_text text) {
    size_t length = 0;
    while (length < text.length && !is_one_of(text.start[length], ":=,;"))
        length++;
    return trim((pw_text){text.start, length});
}

static size_t entry_length(pw_text text) {
    char previous = ':';
    bool in_value = false, in_path = false;
    for (size_t at = 0; at < text.length; at++) {
        char c = text.start[at];
        bool opens = previous == ':' || previous == '=';
        bool in_number = is_digit(previous) && at + 1 < text.length && is_digit(text.start[at + 1]);
        if (c == ',' && !in_number)
            return at;
        bool starts_space = in_value && !opens && is_space(c) && !is_space(text.start[at - 1]);
        if ((c == ';' || starts_space) && separates(from(text, at), previous, in_path))
            return at;
        if (!in_value && (c == ':' || c == '=')) {
            in_value = true;
            in_path = pw_takes_a_path(pw_text_unwrap((pw_text){text.start, at})) ||
                      pw_text_is_path(before_punctuation(from(text, at + 1)));
        }
        /* Only an opening at the start of a key or value counts: paths hold apostrophes. */
        if (opens && (c == '[' || is_quote(c))) {
            const char *end = memchr(text.start + at + 1, c == '[' ? ']' : c, text.length - at - 1);
            if (end)
                at = (size_t)(end - text.start);
            /* A quoted path ends with its quote. */
            in_path &= !end || c == '[';
        }
        if (!is_space(c))
            previous = c;
    }
    return text.length;
}

bool pw_next_entry(pw_text *rest, pw_text *key, pw_text *value) {
    while (rest->length) {
        size_t length = entry_length(*rest);
        pw_text entry = pw_text_unwrap((pw_text){rest->start, length});
        *rest = from(*rest, length + 1);
        if (!entry.length)
            continue;
        size_t colon = 0;
        while (colon < entry.length && entry.start[colon] != ':' && entry.start[colon] != '=')
            colon++;
        *key = pw_text_unwrap((pw_text){entry.start, colon});
        *value = pw_text_unwrap(from(entry, colon + 1));
        return true;
    }
    return false;
}

bool pw_text_is(pw_text text, const char *word) {
    if (text.length != strlen(word))
        return false;
    for (size_t at = 0; at < text.length; at++)
        if (fold(text.start[at]) != fold(word[at]))
            return false;
    return true;
}

size_t pw_text_distance(pw_text text, const char *word) {
    enum { LONGEST_WORD = 63 };
    size_t row[LONGEST_WORD + 1], length = pw_min(strlen(word), LONGEST_WORD);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (size_t i = 0; i < text.length; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (fold(text.start[i]) != fold(word[j - 1]));
            diagonal = row[j];
            row[j] = pw_min(replaced, pw_min(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

static bool parse_unit(pw_text text, double *scale) {
    *scale = 1;
    if (!text.length || pw_text_is(text, "b") || pw_text_is(text, "bytes"))
        return true;
    pw_text suffix = from(text, 1);
    if (suffix.length && !pw_text_is(suffix, "b") && !pw_text_is(suffix, "i") &&
        !pw_text_is(suffix, "ib"))
        return false;
    for (const char *prefix = "kmgt"; *prefix; prefix++) {
        *scale *= 1024;
        if (fold(text.start[0]) == *prefix)
            return true;
    }
    return false;
}

/* Leaves the unit in `text`. Not strtod, whose decimal point follows the locale. */
static bool take_number(pw_text *text, double *number) {
    double digits = 0, divisor = 1;
    bool any_digit = false, after_point = false;
    for (; text->length; *text = from(*text, 1)) {
        char c = text->start[0];
        if (is_digit(c)) {
            digits = digits * 10 + (c - '0');
            divisor *= after_point ? 10 : 1;
            any_digit = true;
        } else if (c == '.' && !after_point) {
            after_point = true;
        } else {
            break;
        }
    }
    *text = trim(*text);
    *number = digits / divisor;
    return any_digit;
}

bool pw_parse_size(pw_text text, size_t *bytes) {
    double size = 0, scale = 1;
    if (!take_number(&text, &size) || !parse_unit(text, &scale))
        return false;
    size *= scale;
    /* "0.9" is far more likely a share of something than a number of bytes. */
    if (!(size <= (double)PW_LARGEST_REQUEST) || (scale == 1 && size != (double)(size_t)size))
        return false;
    *bytes = (size_t)size;
    return true;
}

bool pw_parse_duration(pw_text text, size_t *milliseconds) {
    double length = 0;
    if (!take_number(&text, &length))
        return false;
    length *= text.length ? time_unit(text) : SECOND;
    if (!(length >= 10 && length <= 24 * HOUR))
        return false;
    *milliseconds = (size_t)length;
    return true;
}

bool pw_parse_switch(pw_text text, bool *on) {
    static const char *const words[] = {"off", "on", "false", "true", "no", "yes", "0", "1"};
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
        if (pw_text_is(text, words[i])) {
            *on = i % 2;
            return true;
        }
    }
    return false;
}
