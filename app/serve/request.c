#include "serve/request.h"

#include <ctype.h>
#include <string.h>

#include "chat_template.h"

enum {
    MAX_NESTING = 64,
    MAX_VALUES = 200000,     /* beyond a prompt's token ids */
    DEFAULT_TEXT_LIMIT = 16, /* OpenAI's */
};

/* Before parsing, since a value takes a hundred times the memory of its shortest text. */
static bool check_shape(const buffer *body, int most_values, refusal *why) {
    bool in_string = false;
    int depth = 0, values = 0;
    for (size_t i = 0; i < body->size; i++) {
        const char byte = body->data[i];
        if (byte == '"') in_string = !in_string;
        if (in_string) {
            i += byte == '\\';
            continue;
        }
        const bool opens = byte == '[' || byte == '{';
        depth += opens - (byte == ']' || byte == '}');
        values += opens || byte == ',';
        if (depth > MAX_NESTING) return refuse(why, 400, NULL, "the body nests more than %d deep", MAX_NESTING);
        if (values > most_values) return refuse(why, 400, NULL, "the body has more than %d values", most_values);
    }
    return true;
}

static bool is_escaped_half(const char *at, const char *second_digits) {
    return !strncmp(at, "\\u", 2) && tolower((unsigned char)at[2]) == 'd' && at[3] && strchr(second_digits, at[3]) &&
           isxdigit((unsigned char)at[4]) && isxdigit((unsigned char)at[5]);
}

/* A client in JavaScript that shortens a text can cut a character in two, and then sends that half with every turn. */
static void replace_lone_surrogates(char *at) {
    static const char high[] = "89abAB", low[] = "cdefCDEF", replacement[] = {'\\', 'u', 'f', 'f', 'f', 'd'};
    for (; (at = strchr(at, '\\')) && at[1]; at += 2) {
        if (is_escaped_half(at, high) && is_escaped_half(at + sizeof replacement, low)) at += sizeof replacement;
        else if (is_escaped_half(at, high) || is_escaped_half(at, low)) memcpy(at, replacement, sizeof replacement);
    }
}

/* One at a time, so that Jansson stops at its first failed allocation: it would go on, and drop bytes. */
static size_t next_byte(void *byte, size_t room, void *user) {
    (void)room;
    text *rest = user;
    if (!rest->size || memory_ran_out()) return 0;
    *(char *)byte = *rest->data++;
    rest->size--;
    return 1;
}

static bool parse_body(buffer *body, api_request *request, refusal *why) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    if (!body->size) return refuse(why, 400, NULL, "the body is empty");
    const size_t start = strncmp(body->data, byte_order_mark, 3) ? 0 : 3;
    replace_lone_surrogates(body->data);
    json_error_t error;
    text rest = {body->data + start, body->size - start};
    request->body = json_load_callback(next_byte, &rest, JSON_ALLOW_NUL | JSON_DECODE_ANY, &error);
    if (!request->body)
        return refuse(why, 400, NULL, "the body is not JSON: %s, at byte %d", error.text, error.position);
    return json_is_object(request->body) || refuse(why, 400, NULL, "the body must be a JSON object");
}

static bool is_text(const json_t *value, const char *word) {
    return json_is_string(value) && !strcmp(json_string_value(value), word);
}

static bool set_tools(const api_request *request, json_t *variables, refusal *why) {
    json_t *tools = is_text(parameter_of(request, "tool_choice"), "none") ? NULL : parameter_of(request, "tools");
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (json_is_true(json_object_get(json_object_get(json_array_get(tools, i), "function"), "strict")))
            return refuse(why, 400, "tools", "tools[%zu] is strict, and constrained sampling is not supported", i);
    json_object_set(variables, "tools", tools ? tools : json_null());
    return true;
}

static bool set_effort(const kq_chat *template, json_t *effort, json_t *variables, refusal *why) {
    static const char name[] = "reasoning_effort";
    if (!effort) return true;
    if (!json_is_string(effort)) return refuse(why, 400, name, "%s must be a string", name);
    if (is_text(effort, "none") &&
        (kq_chat_mentions(template, "enable_thinking") || !kq_chat_mentions(template, "think")))
        return !json_object_set(variables, "enable_thinking", json_false());
    if (kq_chat_mentions(template, name)) return !json_object_set(variables, name, effort);
    return refuse(why, 400, name, "this model's chat template has no such %s", name);
}

