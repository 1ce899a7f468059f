/* Tokens to valid UTF-8, as they come. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "text/unicode.h"
#include "text/vocabulary.h"

#define REPLACEMENT "\xef\xbf\xbd"

enum { REPLACEMENT_BYTES = sizeof REPLACEMENT - 1, MAX_PENDING = 3 + KQ_MAX_TOKEN_BYTES };

struct kq_text_stream {
    const kq_tokenizer *tokenizer;
    size_t pending_size;
    char pending[MAX_PENDING]; /* an unfinished character, then the new token */
    char text[MAX_PENDING * REPLACEMENT_BYTES + 1];
};

kq_status kq_text_stream_create(const kq_tokenizer *tokenizer, kq_text_stream **stream) {
    *stream = calloc(1, sizeof **stream);
    if (!*stream) return kq_out_of_memory();
    (*stream)->tokenizer = tokenizer;
    return KQ_OK;
}

static const char *drain(kq_text_stream *stream, bool more_may_come, size_t *size) {
    size_t at = 0, written = 0;
    for (size_t length; at < stream->pending_size; at += length) {
        const kq_utf8_kind kind = kq_utf8_measure(stream->pending + at, stream->pending_size - at, &length);
        if (kind == KQ_UTF8_UNFINISHED && more_may_come) break;
        const kq_string character = kind == KQ_UTF8_VALID ? (kq_string){stream->pending + at, length}
                                                          : (kq_string){REPLACEMENT, REPLACEMENT_BYTES};
        memcpy(stream->text + written, character.data, character.size);
        written += character.size;
    }
    stream->pending_size -= at;
    memmove(stream->pending, stream->pending + at, stream->pending_size);
    stream->text[written] = 0;
    if (size) *size = written;
    return stream->text;
}

const char *kq_text_stream_push(kq_text_stream *stream, kq_token token, size_t *size) {
    if (!kq_token_is_control(stream->tokenizer, token)) {
        size_t length;
        const char *bytes = kq_token_bytes(stream->tokenizer, token, &length);
        memcpy(stream->pending + stream->pending_size, bytes, length);
        stream->pending_size += length;
    }
    return drain(stream, true, size);
}

const char *kq_text_stream_finish(kq_text_stream *stream, size_t *size) { return drain(stream, false, size); }

void kq_text_stream_free(kq_text_stream *stream) { free(stream); }
