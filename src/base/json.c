/* When an allocation fails, Jansson reports a syntax error, or drops a byte of a string and goes on. Only errno tells,
 * and parsing a number clears that, so Jansson gets one byte at a time and errno is read in between. That makes a
 * large tokenizer.json about a third slower to parse. */
#include "base/json.h"

#include <errno.h>

#include "base/error.h"

typedef struct {
    const char *text;
    size_t size, position;
    bool starved;
} source;

static size_t next_byte(void *byte, size_t room, void *user) {
    (void)room;
    source *in = user;
    in->starved |= errno == ENOMEM;
    if (in->starved || in->position == in->size) return 0;
    *(char *)byte = in->text[in->position++];
    return 1;
}

kq_status kq_json_parse(const char *text, size_t size, size_t flags, json_t **json, json_error_t *error) {
    source in = {text, size};
    errno = 0;
    *json = json_load_callback(next_byte, &in, flags, error);
    if (!in.starved && errno != ENOMEM) return KQ_OK;
    json_decref(*json);
    *json = NULL;
    return kq_out_of_memory();
}
