/* One table of every parameter that the two completion routes take. */
#include <limits.h>
#include <math.h>
#include <string.h>

#include "serve/request.h"

enum { CHAT_ROUTE = 1, TEXT_ROUTE = 2, BOTH = 3 };

typedef struct parameter {
    unsigned routes;
    const char *name;
    /* NULL for one that is read with the prompt, or that asks nothing of the answer. */
    bool (*read)(const struct parameter *row, json_t *value, api_request *request, refusal *why);
    size_t offset;
    double least, most;
    const char *allowed; /* for read_only: a JSON array */
} parameter;

#define IN(field) offsetof(api_request, field)
#define FIELD(type) (*(type *)((char *)request + row->offset))
#define REFUSE(format, ...) refuse(why, 400, row->name, "%s " format, row->name, ##__VA_ARGS__)

static bool read_switch(const parameter *row, json_t *value, api_request *request, refusal *why) {
    FIELD(bool) = json_is_true(value);
    return json_is_boolean(value) || REFUSE("must be true or false");
}

static bool is_in_range(const parameter *row, const json_t *value) {
    return json_is_number(value) && json_number_value(value) >= row->least && json_number_value(value) <= row->most;
}

static bool read_real(const parameter *row, json_t *value, api_request *request, refusal *why) {
    if (!is_in_range(row, value)) return REFUSE("must be a number from %g to %g", row->least, row->most);
    FIELD(float) = (float)json_number_value(value);
    return true;
}

/* Some clients write 5 as 5.0, and "no limit" as -1. */
static bool read_count(const parameter *row, json_t *value, api_request *request, refusal *why) {
    const double number = json_number_value(value);
    if (!is_in_range(row, value) || number != floor(number))
        return REFUSE("must be a whole number from %.0f to %.0f", row->least, row->most);
    FIELD(int) = (int)number;
    return true;
}

/* Clients turn it off with 0 or with -1. */
static bool read_top_k(const parameter *row, json_t *value, api_request *request, refusal *why) {
    const bool valid = read_count(row, value, request, why);
    FIELD(int) = MAX(FIELD(int), 0);
    return valid;
}

static bool read_limit(const parameter *row, json_t *value, api_request *request, refusal *why) {
    FIELD(int) = 0;
    return json_integer_value(value) == -1 || read_count(row, value, request, why);
}

static bool read_seed(const parameter *row, json_t *value, api_request *request, refusal *why) {
    if (json_integer_value(value) != -1) request->generation.sampling.seed = (uint64_t)json_integer_value(value);
    return json_is_integer(value) || REFUSE("must be a whole number");
}

static bool read_text_logprobs(const parameter *row, json_t *value, api_request *request, refusal *why) {
    request->generation.logprobs = true;
    return read_count(row, value, request, why);
}

static bool read_parallel_calls(const parameter *row, json_t *value, api_request *request, refusal *why) {
    const bool valid = read_switch(row, value, request, why);
    request->one_call = json_is_false(value);
    return valid;
}

static bool read_stops(const parameter *row, json_t *value, api_request *request, refusal *why) {
    const size_t count = json_is_array(value) ? json_array_size(value) : 1;
    request->stops = allocate(count, sizeof *request->stops);
    if (!request->stops) return false;
    for (size_t i = 0; i < count; i++) {
        const json_t *stop = json_is_array(value) ? json_array_get(value, i) : value;
        if (!json_is_string(stop) || strlen(json_string_value(stop)) != json_string_length(stop))
            return REFUSE("must be a string or a list of strings, without NUL");
        request->stops[request->stop_count++] = json_string_value(stop);
    }
    return true;
}

static bool read_stream_options(const parameter *row, json_t *value, api_request *request, refusal *why) {
    const json_t *usage = json_object_get(value, "include_usage");
    const json_t *padding = json_object_get(value, "include_obfuscation");
    const size_t known = json_is_boolean(usage) + json_is_null(usage) + json_is_false(padding) + json_is_null(padding);
    request->stream_usage = json_is_true(usage);
    return (json_is_object(value) && json_object_size(value) == known) || REFUSE("takes only include_usage");
}

/* For a feature that is missing: only the values that ask for none of it pass. */
static bool read_only(const parameter *row, json_t *value, api_request *request, refusal *why) {
    (void)request;
    json_t *allowed = json_loads(row->allowed, 0, NULL);
    bool found = false;
    for (size_t i = 0; i < json_array_size(allowed); i++) found |= json_equal(json_array_get(allowed, i), value);
    json_decref(allowed);
    return found || REFUSE("is supported only as one of %s", row->allowed);
}

