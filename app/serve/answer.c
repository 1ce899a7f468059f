#include "serve/answer.h"

#include <inttypes.h>

#include "options.h"
#include "serve/logprobs.h"

enum { MOST_EVENTS_AT_ONCE = 64 };

struct answer {
    server *shared;
    api_request request;
    job *work;
    kq_reply *reply;
    char id[40];
    time_t created;

    job_progress progress;
    int read, written; /* tokens given to the reply, and those whose logprobs went out */
    int call_count, text_offset;
    bool began, over;

    /* Not yet written: */
    buffer content, reasoning;
    json_t *calls;
};

static bool has_its_one_call(const answer *made) { return made->request.one_call && made->call_count; }

static void receive(void *user, const kq_reply_part *part) {
    answer *made = user;
    if (has_its_one_call(made)) return;
    if (part->kind != KQ_REPLY_TOOL_CALL) {
        buffer_append(part->kind == KQ_REPLY_CONTENT ? &made->content : &made->reasoning, part->text, part->size);
        return;
    }
    json_t *call =
        json_pack("{so ss s{ss ss%}}", "id", json_sprintf("call_%08" PRIx64 "%08" PRIx64, random_seed(), random_seed()),
                  "type", "function", "function", "name", part->name, "arguments", part->text, part->size);
    if (made->request.stream) json_object_set_new(call, "index", json_integer(made->call_count));
    if (!made->calls) made->calls = json_array();
    json_array_append_new(made->calls, call);
    made->call_count++;
}

static bool prepare(answer *made, buffer *body, refusal *why) {
    api_request *request = &made->request;
    if (!(made->work = job_create(&made->shared->queue)))
        return refuse(why, 429, NULL, "all slots are busy and the queue is full");
    if (!request_read(made->shared, body, request, why)) return false;
    const kq_reply_options reading = {request->prompt, request->stops, request->stop_count, receive, made};
    const kq_status status = kq_reply_create(made->shared->tokenizer, &reading, &made->reply);
    if (status != KQ_OK) return refuse_as_library(why, status, "stop");
    return job_start(made->work, &request->generation, request->stream || request->stop_count || request->one_call);
}

answer *answer_start(server *shared, bool is_chat, buffer *body, refusal *why) {
    answer *made = allocate(1, sizeof *made);
    if (!made) return NULL;
    *made = (answer){shared, {is_chat}, .created = time(NULL)};
    snprintf(made->id, sizeof made->id, "%scmpl-%08" PRIx64 "%08" PRIx64, is_chat ? "chat" : "", random_seed(),
             random_seed());
    if (prepare(made, body, why)) return made;
    made->over = true;
    answer_free(made);
    return NULL;
}

void answer_free(answer *made) {
    if (!made) return;
    made->shared->counts.values[CLIENTS_LOST] += !made->over;
    job_free(made->work);
    kq_reply_free(made->reply);
    request_free(&made->request);
    free(made->content.data);
    free(made->reasoning.data);
    json_decref(made->calls);
    free(made);
}

bool answer_is_streamed(const answer *made) { return made->request.stream; }
bool answer_is_over(const answer *made) { return made->over; }

/* ---- Writing ---- */

/* A whole message, or a stream's delta. */
static json_t *take_message(answer *made) {
    json_t *message = json_object();
    if (!made->began) json_object_set_new(message, "role", json_string("assistant"));
    if (made->content.size || !made->began)
        json_object_set_new(message, "content",
                            made->content.size || !made->calls ? buffer_take_string(&made->content) : json_null());
    if (made->reasoning.size) json_object_set_new(message, "reasoning_content", buffer_take_string(&made->reasoning));
    if (made->calls) json_object_set_new(message, "tool_calls", made->calls);
    made->calls = NULL;
    made->began = true;
    return message;
}

static bool has_read_all(const answer *made) { return made->progress.end && made->read == made->progress.count; }

/* The token that ends the text is not part of it. */
static int shown_tokens(const answer *made) {
    return made->read - (has_read_all(made) && made->progress.end == KQ_END_TOKEN);
}

