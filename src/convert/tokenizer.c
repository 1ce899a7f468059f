/* tokenizer.json and its companions to GGUF metadata: byte-level BPE, and SentencePiece BPE with byte fallback. */
#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"
#include "base/error.h"
#include "convert/convert.h"
#include "text/vocabulary.h"

#define SPLIT(letters, class, digits)                                                                              \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?" class "+|" digits "| ?[^\\s" letters "\\p{N}]+[\\r\\n]*" \
                                                                "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

/* GGUF has only a name for how text is cut into words. These are the patterns that the names stand for. */
static const struct {
    const char *name, *pattern;
} splitters[] = {
    {"qwen2", SPLIT("\\p{L}", "\\p{L}", "\\p{N}")},
    {"qwen35", SPLIT("\\p{L}\\p{M}", "[\\p{L}\\p{M}]", "\\p{N}")},
    {"llama-bpe", SPLIT("\\p{L}", "\\p{L}", "\\p{N}{1,3}")},
};

typedef struct {
    const kq_folder *folder;
    const json_t *model;
    bool sentencepiece;
    int count;
    kq_string *tokens;
    int32_t *kinds;
    float *scores;
    char (*fillers)[16]; /* names for the rows of the embedding table that no token has */
    kq_string *merges;
    char *merge_text;
    size_t merge_count;
} conversion;

static const json_t *get(const json_t *object, const char *key) { return json_object_get(object, key); }
static kq_string text_of(const json_t *value) {
    return (kq_string){json_string_value(value), json_string_length(value)};
}

static kq_status refuse(const conversion *job, kq_status status, const char *cause) {
    return kq_fail(status, "cannot convert %s/tokenizer.json: %s", job->folder->path, cause);
}

/* A stage of the tokenizer is one step, or a Sequence of steps in the array `list`. */
static const json_t *step_of(const json_t *stage, const char *list, const char *type) {
    const json_t *steps = get(stage, list);
    for (size_t i = 0; i < json_array_size(steps); i++)
        if (kq_json_is(get(json_array_get(steps, i), "type"), type)) return json_array_get(steps, i);
    return kq_json_is(get(stage, "type"), type) ? stage : NULL;
}

static const char *splitter_name(const json_t *stage) {
    const json_t *bytes = step_of(stage, "pretokenizers", "ByteLevel"),
                 *split = step_of(stage, "pretokenizers", "Split");
    const size_t steps = json_array_size(get(stage, "pretokenizers"));
    if (!bytes || json_is_true(get(bytes, "add_prefix_space")) || steps > 2) return NULL;
    if (json_is_false(get(bytes, "use_regex"))) {
        for (size_t i = 0; i < KQ_COUNT(splitters); i++)
            if (kq_json_is(get(get(split, "pattern"), "Regex"), splitters[i].pattern)) return splitters[i].name;
        return NULL;
    }
    if (json_is_true(get(step_of(stage, "pretokenizers", "Digits"), "individual_digits"))) return "smollm";
    return steps < 2 ? "gpt-2" : NULL;
}

/* The name also stands for the normalizer: NFC for Qwen, spaces to marks for SentencePiece, and otherwise none. */
static bool normalizes_as_named(const conversion *job, const char *name) {
    const json_t *stage = get(job->folder->tokenizer, "normalizer");
    const size_t steps = get(stage, "normalizers") ? json_array_size(get(stage, "normalizers")) : json_is_object(stage);
    if (job->sentencepiece)
        return steps ==
               (size_t) !!step_of(stage, "normalizers", "Prepend") + !!step_of(stage, "normalizers", "Replace");
    return strncmp(name, "qwen", 4) ? !steps : steps == 1 && step_of(stage, "normalizers", "NFC");
}

static kq_status put_kind(const conversion *job, kq_gguf_writer *writer) {
    const json_t *stage = get(job->folder->tokenizer, "pre_tokenizer");
    const char *name = job->sentencepiece ? "default" : splitter_name(stage);
    if (!name)
        return refuse(job, KQ_ERROR_UNSUPPORTED, "it splits words unlike Qwen2, Qwen3.5, Llama 3, SmolLM and GPT-2");
    if (!normalizes_as_named(job, name) ||
        (json_is_true(get(job->model, "ignore_merges")) && strcmp(name, "llama-bpe") != 0))
        return refuse(job, KQ_ERROR_UNSUPPORTED, "GGUF cannot express its normalizer or its ignore_merges setting");
    kq_gguf_put_text(writer, "tokenizer.ggml.model", job->sentencepiece ? "llama" : "gpt2");
    kq_gguf_put_text(writer, "tokenizer.ggml.pre", name);
    if (!job->sentencepiece) return KQ_OK;
    const json_t *spaces = step_of(stage, "pretokenizers", "Metaspace");
    kq_gguf_put_bool(writer, "tokenizer.ggml.add_space_prefix",
                     step_of(get(job->folder->tokenizer, "normalizer"), "normalizers", "Prepend") ||
                         (spaces && !kq_json_is(get(spaces, "prepend_scheme"), "never")));
    return KQ_OK;
}