#define SAMPLING(field) IN(generation.sampling.field)
#define ONLY(...) read_only, .allowed = "[" #__VA_ARGS__ "]"

/* clang-format off */
static const parameter table[] = {
    {CHAT_ROUTE, "messages"}, {CHAT_ROUTE, "tools"}, {CHAT_ROUTE, "reasoning_effort"},
    {CHAT_ROUTE, "chat_template_kwargs"}, {TEXT_ROUTE, "prompt"},
    {BOTH, "model"}, {BOTH, "user"}, {BOTH, "metadata"}, {BOTH, "safety_identifier"}, {BOTH, "prompt_cache_key"},

    {BOTH, "max_tokens", read_limit, IN(generation.limit), 1, INT_MAX},
    {CHAT_ROUTE, "max_completion_tokens", read_limit, IN(generation.limit), 1, INT_MAX},
    {BOTH, "ignore_eos", read_switch, IN(generation.ignore_end)},
    {BOTH, "stop", read_stops},
    {BOTH, "stream", read_switch, IN(stream)},
    {BOTH, "stream_options", read_stream_options},
    {CHAT_ROUTE, "logprobs", read_switch, IN(generation.logprobs)},
    {CHAT_ROUTE, "top_logprobs", read_count, IN(generation.top_logprobs), 0, KQ_MAX_TOP_LOGPROBS},
    {TEXT_ROUTE, "logprobs", read_text_logprobs, IN(generation.top_logprobs), 0, KQ_MAX_TOP_LOGPROBS},
    {CHAT_ROUTE, "parallel_tool_calls", read_parallel_calls, IN(one_call)},

    {BOTH, "seed", read_seed},
    {BOTH, "temperature", read_real, SAMPLING(temperature), 0, 1000},
    {BOTH, "top_k", read_top_k, SAMPLING(top_k), -1, INT_MAX},
    {BOTH, "top_p", read_real, SAMPLING(top_p), 0, 1},
    {BOTH, "min_p", read_real, SAMPLING(min_p), 0, 1},
    {BOTH, "presence_penalty", read_real, SAMPLING(presence_penalty), -1000, 1000},
    {BOTH, "frequency_penalty", read_real, SAMPLING(frequency_penalty), -1000, 1000},
    {BOTH, "repeat_penalty", read_real, SAMPLING(repeat_penalty), 0.001, 1000},
    {BOTH, "repetition_penalty", read_real, SAMPLING(repeat_penalty), 0.001, 1000},
    {BOTH, "repeat_last_n", read_count, SAMPLING(penalty_window), -1, INT_MAX},

    {BOTH, "n", ONLY(1)},
    {BOTH, "logit_bias", ONLY({})},
    {BOTH, "cache_prompt", ONLY(true)},
    {CHAT_ROUTE, "tool_choice", ONLY("auto", "none")},
    {CHAT_ROUTE, "response_format", ONLY({"type": "text"})},
    {CHAT_ROUTE, "modalities", ONLY(["text"])},
    {CHAT_ROUTE, "store", ONLY(false)},
    {CHAT_ROUTE, "service_tier", ONLY("auto", "default")},
    {TEXT_ROUTE, "best_of", ONLY(1)},
    {TEXT_ROUTE, "echo", ONLY(false)},
    {TEXT_ROUTE, "suffix", ONLY("")},
};
/* clang-format on */

json_t *parameter_of(const api_request *request, const char *name) {
    json_t *value = json_object_get(request->body, name);
    return json_is_null(value) ? NULL : value;
}

static bool is_known(const char *name, unsigned route) {
    for (const parameter *row = table; row < table + COUNT(table); row++)
        if (row->routes & route && !strcmp(row->name, name)) return true;
    return false;
}

bool read_parameters(api_request *request, refusal *why) {
    const unsigned route = request->is_chat ? CHAT_ROUTE : TEXT_ROUTE;
    const char *name;
    json_t *value;
    json_object_foreach(request->body, name, value) {
        if (json_is_null(value) || is_known(name, route)) continue;
        if (!is_known(name, BOTH)) return refuse(why, 400, name, "the parameter '%.60s' is not supported", name);
        return refuse(why, 400, name, "the parameter '%s' is supported only at /v1/%scompletions", name,
                      request->is_chat ? "" : "chat/");
    }
    for (const parameter *row = table; row < table + COUNT(table); row++) {
        value = row->routes & route && row->read ? parameter_of(request, row->name) : NULL;
        if (value && !row->read(row, value, request, why)) return false;
    }
    if (request->generation.top_logprobs && !request->generation.logprobs)
        return refuse(why, 400, "top_logprobs", "top_logprobs needs logprobs to be true");
    return true;
}