static json_t *take_logprobs(answer *made) {
    if (!made->request.generation.logprobs) return NULL;
    const int first = made->written, width = 1 + made->request.generation.top_logprobs;
    made->written = shown_tokens(made);
    return logprobs_json(made->shared->tokenizer, &made->request, made->progress.logprobs + (size_t)first * width,
                         made->written - first, &made->text_offset);
}

static json_t *take_choices(answer *made, const char *finish_reason) {
    const api_request *request = &made->request;
    const char *key = !request->is_chat ? "text" : request->stream ? "delta" : "message";
    json_t *said = request->is_chat ? take_message(made) : buffer_take_string(&made->content);
    return json_pack("[{si so so? ss?}]", "index", 0, key, said, "logprobs", take_logprobs(made), "finish_reason",
                     finish_reason);
}

static json_t *usage_of(const answer *made) {
    const int prompt = made->request.generation.count;
    return json_pack("{si si si s{si}}", "prompt_tokens", prompt, "completion_tokens", made->read, "total_tokens",
                     prompt + made->read, "prompt_tokens_details", "cached_tokens", made->progress.cached);
}

static void write_json(const answer *made, buffer *out, json_t *value) {
    if (made->request.stream) buffer_print(out, "data: ");
    buffer_append_json(out, value);
    buffer_print(out, made->request.stream ? "\n\n" : "\n");
}

static void write_completion(const answer *made, buffer *out, json_t *choices, json_t *usage) {
    const api_request *request = &made->request;
    const char *kind = !request->is_chat ? "text_completion"
                       : request->stream ? "chat.completion.chunk"
                                         : "chat.completion";
    write_json(made, out,
               json_pack("{ss ss sI ss so so*}", "id", made->id, "object", kind, "created", (json_int_t)made->created,
                         "model", made->shared->model_name, "choices", choices, "usage", usage));
}

/* ---- Reading the job ---- */

static bool was_stopped(const answer *made) { return kq_reply_stopped(made->reply) || has_its_one_call(made); }

static unsigned end_with_failure(answer *made, buffer *out, const char *message) {
    refusal why;
    refuse(&why, 500, NULL, "%s", message);
    fprintf(stderr, "keepquant: %s failed: %s\n", made->id, message);
    write_json(made, out, refusal_json(&why));
    made->over = true;
    return why.status;
}

static unsigned end(answer *made, buffer *out) {
    const bool ran_out = !was_stopped(made) && made->progress.end != KQ_END_TOKEN;
    if (ran_out && made->progress.end == KQ_END_FAILURE) return end_with_failure(made, out, made->progress.failure);
    if (kq_reply_finish(made->reply) != KQ_OK) return end_with_failure(made, out, kq_last_error());
    json_t *choices = take_choices(made, ran_out ? "length" : made->call_count ? "tool_calls" : "stop");
    write_completion(made, out, choices, made->request.stream ? NULL : usage_of(made));
    if (made->request.stream && made->request.stream_usage) write_completion(made, out, json_array(), usage_of(made));
    if (made->request.stream) buffer_print(out, "data: [DONE]\n\n");
    made->over = true;
    job_free(made->work); /* after a stop string, without waiting for the client to read this */
    made->work = NULL;
    return 200;
}

unsigned answer_advance(answer *made, buffer *out) {
    const api_request *request = &made->request;
    made->progress = job_wait(made->work, made->read);
    const int last =
        request->stream ? MIN(made->progress.count, made->read + MOST_EVENTS_AT_ONCE) : made->progress.count;
    while (made->read < last && !was_stopped(made) && !memory_ran_out()) {
        const kq_token token = made->progress.tokens[made->read++];
        if (shown_tokens(made) < made->read) break;
        if (kq_reply_push(made->reply, token) != KQ_OK) return end_with_failure(made, out, kq_last_error());
        if (request->stream &&
            (made->content.size || made->reasoning.size || made->calls || request->generation.logprobs))
            write_completion(made, out, take_choices(made, NULL), NULL);
    }
    if (memory_ran_out()) return end_with_failure(made, out, "out of host memory");
    return was_stopped(made) || has_read_all(made) ? end(made, out) : 0;
}