static bool read_chat(const server *shared, api_request *request, json_t *variables, refusal *why) {
    static const char own[] = "chat_template_kwargs";
    if (!shared->template) return refuse(why, 400, NULL, "%s; /v1/completions needs none", shared->template_failure);
    json_t *given = parameter_of(request, own), *messages = parameter_of(request, "messages");
    if (given && json_object_update(variables, given)) return refuse(why, 400, own, "%s must be an object", own);
    json_object_set(variables, "messages", messages ? messages : json_null());
    if (!set_tools(request, variables, why) ||
        !set_effort(shared->template, parameter_of(request, "reasoning_effort"), variables, why))
        return false;

    const kq_status status = render_conversation(shared->template, variables, &request->prompt);
    if (status != KQ_OK) return refuse_as_library(why, status, NULL);
    request->generation.tokens = request->prompt->tokens;
    request->generation.count = request->prompt->count;
    request->generation.boundaries = request->prompt->boundaries;
    request->generation.boundary_count = request->prompt->boundary_count;
    return true;
}

static bool read_text(const server *shared, api_request *request, refusal *why) {
    const json_t *prompt = parameter_of(request, "prompt");
    if (json_array_size(prompt) == 1 && !json_is_integer(json_array_get(prompt, 0))) prompt = json_array_get(prompt, 0);
    size_t count = json_array_size(prompt);
    if (json_is_string(prompt)) {
        const kq_status status =
            kq_tokenize(shared->tokenizer, json_string_value(prompt), json_string_length(prompt),
                        KQ_TOKENIZE_ADD_SPECIAL | KQ_TOKENIZE_PARSE_CONTROL, &request->tokens, &count);
        if (status != KQ_OK) return refuse_as_library(why, status, "prompt");
    } else {
        request->tokens = allocate(count, sizeof *request->tokens);
        if (!request->tokens) return false;
        for (size_t i = 0; i < count; i++) {
            const json_t *item = json_array_get(prompt, i);
            const json_int_t id = json_is_integer(item) ? json_integer_value(item) : -1;
            if (id < 0 || id >= shared->info->vocabulary)
                return refuse(why, 400, "prompt", "prompt must be one text, or token ids below %d",
                              shared->info->vocabulary);
            request->tokens[i] = (kq_token)id;
        }
    }
    request->generation.tokens = request->tokens;
    request->generation.count = (int)count;
    return true;
}

static bool read_prompt(const server *shared, api_request *request, refusal *why) {
    if (!request->is_chat) return read_text(shared, request, why);
    json_t *variables = json_deep_copy(shared->template_variables);
    const bool valid = read_chat(shared, request, variables, why);
    json_decref(variables);
    return valid;
}

bool request_read(const server *shared, buffer *body, api_request *request, refusal *why) {
    kq_request *generation = &request->generation;
    *generation = shared->defaults;
    generation->sampling.seed = random_seed();
    if (!generation->limit && !request->is_chat) generation->limit = DEFAULT_TEXT_LIMIT;
    if (!check_shape(body, MAX_VALUES + (request->is_chat ? 0 : shared->info->context), why) ||
        !parse_body(body, request, why) || !read_parameters(request, why) || !read_prompt(shared, request, why))
        return false;

    const char *source = request->is_chat ? "messages" : "prompt";
    if (!generation->count) return refuse(why, 400, source, "the prompt is missing or empty");
    if (generation->count <= shared->info->context) return true;
    /* Agents look for this code and these words, and then shorten the conversation. */
    refuse(why, 400, source, "the prompt has %d tokens, and this model's maximum context length is %d tokens",
           generation->count, shared->info->context);
    why->code = "context_length_exceeded";
    return false;
}

void request_free(api_request *request) {
    json_decref(request->body);
    kq_prompt_free(request->prompt);
    free(request->tokens);
    free(request->stops);
}
