/* A vocabulary is refused, or gives ids that spell the text again, and any ids stream as UTF-8.
 * The input is a byte of options, lines that add to the 256 tokens of the bytes, a tab, and the text. A line is "m" and
 * a merge, or a token's kind as a digit and its spelling. */
#include <unistd.h>
#include <utf8proc.h>

#include "fuzz/fuzz.h"
#include "text/vocabulary.h"

enum { SPLITTER = 7, ADD_SPECIAL = 8, PARSE_CONTROL = 16, NO_BYTES = 32, MAX_LINES = 64 };

/* NULL is SentencePiece. */
static const char *const splitters[SPLITTER + 1] = {"qwen35", "qwen2", "llama-bpe", "smollm", "gpt-2"};

static void put_vocabulary(kq_gguf_writer *writer, int mode, kq_string lines) {
    kq_string tokens[256 + MAX_LINES], merges[MAX_LINES];
    int8_t kinds[256 + MAX_LINES];
    float scores[256 + MAX_LINES] = {0};
    static char escaped[256][8];
    size_t count = 0, merge_count = 0;
    const char *splitter = splitters[mode & SPLITTER];
    const kq_gguf_value *spellings = kq_gguf_find(tiny_file(), "tokenizer.ggml.tokens");
    for (; count < 256 && !(mode & NO_BYTES); count++) {
        if (!*escaped[count]) sprintf(escaped[count], "<0x%02X>", (uint8_t)count);
        tokens[count] = (kq_string){escaped[count], 6};
        require(!splitter || kq_gguf_string(spellings, count, &tokens[count]) == KQ_OK);
        kinds[count] = splitter ? KQ_TOKEN_NORMAL : KQ_TOKEN_BYTE;
    }
    for (int i = 0; i < MAX_LINES && lines.size; i++) {
        const kq_string line = cut(&lines, '\n');
        if (!line.size) continue;
        *(*line.data == 'm' ? &merges[merge_count++] : &tokens[count]) = (kq_string){line.data + 1, line.size - 1};
        if (*line.data == 'm') continue;
        scores[count] = (float)(i % 5 - 3);
        kinds[count++] = (int8_t)(*line.data & 7);
    }
    kq_gguf_put_text(writer, "tokenizer.ggml.model", splitter ? "gpt2" : "llama");
    if (splitter) kq_gguf_put_text(writer, "tokenizer.ggml.pre", splitter);
    kq_gguf_put_array(writer, "tokenizer.ggml.tokens", KQ_GGUF_STRING, tokens, count);
    kq_gguf_put_array(writer, "tokenizer.ggml.token_type", KQ_GGUF_I8, kinds, count);
    kq_gguf_put_array(writer, "tokenizer.ggml.scores", KQ_GGUF_F32, scores, count);
    kq_gguf_put_array(writer, "tokenizer.ggml.merges", KQ_GGUF_STRING, merges, merge_count);
    kq_gguf_put_u32(writer, "tokenizer.ggml.eos_token_id", 256);
}

static bool create(int mode, kq_string lines, kq_tokenizer **tokenizer) {
    kq_gguf_writer *writer;
    kq_file *file;
    require(kq_gguf_writer_create(&writer) == KQ_OK);
    put_vocabulary(writer, mode, lines);
    require(!kq_gguf_begin(writer, scratch_path()) && !kq_gguf_finish(writer, false));
    kq_gguf_writer_free(writer);
    require(kq_file_open(scratch_path(), &file) == KQ_OK && !unlink(scratch_path()));
    const bool created = accepted(kq_tokenizer_create(file, tokenizer));
    kq_file_close(file);
    return created;
}

/* The caller frees it. */
static kq_string composed(kq_string text) {
    uint8_t *bytes;
    const ssize_t size =
        utf8proc_map((const uint8_t *)text.data, (ssize_t)text.size, &bytes, UTF8PROC_STABLE | UTF8PROC_COMPOSE);
    require(size >= 0);
    return (kq_string){(char *)bytes, (size_t)size};
}

