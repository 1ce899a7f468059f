/* OpenAI's messages and tools, as chat templates expect them. */
#include "chat/chat.h"
#include "chat/jinja/builtin.h"
#include "chat/jinja/json.h"

static bool is_word(kq_value value, const char *word) {
    return value.kind == KQ_STRING && kq_marked_is(value.text, word);
}

/* One of the template's own words, since some templates spell a control token with the role. */
static kq_value read_role(kq_run *run, kq_value role, size_t index) {
    static const char *const roles[] = {"system", "user", "assistant", "tool"};
    if (is_word(role, "developer")) return kq_word("system");
    for (size_t i = 0; i < KQ_COUNT(roles); i++)
        if (is_word(role, roles[i])) return kq_word(roles[i]);
    kq_run_raise(run, "messages[%zu].role must be system, developer, user, assistant or tool", index);
}

static kq_value read_content(kq_run *run, kq_value content, size_t index) {
    if (content.kind == KQ_STRING) return content;
    if (content.kind != KQ_LIST) kq_run_raise(run, "messages[%zu].content must be a string or a list of parts", index);
    kq_values texts = {0};
    for (size_t i = 0; i < content.values->count; i++) {
        const kq_value part = content.values->items[i], text = kq_field(run, part, "text");
        if (!is_word(kq_field(run, part, "type"), "text") || text.kind != KQ_STRING)
            kq_run_fail(run, KQ_ERROR_UNSUPPORTED, "messages[%zu].content[%zu] is not text, and only text is supported",
                        index, i);
        kq_values_push(run, &texts, text);
    }
    return kq_text(kq_join(run, &texts, kq_marked_of("\n")));
}

/* The API carries arguments as a string, and templates take a dict. */
static void read_calls(kq_run *run, kq_value calls, size_t index) {
    if (calls.kind != KQ_LIST) kq_run_raise(run, "messages[%zu].tool_calls must be a list", index);
    for (size_t i = 0; i < calls.values->count; i++) {
        const kq_value function = kq_field(run, calls.values->items[i], "function");
        kq_value arguments = kq_field(run, function, "arguments");
        if (!kq_value_true(arguments)) arguments = kq_collection(run, KQ_DICT, KQ_PLAIN);
        if (arguments.kind == KQ_STRING) arguments = kq_value_parse_json(run, arguments.text, NULL);
        if (kq_field(run, function, "name").kind != KQ_STRING || arguments.kind != KQ_DICT)
            kq_run_raise(run, "messages[%zu].tool_calls[%zu].function needs a name, and a JSON object as its arguments",
                         index, i);
        kq_values_set(run, function.values, kq_word("arguments"), arguments);
    }
}

/* Clients send back what they got, with nulls and empty lists that a template would take for values. */
static void drop_empty_fields(kq_values *fields) {
    size_t kept = 0;
    for (size_t i = 0; i < fields->count; i += 2) {
        const kq_value value = fields->items[i + 1];
        if (value.kind == KQ_NONE || (value.kind == KQ_LIST && !value.values->count)) continue;
        fields->items[kept++] = fields->items[i];
        fields->items[kept++] = value;
    }
    fields->count = kept;
}

static void read_message(kq_run *run, kq_value message, size_t index) {
    if (message.kind != KQ_DICT) kq_run_raise(run, "messages[%zu] must be an object", index);
    drop_empty_fields(message.values);
    const kq_value role = read_role(run, kq_field(run, message, "role"), index);
    const kq_value content = kq_field(run, message, "content"), calls = kq_field(run, message, "tool_calls");
    const kq_value reasoning = kq_field(run, message, "reasoning");
    const bool is_silent = content.kind == KQ_ABSENT && is_word(role, "assistant");
    kq_values_set(run, message.values, kq_word("role"), role);
    kq_values_set(run, message.values, kq_word("content"), is_silent ? kq_word("") : read_content(run, content, index));
    if (reasoning.kind == KQ_STRING && kq_field(run, message, "reasoning_content").kind == KQ_ABSENT)
        kq_values_set(run, message.values, kq_word("reasoning_content"), reasoning);
    if (calls.kind != KQ_ABSENT) read_calls(run, calls, index);
}

static void check_tools(kq_run *run, kq_value tools) {
    if (tools.kind != KQ_LIST) kq_run_raise(run, "tools must be a list");
    for (size_t i = 0; i < tools.values->count; i++) {
        const kq_value function = kq_field(run, tools.values->items[i], "function");
        if (kq_field(run, function, "name").kind != KQ_STRING)
            kq_run_raise(run, "tools[%zu] must be a function with a name", i);
    }
}

kq_value kq_read_conversation(kq_run *run, kq_marked json) {
    json_error_t error;
    const kq_value variables = kq_value_parse_json(run, json, &error);
    if (variables.kind == KQ_ABSENT) kq_run_raise(run, "the conversation is not JSON: %s", error.text);
    const kq_value messages = kq_field(run, variables, "messages"), tools = kq_field(run, variables, "tools");
    if (messages.kind != KQ_LIST || !messages.values->count)
        kq_run_raise(run, "messages must be a list of at least one message");
    for (size_t i = 0; i < messages.values->count; i++) read_message(run, messages.values->items[i], i);
    if (kq_value_true(tools)) check_tools(run, tools);
    else kq_values_set(run, variables.values, kq_word("tools"), (kq_value){KQ_NONE});
    return variables;
}

/* A later one becomes the user's, since moving it to the front would spoil the cached prefix. It joins a neighbour of
 * the same role, since some templates want the roles to alternate. */
void kq_fold_system_messages(kq_run *run, kq_values *messages) {
    size_t kept = 1;
    bool follows_system = false;
    for (size_t i = 1; i < messages->count; i++) {
        const kq_value last = messages->items[kept - 1], message = messages->items[i];
        const kq_value last_role = kq_field(run, last, "role");
        const bool is_system = is_word(kq_field(run, message, "role"), "system");
        if (is_system && !is_word(last_role, "system"))
            kq_values_set(run, message.values, kq_word("role"), kq_word("user"));
        if ((is_system || follows_system) && kq_value_equal(run, kq_field(run, message, "role"), last_role)) {
            kq_marked text = kq_field(run, last, "content").text;
            kq_marked_put(run, &text, "\n\n");
            kq_marked_append(run, &text, kq_field(run, message, "content").text);
            kq_values_set(run, last.values, kq_word("content"), kq_text(text));
        } else {
            messages->items[kept++] = message;
        }
        follows_system = is_system;
    }
    messages->count = kept;
}
