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

void run_model(const kq_file *file, kq_model_options options) {
    static kq_device *device;
    require(device || kq_device_open("cpu", 1, &device) == KQ_OK);
    options.context = 4;
    options.memory_budget = 8 << 20;
    kq_inspection *inspection;
    if (!accepted(kq_inspect(file, device, &options, &inspection))) return;
    const kq_model_info forecast = inspection->model;
    kq_inspection_free(inspection);
    kq_model *model;
    if (!accepted(kq_model_load(file, device, &options, &model))) return;
    require(forecast.fits && forecast.total_bytes == kq_model_describe(model)->total_bytes);
    const kq_token tokens[] = {0, forecast.vocabulary - 1};
    kq_token pick;
    if (accepted(kq_model_step(model, &(kq_feed){kq_model_sequence(model, 0), tokens, 2, 1, NULL, &pick}, 1))) {
        require(pick >= 0 && pick < forecast.vocabulary);
        accepted_inputs++;
    }
    kq_model_free(model);
}

const char *scratch_path(void) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, BUILD_FOLDER "/fuzz-%d", getpid());
    return path;
}