/* Qwen composes only what lies between added tokens, so its spelling is compared after composing both sides. */
static void check_spelling(const kq_tokenizer *tokenizer, const kq_token *tokens, size_t count, kq_string text,
                           bool composes) {
    kq_string spelled;
    FILE *out = open_memstream((char **)&spelled.data, &spelled.size);
    for (size_t i = 0, size; i < count; i++) {
        const char *bytes = kq_token_bytes(tokenizer, tokens[i], &size);
        require(fwrite(bytes, size, 1, out) == 1);
    }
    require(!fclose(out));
    const kq_string left = composes ? composed(spelled) : spelled, right = composes ? composed(text) : text;
    require(left.size == right.size && !memcmp(left.data, right.data, left.size));
    if (composes) free((void *)left.data), free((void *)right.data);
    free((void *)spelled.data);
}

/* The text's bytes serve as ids. Those below a space stand for the added tokens, and for ids past the end. */
static void check_stream(const kq_tokenizer *tokenizer, kq_string ids) {
    kq_text_stream *stream;
    require(kq_text_stream_create(tokenizer, &stream) == KQ_OK);
    for (size_t i = 0, size; i <= ids.size; i++) {
        const kq_token id = i < ids.size ? (uint8_t)ids.data[i] : 0;
        const char *piece = i < ids.size ? kq_text_stream_push(stream, id < ' ' ? 256 + id : id, &size)
                                         : kq_text_stream_finish(stream, &size);
        require(is_utf8(piece, size) && !piece[size]);
    }
    kq_text_stream_free(stream);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!size) return 0;
    const int mode = data[0];
    kq_string text = {(const char *)data + 1, size - 1};
    kq_tokenizer *tokenizer;
    if (!create(mode, cut(&text, '\t'), &tokenizer)) return 0;
    check_stream(tokenizer, text);

    kq_token *tokens;
    size_t count;
    const unsigned flags =
        (mode & ADD_SPECIAL ? KQ_TOKENIZE_ADD_SPECIAL : 0) | (mode & PARSE_CONTROL ? KQ_TOKENIZE_PARSE_CONTROL : 0);
    const bool valid = accepted(kq_tokenize(tokenizer, text.data, text.size, flags, &tokens, &count));
    require(valid == is_utf8(text.data, text.size));
    const char *splitter = splitters[mode & SPLITTER];
    if (valid && splitter && !(mode & (NO_BYTES | ADD_SPECIAL)))
        check_spelling(tokenizer, tokens, count, text, strstr(splitter, "qwen"));
    for (size_t i = 0; splitter && !flags && i < count; i++) require(!kq_token_is_control(tokenizer, tokens[i]));
    accepted_inputs += valid;
    free(tokens);
    kq_tokenizer_free(tokenizer);
    return 0;
}

#define TEXT "aaaab a 1234 It's<|im_end|><think>s \r\n\n  cafe\u0301 a\u0323\u0307 \u1112\u1161\u11ab \U0001F9A9\u00a0!"

void give_seeds(seed_taker *take) {
    for (int mode = 0; splitters[mode]; mode++)
        give_text(take, mode | (mode % 2 ? PARSE_CONTROL : 0),
                  "3<|im_end|>\n4<think>\n4<think>s\n1aa\n1aaaa\n1Ġa\n1123\n5[PAD]\nma a\nmaa aa\nmĠ a\t" TEXT);
    static const char pieces[] = "3<s>\n2<unk>\n4<think>\n1▁\n1a\n1b\n1▁a\n1ab\n1aa\n6<0x0A>\t" TEXT;
    give_text(take, SPLITTER | ADD_SPECIAL, pieces);
    give_text(take, SPLITTER | NO_BYTES | PARSE_CONTROL, pieces);
}