static kq_status place_token(conversion *job, int64_t id, kq_string text, kq_token_kind kind) {
    if (id < 0 || id >= job->count || !text.size)
        return refuse(job, KQ_ERROR_FORMAT, "a token is empty, or its id is past the vocab_size of config.json");
    job->tokens[id] = text;
    job->kinds[id] =
        kq_json_is(get(job->model, "unk_token"), text.data) && job->sentencepiece ? KQ_TOKEN_UNKNOWN : kind;
    return KQ_OK;
}

/* Publishers often forget to mark tokens like <|fim_pad|> as special. */
static kq_status place_added(conversion *job, int64_t id, const json_t *entry) {
    const kq_string text = text_of(get(entry, "content"));
    const bool barred = text.size > 4 && !memcmp(text.data, "<|", 2) && !memcmp(text.data + text.size - 2, "|>", 2);
    return place_token(job, id, text,
                       barred || json_is_true(get(entry, "special")) ? KQ_TOKEN_CONTROL : KQ_TOKEN_USER_DEFINED);
}

static kq_status read_tokens(conversion *job) {
    for (int id = 0; id < job->count; id++) {
        job->tokens[id] =
            (kq_string){job->fillers[id], (size_t)snprintf(job->fillers[id], sizeof *job->fillers, "[PAD%d]", id)};
        job->kinds[id] = KQ_TOKEN_UNUSED;
        job->scores[id] = -1e9f;
    }
    const char *key;
    json_t *value;
    json_object_foreach(json_object_get(job->model, "vocab"), key, value) {
        const bool is_byte = job->sentencepiece && strlen(key) == 6 && !strncmp(key, "<0x", 3) && key[5] == '>';
        KQ_TRY(place_token(job, kq_json_whole(value, INT32_MAX), (kq_string){key, strlen(key)},
                           is_byte ? KQ_TOKEN_BYTE : KQ_TOKEN_NORMAL));
    }
    json_object_foreach(json_object_get(job->folder->tokenizer_config, "added_tokens_decoder"), key, value)
        KQ_TRY(place_added(job, strtol(key, NULL, 10), value));
    size_t index;
    json_array_foreach(get(job->folder->tokenizer, "added_tokens"), index, value)
        KQ_TRY(place_added(job, kq_json_whole(get(value, "id"), INT32_MAX), value));
    return KQ_OK;
}

/* A merge is "left right", or from tokenizers 0.20 on ["left", "right"]. */
static bool split_merge(const json_t *merge, kq_string *left, kq_string *right) {
    const kq_string whole = text_of(merge);
    const char *space = whole.size ? memchr(whole.data, ' ', whole.size) : NULL;
    *left = space ? (kq_string){whole.data, (size_t)(space - whole.data)} : text_of(json_array_get(merge, 0));
    *right = space ? (kq_string){space + 1, whole.size - left->size - 1} : text_of(json_array_get(merge, 1));
    return left->size && right->size;
}

/* For SentencePiece a merge is known by its result, whose score is the higher the sooner it comes. */
static kq_status read_merges(conversion *job) {
    const json_t *merges = get(job->model, "merges");
    kq_string left, right;
    size_t bytes = 1;
    job->merge_count = json_array_size(merges);
    for (size_t i = 0; i < job->merge_count; i++) {
        if (!split_merge(json_array_get(merges, i), &left, &right))
            return refuse(job, KQ_ERROR_FORMAT, "a merge is not a pair of tokens");
        bytes += left.size + 1 + right.size;
    }
    job->merges = calloc(job->merge_count + 1, sizeof *job->merges);
    char *end = job->merge_text = calloc(bytes, 1);
    if (!job->merges || !end) return kq_out_of_memory();
    for (size_t i = job->merge_count; i-- && split_merge(json_array_get(merges, i), &left, &right);) {
        char *start = end;
        end = mempcpy(end, left.data, left.size);
        if (!job->sentencepiece) *end++ = ' ';
        end = mempcpy(end, right.data, right.size);
        job->merges[i] = (kq_string){start, (size_t)(end - start)};
        const int64_t id =
            job->sentencepiece ? kq_json_whole(get(get(job->model, "vocab"), start), job->count - 1) : -1;
        if (id >= 0) job->scores[id] = -(float)i;
    }
    return KQ_OK;
}

/* Of a string, or of an object with that content; -1 if there is none. */
static int64_t id_of(const conversion *job, const json_t *token) {
    const kq_string text = text_of(json_is_object(token) ? get(token, "content") : token);
    for (int id = 0; text.size && id < job->count; id++)
        if (job->tokens[id].size == text.size && !memcmp(job->tokens[id].data, text.data, text.size)) return id;
    return -1;
}

/* Element `index` of a list of ids, where a lone id is a list of one. */
static int64_t listed_id(const conversion *job, const json_t *ids, size_t index) {
    return kq_json_whole(json_is_array(ids) ? json_array_get(ids, index) : index ? NULL : ids, job->count - 1);
}

static int64_t special_id(const conversion *job, const char *token_key, const char *id_key) {
    int64_t id = id_of(job, get(job->folder->tokenizer_config, token_key));
    if (id < 0) id = listed_id(job, get(job->folder->config, id_key), 0);
    return id < 0 ? listed_id(job, get(get(job->folder->config, "text_config"), id_key), 0) : id;
}

