/* Reading "key:value,..." text the way people type it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    const char *start;
    size_t length;
} pw_text;

/* For "%.*s". */
#define PW_TEXT(text) (int)(text).length, (text).start

pw_text pw_text_of(const char *string);

/* Takes the next entry off `rest`, or returns false. A comma ends an entry, and so does a semicolon
 * or space that a key follows; but none does inside [...] or quotes, nor a comma between digits.
 * Space and enclosing quotes are dropped; a key alone has an empty value. */
bool pw_next_entry(pw_text *rest, pw_text *key, pw_text *value);

/* Drops the space and quotes that a shell or an env file left around the whole text. */
pw_text pw_text_unwrap(pw_text text);

/* Ignores letter case, and takes '-' for '_'. */
bool pw_text_is(pw_text text, const char *word);

/* Edits between `text` and a short `word`, compared as above. */
size_t pw_text_distance(pw_text text, const char *word);

bool pw_text_is_path(pw_text text);
bool pw_takes_a_path(pw_text key);

/* Digits, and perhaps a point, with no unit. */
bool pw_text_is_number(pw_text text);

/* "512M", "1.5 GiB", "2gb", "4096". Every unit is a power of 1024. */
bool pw_parse_size(pw_text text, size_t *bytes);

/* "30s", "1.5 min", "250ms", "2h"; seconds if there is no unit. From 10 ms to a day. */
bool pw_parse_duration(pw_text text, size_t *milliseconds);

bool pw_parse_switch(pw_text text, bool *on);
