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

static kq_status refuse(const conversion *c, kq_status status, const char *cause) {
    return kq_fail(status, "cannot convert %s/tokenizer.json: %s", c->folder->path, cause);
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
static bool normalizes_as_named(const conversion *c, const char *name) {
    const json_t *stage = get(c->folder->tokenizer, "normalizer");
    const size_t steps = get(stage, "normalizers") ? json_array_size(get(stage, "normalizers")) : json_is_object(stage);
    if (c->sentencepiece)
        return steps ==
               (size_t) !!step_of(stage, "normalizers", "Prepend") + !!step_of(stage, "normalizers", "Replace");
    return strncmp(name, "qwen", 4) ? !steps : steps == 1 && step_of(stage, "normalizers", "NFC");
}

static kq_status put_kind(const conversion *c, kq_gguf_writer *writer) {
    const json_t *stage = get(c->folder->tokenizer, "pre_tokenizer");
    const char *name = c->sentencepiece ? "default" : splitter_name(stage);
    if (!name)
        return refuse(c, KQ_ERROR_UNSUPPORTED, "it splits words unlike Qwen2, Qwen3.5, Llama 3, SmolLM and GPT-2");
    if (!normalizes_as_named(c, name) ||
        (json_is_true(get(c->model, "ignore_merges")) && strcmp(name, "llama-bpe") != 0))
        return refuse(c, KQ_ERROR_UNSUPPORTED, "GGUF cannot express its normalizer or its ignore_merges setting");
    kq_gguf_put_text(writer, "tokenizer.ggml.model", c->sentencepiece ? "llama" : "gpt2");
    kq_gguf_put_text(writer, "tokenizer.ggml.pre", name);
    if (!c->sentencepiece) return KQ_OK;
    const json_t *spaces = step_of(stage, "pretokenizers", "Metaspace");
    kq_gguf_put_bool(writer, "tokenizer.ggml.add_space_prefix",
                     step_of(get(c->folder->tokenizer, "normalizer"), "normalizers", "Prepend") ||
                         (spaces && !kq_json_is(get(spaces, "prepend_scheme"), "never")));
    return KQ_OK;
}

static kq_status place_token(conversion *c, int64_t id, kq_string text, kq_token_kind kind) {
    if (id < 0 || id >= c->count || !text.size)
        return refuse(c, KQ_ERROR_FORMAT, "a token is empty, or its id is past the vocab_size of config.json");
    c->tokens[id] = text;
    c->kinds[id] = kq_json_is(get(c->model, "unk_token"), text.data) && c->sentencepiece ? KQ_TOKEN_UNKNOWN : kind;
    return KQ_OK;
}

/* Publishers often forget to mark tokens like <|fim_pad|> as special. */
static kq_status place_added(conversion *c, int64_t id, const json_t *entry) {
    const kq_string text = text_of(get(entry, "content"));
    const bool barred = text.size > 4 && !memcmp(text.data, "<|", 2) && !memcmp(text.data + text.size - 2, "|>", 2);
    return place_token(c, id, text,
                       barred || json_is_true(get(entry, "special")) ? KQ_TOKEN_CONTROL : KQ_TOKEN_USER_DEFINED);
}

static kq_status read_tokens(conversion *c) {
    for (int id = 0; id < c->count; id++) {
        c->tokens[id] =
            (kq_string){c->fillers[id], (size_t)snprintf(c->fillers[id], sizeof *c->fillers, "[PAD%d]", id)};
        c->kinds[id] = KQ_TOKEN_UNUSED;
        c->scores[id] = -1e9f;
    }
    const char *key;
    json_t *value;
    json_object_foreach(json_object_get(c->model, "vocab"), key, value) {
        const bool is_byte = c->sentencepiece && strlen(key) == 6 && !strncmp(key, "<0x", 3) && key[5] == '>';
        KQ_TRY(place_token(c, kq_json_whole(value, INT32_MAX), (kq_string){key, strlen(key)},
                           is_byte ? KQ_TOKEN_BYTE : KQ_TOKEN_NORMAL));
    }
    json_object_foreach(json_object_get(c->folder->tokenizer_config, "added_tokens_decoder"), key, value)
        KQ_TRY(place_added(c, strtol(key, NULL, 10), value));
    size_t index;
    json_array_foreach(get(c->folder->tokenizer, "added_tokens"), index, value)
        KQ_TRY(place_added(c, kq_json_whole(get(value, "id"), INT32_MAX), value));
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
static kq_status read_merges(conversion *c) {
    const json_t *merges = get(c->model, "merges");
    kq_string left, right;
    size_t bytes = 1;
    c->merge_count = json_array_size(merges);
    for (size_t i = 0; i < c->merge_count; i++) {
        if (!split_merge(json_array_get(merges, i), &left, &right))
            return refuse(c, KQ_ERROR_FORMAT, "a merge is not a pair of tokens");
        bytes += left.size + 1 + right.size;
    }
    c->merges = calloc(c->merge_count + 1, sizeof *c->merges);
    char *end = c->merge_text = calloc(bytes, 1);
    if (!c->merges || !end) return kq_out_of_memory();
    for (size_t i = c->merge_count; i-- && split_merge(json_array_get(merges, i), &left, &right);) {
        char *start = end;
        end = mempcpy(end, left.data, left.size);
        if (!c->sentencepiece) *end++ = ' ';
        end = mempcpy(end, right.data, right.size);
        c->merges[i] = (kq_string){start, (size_t)(end - start)};
        const int64_t id = c->sentencepiece ? kq_json_whole(get(get(c->model, "vocab"), start), c->count - 1) : -1;
        if (id >= 0) c->scores[id] = -(float)i;
    }
    return KQ_OK;
}

/* Of a string, or of an object with that content; -1 if there is none. */
static int64_t id_of(const conversion *c, const json_t *token) {
    const kq_string text = text_of(json_is_object(token) ? get(token, "content") : token);
    for (int id = 0; text.size && id < c->count; id++)
        if (c->tokens[id].size == text.size && !memcmp(c->tokens[id].data, text.data, text.size)) return id;
    return -1;
}

/* Element `index` of a list of ids, where a lone id is a list of one. */
static int64_t listed_id(const conversion *c, const json_t *ids, size_t index) {
    return kq_json_whole(json_is_array(ids) ? json_array_get(ids, index) : index ? NULL : ids, c->count - 1);
}

static int64_t special_id(const conversion *c, const char *token_key, const char *id_key) {
    int64_t id = id_of(c, get(c->folder->tokenizer_config, token_key));
    if (id < 0) id = listed_id(c, get(c->folder->config, id_key), 0);
    return id < 0 ? listed_id(c, get(get(c->folder->config, "text_config"), id_key), 0) : id;
}

static void put_id(kq_gguf_writer *writer, const char *key, int64_t id) {
    if (id >= 0) kq_gguf_put_u32(writer, key, (uint32_t)id);
}

static void put_added_flag(const conversion *c, const char *key, int64_t id, bool in_template, kq_gguf_writer *writer) {
    const json_t *stated = get(c->folder->tokenizer_config, strrchr(key, '.') + 1);
    kq_gguf_put_bool(writer, key, id >= 0 && (json_is_boolean(stated) ? json_is_true(stated) : in_template));
}

static void put_special_tokens(const conversion *c, kq_gguf_writer *writer) {
    const json_t *around =
        get(step_of(get(c->folder->tokenizer, "post_processor"), "processors", "TemplateProcessing"), "single");
    const int64_t before = id_of(c, get(get(json_array_get(around, 0), "SpecialToken"), "id"));
    const bool after = get(json_array_get(around, json_array_size(around) - 1), "SpecialToken");
    const int64_t start = before >= 0 ? before : special_id(c, "bos_token", "bos_token_id");
    const int64_t end = special_id(c, "eos_token", "eos_token_id");
    put_id(writer, "tokenizer.ggml.bos_token_id", start);
    put_id(writer, "tokenizer.ggml.eos_token_id", end);
    put_id(writer, "tokenizer.ggml.unknown_token_id", special_id(c, "unk_token", "unk_token_id"));
    put_id(writer, "tokenizer.ggml.padding_token_id", special_id(c, "pad_token", "pad_token_id"));
    put_added_flag(c, "tokenizer.ggml.add_bos_token", start, before >= 0, writer);
    put_added_flag(c, "tokenizer.ggml.add_eos_token", end, after, writer);

    static const char *const other_endings[] = {"tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"};
    const json_t *endings = get(c->folder->generation, "eos_token_id");
    for (size_t i = 0, written = 0; written < KQ_COUNT(other_endings) && listed_id(c, endings, i) >= 0; i++)
        if (listed_id(c, endings, i) != end) put_id(writer, other_endings[written++], listed_id(c, endings, i));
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

static kq_status convert(conversion *c, kq_gguf_writer *writer) {
    if (!c->tokens || !c->kinds || !c->scores || !c->fillers) return kq_out_of_memory();
    if (!json_object_size(get(c->model, "vocab")) || !json_is_array(get(c->model, "merges")))
        return refuse(c, KQ_ERROR_UNSUPPORTED, "its model is not BPE");
    KQ_TRY(put_kind(c, writer));
    KQ_TRY(read_tokens(c));
    KQ_TRY(read_merges(c));
    kq_gguf_put_array(writer, "tokenizer.ggml.tokens", KQ_GGUF_STRING, c->tokens, (size_t)c->count);
    kq_gguf_put_array(writer, "tokenizer.ggml.token_type", KQ_GGUF_I32, c->kinds, (size_t)c->count);
    if (c->sentencepiece) kq_gguf_put_array(writer, "tokenizer.ggml.scores", KQ_GGUF_F32, c->scores, (size_t)c->count);
    else kq_gguf_put_array(writer, "tokenizer.ggml.merges", KQ_GGUF_STRING, c->merges, c->merge_count);
    put_special_tokens(c, writer);
    put_chat_template(c->folder, writer);
    return KQ_OK;
}

kq_status kq_convert_tokenizer(const kq_folder *folder, int vocabulary, kq_gguf_writer *writer) {
    conversion c = {folder, get(folder->tokenizer, "model"), .count = vocabulary};
    c.sentencepiece = json_is_true(get(c.model, "byte_fallback")) &&
                      !step_of(get(folder->tokenizer, "pre_tokenizer"), "pretokenizers", "ByteLevel");
    c.tokens = calloc((size_t)vocabulary, sizeof *c.tokens);
    c.kinds = calloc((size_t)vocabulary, sizeof *c.kinds);
    c.scores = calloc((size_t)vocabulary, sizeof *c.scores);
    c.fillers = calloc((size_t)vocabulary, sizeof *c.fillers);
    const kq_status status = convert(&c, writer);
    void *const arrays[] = {c.tokens, c.kinds, c.scores, c.fillers, c.merges, c.merge_text};
    for (size_t i = 0; i < KQ_COUNT(arrays); i++) free(arrays[i]);
    return status;
}
