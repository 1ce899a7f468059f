/* The tokenizers and the text stream, on small vocabularies written here. test_tokenizer_oracles.py compares ids with
 * other implementations. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/compiler.h"
#include "gguf/writer.h"
#include "support/test.h"
#include "text/vocabulary.h"

enum { MAX_EXTRAS = 16, LONG_RUN = 131072 };
enum { AA = 256, AAAA, X_AND_MARK, SPACE_1, DIGITS, FLAMINGO_START, END, END_OF_TEXT, THINK, THINKS, PAD };

typedef struct {
    const char *spelled;
    int32_t kind;
    float score;
} entry;

/* Tokens 0 to 255 are the bytes. Lists end at a NULL. */
typedef struct {
    const char *model, *pre;
    entry extras[MAX_EXTRAS];
    const char *merges[MAX_EXTRAS];
} recipe;

static recipe byte_level(const char *pre) {
    return (recipe){"gpt2",
                    pre,
                    {{"aa", KQ_TOKEN_NORMAL},
                     {"aaaa", KQ_TOKEN_NORMAL},
                     {"xÌ", KQ_TOKEN_NORMAL},
                     {"Ġ1", KQ_TOKEN_NORMAL},
                     {"123", KQ_TOKEN_NORMAL},
                     {"ðŁ¦", KQ_TOKEN_NORMAL},
                     {"<end>", KQ_TOKEN_CONTROL},
                     {"<|endoftext|>", KQ_TOKEN_CONTROL},
                     {"<think>", KQ_TOKEN_USER_DEFINED},
                     {"<think>s", KQ_TOKEN_USER_DEFINED},
                     {"[PAD]", KQ_TOKEN_UNUSED}},
                    {"a a", "aa aa", "x Ì", "Ġ 1"}};
}

static recipe sentencepiece(void) {
    return (recipe){"llama",
                    NULL,
                    {{"▁", KQ_TOKEN_NORMAL},
                     {"a", KQ_TOKEN_NORMAL},
                     {"b", KQ_TOKEN_NORMAL},
                     {"▁a", KQ_TOKEN_NORMAL, -2},
                     {"ab", KQ_TOKEN_NORMAL, -1},
                     {"aa", KQ_TOKEN_NORMAL, -3},
                     {"<s>", KQ_TOKEN_CONTROL}}};
}

static kq_string string_of(const char *text) { return (kq_string){text, strlen(text)}; }

static void put_tokens(kq_gguf_writer *writer, const recipe *from) {
    const bool bytes_are_normal = strcmp(from->model, "gpt2") == 0;
    char spelled[256][8];
    kq_string tokens[256 + MAX_EXTRAS];
    int32_t kinds[256 + MAX_EXTRAS];
    float scores[256 + MAX_EXTRAS] = {0};
    size_t count = 0;
    for (int stand_in = 256; count < 256; count++) {
        const int byte = (int)count,
                  point = byte <= ' ' || (byte >= 127 && byte <= 160) || byte == 173 ? stand_in++ : byte;
        if (!bytes_are_normal) sprintf(spelled[byte], "<0x%02X>", byte);
        else if (point < 128) sprintf(spelled[byte], "%c", point);
        else sprintf(spelled[byte], "%c%c", 0xc0 | point >> 6, 0x80 | (point & 63));
        tokens[byte] = string_of(spelled[byte]);
        kinds[byte] = bytes_are_normal ? KQ_TOKEN_NORMAL : KQ_TOKEN_BYTE;
    }
    for (const entry *extra = from->extras; extra->spelled; extra++, count++) {
        tokens[count] = string_of(extra->spelled);
        kinds[count] = extra->kind;
        scores[count] = extra->score;
    }
    kq_gguf_put_array(writer, "tokenizer.ggml.tokens", KQ_GGUF_STRING, tokens, count);
    kq_gguf_put_array(writer, "tokenizer.ggml.token_type", KQ_GGUF_I32, kinds, count);
    kq_gguf_put_array(writer, "tokenizer.ggml.scores", KQ_GGUF_F32, scores, count);
}

