#include "record.h"

#include <errno.h>
#include <math.h>
#include <string.h>

#include "output.h"

enum { MAX_VOCABULARY = 1 << 24, MAX_PROMPT = 1 << 16 };

typedef struct {
    char magic[4];
    int32_t vocabulary, prompts, steps;
} header;

static header header_for(int vocabulary) {
    return (header){{'K', 'Q', 'B', '1'}, vocabulary, BATTERY_PROMPTS, BATTERY_STEPS};
}

static void read_items(FILE *file, const char *path, void *items, size_t count, size_t size) {
    if (fread(items, size, count, file) != count)
        fail("cannot read the battery record %s: %s", path, ferror(file) ? strerror(errno) : "it is cut short");
}

static void read_answer(FILE *file, const char *path, int vocabulary, answer *out) {
    read_items(file, path, &out->prompt.count, 1, sizeof(int32_t));
    if (out->prompt.count < 1 || out->prompt.count > MAX_PROMPT)
        fail("%s is damaged: it has a prompt of %d tokens", path, out->prompt.count);
    out->prompt.ids = allocate((size_t)out->prompt.count, sizeof(kq_token));
    read_items(file, path, out->prompt.ids, (size_t)out->prompt.count, sizeof(kq_token));
    read_items(file, path, out->picks, BATTERY_STEPS, sizeof(kq_token));
    for (int i = 0; i < BATTERY_STEPS; i++)
        if (out->picks[i] < 0 || out->picks[i] >= vocabulary)
            fail("%s is damaged: it picks token %d", path, out->picks[i]);

    const size_t count = (size_t)BATTERY_STEPS * (size_t)vocabulary;
    out->logits = allocate(count, sizeof(float));
    read_items(file, path, out->logits, count, sizeof(float));
    for (size_t i = 0; i < count; i++)
        if (!isfinite(out->logits[i])) fail("%s holds a logit that is not finite", path);
}

record record_read(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) fail("cannot read %s: %s", path, strerror(errno));
    header found;
    read_items(file, path, &found, 1, sizeof found);
    const header expected = header_for(found.vocabulary);
    if (memcmp(&found, &expected, sizeof found) != 0 || found.vocabulary < 1 || found.vocabulary > MAX_VOCABULARY)
        fail("%s is not a battery record of %d prompts and %d steps", path, BATTERY_PROMPTS, BATTERY_STEPS);
    record answered = {found.vocabulary};
    for (int i = 0; i < BATTERY_PROMPTS; i++) read_answer(file, path, found.vocabulary, &answered.answers[i]);
    fclose(file);
    return answered;
}

void record_write(const record *answered, const char *path, const char *model_path) {
    FILE *file = create_file(path, model_path);
    const header start = header_for(answered->vocabulary);
    write_items(file, path, &start, 1, sizeof start);
    for (const answer *each = answered->answers; each < answered->answers + BATTERY_PROMPTS; each++) {
        write_items(file, path, &each->prompt.count, 1, sizeof(int32_t));
        write_items(file, path, each->prompt.ids, (size_t)each->prompt.count, sizeof(kq_token));
        write_items(file, path, each->picks, BATTERY_STEPS, sizeof(kq_token));
        write_items(file, path, each->logits, (size_t)BATTERY_STEPS * (size_t)answered->vocabulary, sizeof(float));
    }
    close_file(file, path);
}

void record_free(record *answered) {
    for (int i = 0; i < BATTERY_PROMPTS; i++) {
        free(answered->answers[i].prompt.ids);
        free(answered->answers[i].logits);
    }
}
