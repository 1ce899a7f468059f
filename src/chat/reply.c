/* A model's reply as it comes: tokens to text, text up to a stop string, and that into reasoning, content and tool
 * calls. Text is held back only while it may still turn out to be a tag, a stop string or part of a call. */
#include "base/list.h"
#include "chat/chat.h"
#include "text/unicode.h"

enum { MAX_STOPS = 16, MAX_STOP_BYTES = 256 };

typedef KQ_LIST_OF(char) byte_list;

typedef enum {
    OPENING, /* reasoning may begin */
    REASONING,
    REASONING_CALL, /* a call inside reasoning, which counts only if no answer follows */
    ANSWER_OPENING, /* a call without tags may begin */
    BARE_CALL,
    CONTENT,
    CALL,
} place;

struct kq_reply {
    const kq_tokenizer *tokenizer;
    kq_reply_options options;
    const kq_rendered *prompt;
    kq_text_stream *stream;
    byte_list unchecked; /* for stop strings */
    byte_list unsorted;
    size_t searched; /* bytes of `unsorted` where no awaited tag starts */
    size_t opener;   /* in a call: where its opening tag starts */
    place place;
    bool skips_space, stopped, finished;
    kq_status status;
};

static kq_status append(byte_list *list, const char *bytes, size_t size) {
    KQ_TRY(kq_list_reserve(list, size + 1));
    memcpy(list->items + list->count, bytes, size);
    list->count += size;
    return KQ_OK;
}

static void drop_front(byte_list *list, size_t size) { memmove(list->items, list->items + size, list->count -= size); }

/* Where `word` first starts from `start` on, whole or cut off by the end; otherwise the end. */
static size_t find_start(const byte_list *list, size_t start, const char *word, bool *is_whole) {
    const size_t size = strlen(word);
    const char *found = memmem(list->items + start, list->count - start, word, size);
    if ((*is_whole = found)) return (size_t)(found - list->items);
    size_t at = KQ_MAX(start, list->count - KQ_MIN(list->count, size));
    while (at < list->count && memcmp(list->items + at, word, list->count - at) != 0) at++;
    return at;
}

/* ---- Sorting. Each step returns whether it changed the place. ---- */

