/* Which backends a setting names. This is built with the parser as a library of its own, since the
 * answer says whether to load pageweave's, and which copy. */
#include "bindings/c/setting.h"

#include <string.h>

#include "allocator/base/units.h"

static bool resembles_our_name(pw_text text) {
    return pw_text_distance(text, "pageweave") <= 3 ||
           pw_text_is((pw_text){text.start, pw_min(text.length, 4)}, "page");
}

static bool ends_with_our_name(pw_text text) {
    size_t length = pw_min(text.length, strlen("pageweave"));
    return pw_text_is((pw_text){text.start + text.length - length, length}, "pageweave");
}

void pageweave_find_backends(const char *setting, pw_backends *found) {
    *found = (pw_backends){.whole = pw_text_unwrap(pw_text_of(setting))};
    pw_text rest = found->whole, key, value;
    while (pw_next_entry(&rest, &key, &value)) {
        if (!pw_text_is(key, "backend")) {
            if (ends_with_our_name(key))
                found->mistake = key;
            else if (pw_text_is(value, "pageweave") && pw_text_distance(key, "backend") <= 3)
                found->mistake =
                    (pw_text){key.start, (size_t)(value.start + value.length - key.start)};
        } else if (pw_text_is_path(value)) {
            found->ours = found->path = value;
        } else if (pw_text_is(value, "pageweave")) {
            found->ours = value;
        } else {
            *(resembles_our_name(value) ? &found->mistake : &found->other) = value;
        }
    }
}