static void put_id(kq_gguf_writer *writer, const char *key, int64_t id) {
    if (id >= 0) kq_gguf_put_u32(writer, key, (uint32_t)id);
}

static void put_added_flag(const conversion *job, const char *key, int64_t id, bool in_template,
                           kq_gguf_writer *writer) {
    const json_t *stated = get(job->folder->tokenizer_config, strrchr(key, '.') + 1);
    kq_gguf_put_bool(writer, key, id >= 0 && (json_is_boolean(stated) ? json_is_true(stated) : in_template));
}

static void put_special_tokens(const conversion *job, kq_gguf_writer *writer) {
    const json_t *around =
        get(step_of(get(job->folder->tokenizer, "post_processor"), "processors", "TemplateProcessing"), "single");
    const int64_t before = id_of(job, get(get(json_array_get(around, 0), "SpecialToken"), "id"));
    const bool after = get(json_array_get(around, json_array_size(around) - 1), "SpecialToken");
    const int64_t start = before >= 0 ? before : special_id(job, "bos_token", "bos_token_id");
    const int64_t end = special_id(job, "eos_token", "eos_token_id");
    put_id(writer, "tokenizer.ggml.bos_token_id", start);
    put_id(writer, "tokenizer.ggml.eos_token_id", end);
    put_id(writer, "tokenizer.ggml.unknown_token_id", special_id(job, "unk_token", "unk_token_id"));
    put_id(writer, "tokenizer.ggml.padding_token_id", special_id(job, "pad_token", "pad_token_id"));
    put_added_flag(job, "tokenizer.ggml.add_bos_token", start, before >= 0, writer);
    put_added_flag(job, "tokenizer.ggml.add_eos_token", end, after, writer);

    static const char *const other_endings[] = {"tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"};
    const json_t *endings = get(job->folder->generation, "eos_token_id");
    for (size_t i = 0, written = 0; written < KQ_COUNT(other_endings) && listed_id(job, endings, i) >= 0; i++)
        if (listed_id(job, endings, i) != end) put_id(writer, other_endings[written++], listed_id(job, endings, i));
}

static void put_chat_template(const kq_folder *folder, kq_gguf_writer *writer) {
    const json_t *stated = get(folder->tokenizer_config, "chat_template");
    kq_string text = text_of(stated ? stated : get(folder->template_file, "chat_template"));
    for (size_t i = 0; i < json_array_size(stated); i++)
        if (kq_json_is(get(json_array_get(stated, i), "name"), "default"))
            text = text_of(get(json_array_get(stated, i), "template"));
    if (folder->chat_template.size) text = kq_mapping_text(&folder->chat_template);
    if (text.size) kq_gguf_put(writer, "tokenizer.chat_template", KQ_GGUF_STRING, &text);
}

static kq_status convert(conversion *job, kq_gguf_writer *writer) {
    if (!job->tokens || !job->kinds || !job->scores || !job->fillers) return kq_out_of_memory();
    if (!json_object_size(get(job->model, "vocab")) || !json_is_array(get(job->model, "merges")))
        return refuse(job, KQ_ERROR_UNSUPPORTED, "its model is not BPE");
    KQ_TRY(put_kind(job, writer));
    KQ_TRY(read_tokens(job));
    KQ_TRY(read_merges(job));
    kq_gguf_put_array(writer, "tokenizer.ggml.tokens", KQ_GGUF_STRING, job->tokens, (size_t)job->count);
    kq_gguf_put_array(writer, "tokenizer.ggml.token_type", KQ_GGUF_I32, job->kinds, (size_t)job->count);
    if (job->sentencepiece)
        kq_gguf_put_array(writer, "tokenizer.ggml.scores", KQ_GGUF_F32, job->scores, (size_t)job->count);
    else kq_gguf_put_array(writer, "tokenizer.ggml.merges", KQ_GGUF_STRING, job->merges, job->merge_count);
    put_special_tokens(job, writer);
    put_chat_template(job->folder, writer);
    return KQ_OK;
}

kq_status kq_convert_tokenizer(const kq_folder *folder, int vocabulary, kq_gguf_writer *writer) {
    conversion job = {folder, get(folder->tokenizer, "model"), .count = vocabulary};
    job.sentencepiece = json_is_true(get(job.model, "byte_fallback")) &&
                        !step_of(get(folder->tokenizer, "pre_tokenizer"), "pretokenizers", "ByteLevel");
    job.tokens = calloc((size_t)vocabulary, sizeof *job.tokens);
    job.kinds = calloc((size_t)vocabulary, sizeof *job.kinds);
    job.scores = calloc((size_t)vocabulary, sizeof *job.scores);
    job.fillers = calloc((size_t)vocabulary, sizeof *job.fillers);
    const kq_status status = convert(&job, writer);
    void *const arrays[] = {job.tokens, job.kinds, job.scores, job.fillers, job.merges, job.merge_text};
    for (size_t i = 0; i < KQ_COUNT(arrays); i++) free(arrays[i]);
    return status;
}