static bool is_blank(char byte) { return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r'; }

static size_t blanks_from(const kq_reply *reply, size_t at) {
    while (at < reply->unsorted.count && is_blank(reply->unsorted.items[at])) at++;
    return at;
}

static size_t blanks_before(const kq_reply *reply, size_t at) {
    while (at && is_blank(reply->unsorted.items[at - 1])) at--;
    return at;
}

static void consume(kq_reply *reply, size_t size) {
    drop_front(&reply->unsorted, size);
    reply->searched = 0;
}

static void hand_over(kq_reply *reply, kq_reply_part part, size_t size) {
    const size_t start = reply->skips_space ? KQ_MIN(blanks_from(reply, 0), size) : 0;
    part.text = reply->unsorted.items + start;
    part.size = size - start;
    if (part.size) {
        reply->options.receive(reply->options.user, &part);
        reply->skips_space = false;
    }
    consume(reply, size);
}

static bool move_to(kq_reply *reply, place next) {
    reply->place = next;
    return true;
}

/* Past a tag or a call, white space only sets the parts apart. */
static bool move_past(kq_reply *reply, size_t end, place next) {
    consume(reply, end);
    reply->skips_space = true;
    return move_to(reply, next);
}

static bool has_tagged_calls(const kq_reply *reply) {
    return reply->prompt && (reply->prompt->form == KQ_CALLS_XML || reply->prompt->form == KQ_CALLS_JSON);
}

static bool sort_opening(kq_reply *reply) {
    bool is_whole;
    const size_t start = blanks_from(reply, 0);
    if (find_start(&reply->unsorted, start, KQ_THINK_OPEN, &is_whole) != start) return move_to(reply, ANSWER_OPENING);
    if (is_whole) return move_past(reply, start + strlen(KQ_THINK_OPEN), REASONING);
    return reply->finished && move_to(reply, CONTENT);
}

static bool has_call_end_before(const kq_reply *reply, size_t end) {
    const size_t size = strlen(KQ_CALL_CLOSE);
    return end >= size && !memcmp(reply->unsorted.items + end - size, KQ_CALL_CLOSE, size);
}

static bool sort_reasoning(kq_reply *reply) {
    const kq_reply_part reasoning = {KQ_REPLY_REASONING};
    bool closes, calls = false;
    const size_t close = find_start(&reply->unsorted, reply->searched, KQ_THINK_CLOSE, &closes);
    if (closes) {
        const size_t end = blanks_before(reply, close), after = close + strlen(KQ_THINK_CLOSE);
        if (reply->place != REASONING_CALL || !has_call_end_before(reply, end) ||
            blanks_from(reply, after) < reply->unsorted.count) {
            hand_over(reply, reasoning, end);
            return move_past(reply, after - end, ANSWER_OPENING);
        }
        reply->unsorted.count = reply->finished ? end : after;
    }
    if (reply->place == REASONING_CALL) {
        reply->searched = close;
        return reply->finished && move_past(reply, 0, CONTENT);
    }
    const size_t call = has_tagged_calls(reply) ? find_start(&reply->unsorted, 0, KQ_CALL_OPEN, &calls) : close;
    const size_t end = reply->finished && !calls ? reply->unsorted.count : KQ_MIN(close, call);
    hand_over(reply, reasoning, blanks_before(reply, end));
    return calls && move_to(reply, REASONING_CALL);
}

static bool sort_answer_opening(kq_reply *reply) {
    if (reply->prompt->form != KQ_CALLS_BARE) return move_to(reply, CONTENT);
    const size_t start = blanks_from(reply, 0);
    if (start == reply->unsorted.count) return reply->finished && move_to(reply, CONTENT);
    return move_to(reply, reply->unsorted.items[start] == '{' ? BARE_CALL : CONTENT);
}

static bool sort_content(kq_reply *reply) {
    bool calls = false;
    size_t end = reply->unsorted.count;
    if (has_tagged_calls(reply)) {
        const size_t call = find_start(&reply->unsorted, 0, KQ_CALL_OPEN, &calls);
        if (calls || !reply->finished) end = blanks_before(reply, call);
        reply->opener = call - end;
    }
    hand_over(reply, (kq_reply_part){KQ_REPLY_CONTENT}, end);
    return calls && move_to(reply, CALL);
}

typedef struct {
    kq_reply *reply;
    kq_marked text;
    kq_tool_call call;
} call_reading;

static void read_call(kq_sandbox *box, void *job) {
    call_reading *work = job;
    const kq_tool_call call = kq_read_tool_call(box, work->reply->prompt, work->text);
    if (call.state == KQ_CALL_WHOLE) {
        const char *name = memcpy(kq_sandbox_allocate(box, call.name.size + 1), call.name.data, call.name.size);
        const kq_reply_part part = {KQ_REPLY_TOOL_CALL, call.arguments.data, call.arguments.size, name};
        work->reply->options.receive(work->reply->options.user, &part);
    }
    work->call = call;
}

/* Hands the call over if it is whole, and returns its state. One past the limits of a sandbox is malformed. */
static int try_call(kq_reply *reply, size_t start, size_t end) {
    call_reading work = {reply, {reply->unsorted.items + start, NULL, end - start}};
    kq_sandbox box = {0};
    if (kq_sandbox_protect(&box, read_call, &work) == KQ_ERROR_MEMORY) reply->status = KQ_ERROR_MEMORY;
    kq_sandbox_free(&box);
    return work.call.state;
}

static bool sort_bare_call(kq_reply *reply) {
    if (!reply->finished) return false;
    const size_t end = reply->unsorted.count;
    return try_call(reply, 0, end) == KQ_CALL_WHOLE ? move_past(reply, end, CONTENT) : move_to(reply, CONTENT);
}

/* An argument may hold the closing tag, so a call that is unfinished at one waits for the next. */
static bool sort_call(kq_reply *reply) {
    const size_t start = reply->opener + strlen(KQ_CALL_OPEN);
    for (bool closes = true; closes;) {
        const size_t close = find_start(&reply->unsorted, KQ_MAX(start, reply->searched), KQ_CALL_CLOSE, &closes);
        reply->searched = close + closes;
        if (!closes && !reply->finished) return false;
        const int state = try_call(reply, start, close);
        if (state == KQ_CALL_WHOLE)
            return move_past(reply, closes ? close + strlen(KQ_CALL_CLOSE) : reply->unsorted.count, CONTENT);
        if (state == KQ_CALL_MALFORMED) break;
    }
    hand_over(reply, (kq_reply_part){KQ_REPLY_CONTENT}, start);
    return move_to(reply, CONTENT);
}

static kq_status sort(kq_reply *reply, const char *bytes, size_t size) {
    static bool (*const steps[])(kq_reply *) = {
        [OPENING] = sort_opening,
        [REASONING] = sort_reasoning,
        [REASONING_CALL] = sort_reasoning,
        [ANSWER_OPENING] = sort_answer_opening,
        [BARE_CALL] = sort_bare_call,
        [CONTENT] = sort_content,
        [CALL] = sort_call,
    };
    KQ_TRY(append(&reply->unsorted, bytes, size));
    while (steps[reply->place](reply)) {
    }
    return reply->status;
}

/* ---- Stop strings, and the interface ---- */

static kq_status push_text(kq_reply *reply, const char *bytes, size_t size) {
    KQ_TRY(append(&reply->unchecked, bytes, size));
    size_t safe = reply->unchecked.count, stop = safe;
    for (int i = 0; i < reply->options.stop_count; i++) {
        bool is_whole;
        const size_t at = find_start(&reply->unchecked, 0, reply->options.stops[i], &is_whole);
        safe = KQ_MIN(safe, at);
        if (is_whole) stop = KQ_MIN(stop, at);
    }
    reply->stopped = stop < reply->unchecked.count;
    reply->finished |= reply->stopped;
    if (reply->finished) safe = stop;
    KQ_TRY(sort(reply, reply->unchecked.items, safe));
    drop_front(&reply->unchecked, safe);
    return KQ_OK;
}

static bool is_tag(kq_marked text) {
    return kq_marked_is(text, KQ_THINK_OPEN) || kq_marked_is(text, KQ_THINK_CLOSE) ||
           kq_marked_is(text, KQ_CALL_OPEN) || kq_marked_is(text, KQ_CALL_CLOSE);
}

kq_status kq_reply_push(kq_reply *reply, kq_token token) {
    if (reply->finished) return KQ_OK;
    kq_marked text = {0};
    text.data = kq_token_bytes(reply->tokenizer, token, &text.size);
    /* Some files make the tags control tokens, which would give no text. */
    if (!kq_token_is_control(reply->tokenizer, token) || !is_tag(text))
        text.data = kq_text_stream_push(reply->stream, token, &text.size);
    return push_text(reply, text.data, text.size);
}

kq_status kq_reply_finish(kq_reply *reply) {
    if (reply->finished) return KQ_OK;
    reply->finished = true;
    size_t size;
    const char *bytes = kq_text_stream_finish(reply->stream, &size);
    return push_text(reply, bytes, size);
}

bool kq_reply_stopped(const kq_reply *reply) { return reply->stopped; }

kq_status kq_reply_create(const kq_tokenizer *tokenizer, const kq_reply_options *options, kq_reply **reply) {
    *reply = NULL;
    if (options->stop_count > MAX_STOPS) return kq_fail(KQ_ERROR_ARGUMENT, "at most %d stop strings fit", MAX_STOPS);
    for (int i = 0; i < options->stop_count; i++) {
        const kq_string stop = {options->stops[i], strlen(options->stops[i])};
        if (!stop.size || stop.size > MAX_STOP_BYTES || kq_utf8_check(stop) != KQ_OK)
            return kq_fail(KQ_ERROR_ARGUMENT, "a stop string must be 1 to %d bytes of UTF-8", MAX_STOP_BYTES);
    }
    kq_reply *made = calloc(1, sizeof *made);
    if (!made) return kq_out_of_memory();
    const kq_rendered *prompt = (const kq_rendered *)options->prompt;
    *made = (kq_reply){tokenizer, *options, prompt, .place = CONTENT};
    if (prompt) made->place = prompt->opens_reasoning ? REASONING : prompt->may_reason ? OPENING : ANSWER_OPENING;
    made->skips_space = made->place == REASONING;
    const kq_status status = kq_text_stream_create(tokenizer, &made->stream);
    if (status == KQ_OK) *reply = made;
    else free(made);
    return status;
}

void kq_reply_free(kq_reply *reply) {
    if (!reply) return;
    kq_text_stream_free(reply->stream);
    free(reply->unchecked.items);
    free(reply->unsorted.items);
    free(reply);
}