static kq_status create(recipe from, kq_tokenizer **tokenizer) {
    kq_gguf_writer *writer;
    assert_ok(kq_gguf_writer_create(&writer));
    kq_gguf_put_text(writer, "tokenizer.ggml.model", from.model);
    if (from.pre) kq_gguf_put_text(writer, "tokenizer.ggml.pre", from.pre);
    put_tokens(writer, &from);
    kq_string merges[MAX_EXTRAS];
    size_t count = 0;
    for (; from.merges[count]; count++) merges[count] = string_of(from.merges[count]);
    if (count) kq_gguf_put_array(writer, "tokenizer.ggml.merges", KQ_GGUF_STRING, merges, count);
    kq_gguf_put_u32(writer, "tokenizer.ggml.bos_token_id", END);
    kq_gguf_put_u32(writer, "tokenizer.ggml.eos_token_id", END);

    const char *path = BUILD_FOLDER "/test_tokenizer.gguf";
    assert_ok(kq_gguf_begin(writer, path));
    assert_ok(kq_gguf_finish(writer, false));
    kq_gguf_writer_free(writer);
    kq_file *file;
    assert_ok(kq_file_open(path, &file));
    const kq_status status = kq_tokenizer_create(file, tokenizer);
    kq_file_close(file);
    unlink(path);
    return status;
}

static void check_ids(recipe from, const char *text, unsigned flags, const kq_token *expected, size_t expected_count) {
    kq_tokenizer *tokenizer;
    kq_token *tokens;
    size_t count;
    assert_ok(create(from, &tokenizer));
    assert_ok(kq_tokenize(tokenizer, text, strlen(text), flags, &tokens, &count));
    assert_int_equal(count, expected_count);
    for (size_t i = 0; i < expected_count; i++) assert_int_equal(tokens[i], expected[i]);
    free(tokens);
    kq_tokenizer_free(tokenizer);
}

#define assert_ids(from, text, flags, ...) \
    check_ids(from, text, flags, (const kq_token[]){__VA_ARGS__}, KQ_COUNT(((const kq_token[]){__VA_ARGS__})))

static void merges_go_by_rank_then_from_the_left(void **state) {
    (void)state;
    assert_ids(byte_level("gpt-2"), "aaaaaaa", 0, AAAA, AA, 'a');
    check_ids(byte_level("gpt-2"), "", 0, NULL, 0);
}

static void each_pre_tokenizer_has_its_own_rules(void **state) {
    (void)state;
    assert_ids(byte_level("gpt-2"), " 1", 0, SPACE_1);
    assert_ids(byte_level("smollm"), " 1", 0, ' ', '1');
    assert_ids(byte_level("llama-bpe"), "1231", 0, DIGITS, '1');
    assert_ids(byte_level("qwen2"), "123", 0, '1', '2', '3');
    assert_ids(byte_level("qwen35"), "x\xcc\x81", 0, X_AND_MARK, 0x81);
    assert_ids(byte_level("qwen2"), "x\xcc\x81", 0, 'x', 0xcc, 0x81);
}

static void only_qwen_composes(void **state) {
    (void)state;
    assert_ids(byte_level("qwen2"), "e\xcc\x81", 0, 0xc3, 0xa9);
    assert_ids(byte_level("qwen35"), "e\xcc\x81", 0, 0xc3, 0xa9);
    assert_ids(byte_level("llama-bpe"), "e\xcc\x81", 0, 'e', 0xcc, 0x81);
    /* The dot below goes before the dot above, and so is the one that composes. */
    assert_ids(byte_level("qwen2"), "d\xcc\x87\xcc\xa3", 0, 0xe1, 0xb8, 0x8d, 0xcc, 0x87);
    /* U+AC00 and U+11A7 stay apart. */
    assert_ids(byte_level("qwen2"), "\xea\xb0\x80\xe1\x86\xa7", 0, 0xea, 0xb0, 0x80, 0xe1, 0x86, 0xa7);
}

static void control_tokens_are_text_unless_asked_for(void **state) {
    (void)state;
    assert_ids(byte_level("qwen2"), "a<end>", 0, 'a', '<', 'e', 'n', 'd', '>');
    assert_ids(byte_level("qwen2"), "a<end>a", KQ_TOKENIZE_PARSE_CONTROL, 'a', END, 'a');
    assert_ids(byte_level("qwen2"), "<<think><think>s<t", 0, '<', THINK, THINKS, '<', 't');
    assert_ids(byte_level("qwen2"), "a", KQ_TOKENIZE_ADD_SPECIAL, 'a');
    assert_ids(byte_level("llama-bpe"), "a", KQ_TOKENIZE_ADD_SPECIAL, END, 'a');
}

