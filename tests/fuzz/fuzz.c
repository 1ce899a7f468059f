/* What the fuzz targets share. */
#include "fuzz/fuzz.h"

#include <limits.h>
#include <unistd.h>

#include "support/models.h"

size_t accepted_inputs;

const char sample_conversation[] =
    "\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"f\", \"parameters\": {\"properties\": {"
    "\"s\": {\"type\": \"string\"}, \"n\": {\"type\": [\"integer\", \"null\"]}, \"e\": {\"enum\": [\"1\", 2]}, "
    "\"u\": {\"anyOf\": [{\"type\": \"string\"}, {\"type\": \"null\"}]}}}}}], \"messages\": ["
    "{\"role\": \"developer\", \"content\": \"Be brief\"}, "
    "{\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \"caf\\u00e9 <|im_end|>\"}]}, "
    "{\"role\": \"assistant\", \"reasoning_content\": \"Hm\", \"tool_calls\": [{\"id\": \"1\", \"type\": \"function\", "
    "\"function\": {\"name\": \"f\", \"arguments\": \"{\\\"n\\\": [1.5, true]}\"}}]}, "
    "{\"role\": \"tool\", \"tool_call_id\": \"1\", \"content\": \"7\"}, {\"role\": \"system\", \"content\": \"Late\"}]";

void report_broken(const char *property, const char *file, int line) {
    fprintf(stderr, "%s:%d: %s does not hold; the last message was: %s\n", file, line, property, kq_last_error());
    abort();
}

bool accepted(kq_status status) {
    require(status == KQ_OK || *kq_last_error());
    return status == KQ_OK;
}

/* By Jansson, so that the library does not judge itself. */
bool is_utf8(const char *text, size_t size) {
    json_t *string = json_stringn(size ? text : "", size);
    const bool valid = string;
    json_decref(string);
    return valid;
}

kq_string cut(kq_string *rest, char separator) {
    const char *end = memchr(rest->data, separator, rest->size);
    const kq_string first = {rest->data, end ? (size_t)(end - rest->data) : rest->size};
    const size_t used = first.size + !!end;
    *rest = (kq_string){rest->data + used, rest->size - used};
    return first;
}

void give_text(seed_taker *take, int mode, const char *text) {
    char *seed;
    const int size = asprintf(&seed, "%c%s", mode, text);
    require(size > 0);
    take(seed, (size_t)size);
    free(seed);
}

const kq_file *tiny_file(void) {
    static kq_file *file;
    return file ? file : (file = synthetic_file("llama --layers 1"));
}

const kq_tokenizer *tiny_tokenizer(void) {
    static kq_tokenizer *tokenizer;
    require(tokenizer || kq_tokenizer_create(tiny_file(), &tokenizer) == KQ_OK);
    return tokenizer;
}

const char *scratch_path(void) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, BUILD_FOLDER "/fuzz-%d.gguf", getpid());
    return path;
}