static void sentencepiece_merges_by_score_and_falls_back_to_bytes(void **state) {
    (void)state;
    enum { SPACE = 256, A, B, SPACE_A, AB, DOUBLE_A, START };
    assert_ids(sentencepiece(), "ab aaa", 0, SPACE, AB, SPACE_A, DOUBLE_A);
    assert_ids(sentencepiece(), "é▁a", KQ_TOKENIZE_ADD_SPECIAL, START, SPACE, 0xc3, 0xa9, SPACE_A);
    assert_ids(sentencepiece(), "a<s>b", KQ_TOKENIZE_PARSE_CONTROL, SPACE_A, START, SPACE, B);
}

static void tokens_have_kinds(void **state) {
    (void)state;
    kq_tokenizer *tokenizer;
    assert_ok(create(byte_level("qwen2"), &tokenizer));
    for (kq_token token = -1; token <= PAD + 1; token++) {
        size_t size;
        const char *bytes = kq_token_bytes(tokenizer, token, &size);
        assert_int_equal(size == 0, token < 0 || token >= PAD);
        if (token >= 0 && token < 256) assert_true(size == 1 && (uint8_t)*bytes == token);
        assert_int_equal(kq_token_is_control(tokenizer, token), token == END || token == END_OF_TEXT);
        assert_int_equal(kq_token_ends_text(tokenizer, token), token == END || token == END_OF_TEXT);
    }
    assert_int_equal(kq_token_start(tokenizer), -1);
    kq_tokenizer_free(tokenizer);
}

static char *repeated(const char *unit, size_t times, char *text) {
    for (size_t i = 0; i < times; i++) text = stpcpy(text, unit);
    return text;
}

static void check_decodes_to(const kq_tokenizer *tokenizer, const char *text, const char *expected) {
    kq_token *tokens;
    size_t count, size;
    assert_ok(kq_tokenize(tokenizer, text, strlen(text), 0, &tokens, &count));
    for (size_t i = 0; i < count; i++, expected += size) {
        const char *bytes = kq_token_bytes(tokenizer, tokens[i], &size);
        assert_true(strncmp(bytes, expected, size) == 0);
    }
    assert_int_equal(*expected, 0);
    free(tokens);
}

static void long_runs_round_trip(void **state) {
    (void)state;
    static const char *const units[] = {"a", " ", "\n", " \n", "1", "<", "\xcc\x81"};
    static char spaced[4 * LONG_RUN + 2] = " ", ordered[4 * LONG_RUN + 1];
    char *text = spaced + 1;
    const recipe recipes[] = {sentencepiece(), byte_level("smollm"), byte_level("llama-bpe"), byte_level("qwen35")};
    for (size_t i = 0; i < KQ_COUNT(recipes); i++) {
        kq_tokenizer *tokenizer;
        assert_ok(create(recipes[i], &tokenizer));
        for (size_t unit = 0; unit < KQ_COUNT(units); unit++) {
            repeated(units[unit], LONG_RUN, text);
            check_decodes_to(tokenizer, text, recipes[i].pre ? text : spaced);
        }
        if (i + 1 == KQ_COUNT(recipes)) {
            repeated("\xcc\x81\xcc\xa3", LONG_RUN, text);
            repeated("\xcc\x81", LONG_RUN, repeated("\xcc\xa3", LONG_RUN, ordered));
            check_decodes_to(tokenizer, text, ordered);
        }
        kq_tokenizer_free(tokenizer);
    }
}

static void invalid_text_is_refused_with_its_offset(void **state) {
    (void)state;
    static const char *const texts[] = {"ab\xa3",         "ab\xf0\x9f\xa6",     "ab\xc0\x80", "ab\xe0\x9f\xbf",
                                        "ab\xed\xa0\x80", "ab\xf4\x90\x80\x80", "ab\xe9 z"};
    kq_tokenizer *tokenizer;
    kq_token *tokens;
    size_t count;
    assert_ok(create(byte_level("qwen2"), &tokenizer));
    for (size_t i = 0; i < KQ_COUNT(texts); i++)
        assert_fails(kq_tokenize(tokenizer, texts[i], strlen(texts[i]), 0, &tokens, &count), KQ_ERROR_ARGUMENT,
                     "offset 2");
    assert_fails(kq_tokenize(tokenizer, "", (size_t)1 << 30, 0, &tokens, &count), KQ_ERROR_ARGUMENT, "the limit is");
    kq_tokenizer_free(tokenizer);
}

static void bad_vocabularies_are_refused_by_name(void **state) {
    (void)state;
    kq_tokenizer *tokenizer;
    assert_fails(create(byte_level("falcon"), &tokenizer), KQ_ERROR_UNSUPPORTED, "'falcon'");
    assert_fails(create(byte_level(NULL), &tokenizer), KQ_ERROR_FORMAT, "tokenizer.ggml.pre");
    assert_fails(create((recipe){"bert"}, &tokenizer), KQ_ERROR_UNSUPPORTED, "'bert'");
    assert_fails(create((recipe){"gpt2", "qwen2"}, &tokenizer), KQ_ERROR_FORMAT, "tokenizer.ggml.merges");
    assert_fails(create((recipe){"gpt2", "qwen2", .merges = {"aa"}}, &tokenizer), KQ_ERROR_FORMAT, "entry 0");
    assert_fails(create((recipe){"llama", .extras = {{"x", 9}}}, &tokenizer), KQ_ERROR_FORMAT, "unknown type 9");
    assert_fails(create((recipe){"llama", .extras = {{"x", KQ_TOKEN_BYTE}}}, &tokenizer), KQ_ERROR_FORMAT, "token 256");
    assert_fails(create((recipe){"llama", .extras = {{"\xa9", KQ_TOKEN_CONTROL}}}, &tokenizer), KQ_ERROR_FORMAT,
                 "UTF-8");
    char long_token[KQ_MAX_TOKEN_BYTES + 2];
    repeated("x", KQ_MAX_TOKEN_BYTES + 1, long_token);
    assert_fails(create((recipe){"llama", .extras = {{long_token, KQ_TOKEN_NORMAL}}}, &tokenizer), KQ_ERROR_UNSUPPORTED,
                 "the limit is");
    assert_null(tokenizer);
}

static void the_stream_gives_only_whole_characters(void **state) {
    (void)state;
    enum { FINISH = -2 };
#define BAD "\xef\xbf\xbd"
    static const struct {
        kq_token token;
        const char *text;
    } steps[] = {
        {FLAMINGO_START, ""}, {END, ""},          {0xa9, "🦩"},       {FLAMINGO_START, ""}, {FINISH, BAD},
        {0xa3, BAD},          {AA, "aa"},         {FLAMINGO_START, ""}, {AA, BAD "aa"},       {0xed, ""},
        {0xa0, BAD BAD},      {THINK, "<think>"}, {PAD + 1, ""},        {FINISH, ""},
    };
    kq_tokenizer *tokenizer;
    kq_text_stream *stream;
    assert_ok(create(byte_level("qwen2"), &tokenizer));
    assert_ok(kq_text_stream_create(tokenizer, &stream));
    for (size_t i = 0, size; i < KQ_COUNT(steps); i++) {
        const char *text = steps[i].token == FINISH ? kq_text_stream_finish(stream, &size)
                                                    : kq_text_stream_push(stream, steps[i].token, &size);
        assert_string_equal(text, steps[i].text);
        assert_int_equal(size, strlen(text));
    }
    kq_text_stream_free(stream);
    kq_tokenizer_free(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(merges_go_by_rank_then_from_the_left),
        cmocka_unit_test(each_pre_tokenizer_has_its_own_rules),
        cmocka_unit_test(only_qwen_composes),
        cmocka_unit_test(control_tokens_are_text_unless_asked_for),
        cmocka_unit_test(sentencepiece_merges_by_score_and_falls_back_to_bytes),
        cmocka_unit_test(tokens_have_kinds),
        cmocka_unit_test(long_runs_round_trip),
        cmocka_unit_test(invalid_text_is_refused_with_its_offset),
        cmocka_unit_test(bad_vocabularies_are_refused_by_name),
        cmocka_unit_test(the_stream_gives_only_whole_characters),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
