/* OpenAI's messages and tools, as chat templates expect them. */
#include "chat/chat.h"
#include "chat/jinja/builtin.h"
#include "chat/jinja/json.h"

static bool is_word(kq_object value, const char *word) {
    return value.kind == KQ_STRING && kq_marked_is(value.text, word);
}

/* One of the template's own words, since some templates spell a control token with the role. */
static kq_object read_role(kq_sandbox *box, kq_object role, size_t index) {
    static const char *const roles[] = {"system", "user", "assistant", "tool"};
    if (is_word(role, "developer")) return kq_word("system");
    for (size_t i = 0; i < KQ_COUNT(roles); i++)
        if (is_word(role, roles[i])) return kq_word(roles[i]);
    kq_sandbox_raise(box, "messages[%zu].role must be system, developer, user, assistant or tool", index);
}

static kq_object read_content(kq_sandbox *box, kq_object content, size_t index) {
    if (content.kind == KQ_STRING) return content;
    if (content.kind != KQ_LIST)
        kq_sandbox_raise(box, "messages[%zu].content must be a string or a list of parts", index);
    kq_objects texts = {0};
    for (size_t i = 0; i < content.values->count; i++) {
        const kq_object part = content.values->items[i], text = kq_field(box, part, "text");
        if (!is_word(kq_field(box, part, "type"), "text") || text.kind != KQ_STRING)
            kq_sandbox_fail(box, KQ_ERROR_UNSUPPORTED,
                            "messages[%zu].content[%zu] is not text, and only text is supported", index, i);
        kq_objects_push(box, &texts, text);
    }
    return kq_text(kq_join(box, &texts, kq_marked_of("\n")));
}

/* The API carries arguments as a string, and templates take a dict. */
static void read_calls(kq_sandbox *box, kq_object calls, size_t index) {
    if (calls.kind != KQ_LIST) kq_sandbox_raise(box, "messages[%zu].tool_calls must be a list", index);
    for (size_t i = 0; i < calls.values->count; i++) {
        const kq_object function = kq_field(box, calls.values->items[i], "function");
        kq_object arguments = kq_field(box, function, "arguments");
        if (!kq_object_true(arguments)) arguments = kq_collection(box, KQ_DICT, KQ_PLAIN);
        if (arguments.kind == KQ_STRING) arguments = kq_object_parse_json(box, arguments.text, NULL);
        if (kq_field(box, function, "name").kind != KQ_STRING || arguments.kind != KQ_DICT)
            kq_sandbox_raise(box,
                             "messages[%zu].tool_calls[%zu].function needs a name, and a JSON object as its arguments",
                             index, i);
        kq_objects_set(box, function.values, kq_word("arguments"), arguments);
    }
}

/* Clients send back what they got, with nulls and empty lists that a template would take for values. */
static void drop_empty_fields(kq_objects *fields) {
    size_t kept = 0;
    for (size_t i = 0; i < fields->count; i += 2) {
        const kq_object value = fields->items[i + 1];
        if (value.kind == KQ_NONE || (value.kind == KQ_LIST && !value.values->count)) continue;
        fields->items[kept++] = fields->items[i];
        fields->items[kept++] = value;
    }
    fields->count = kept;
}

static void read_message(kq_sandbox *box, kq_object message, size_t index) {
    if (message.kind != KQ_DICT) kq_sandbox_raise(box, "messages[%zu] must be an object", index);
    drop_empty_fields(message.values);
    const kq_object role = read_role(box, kq_field(box, message, "role"), index);
    const kq_object content = kq_field(box, message, "content"), calls = kq_field(box, message, "tool_calls");
    const kq_object reasoning = kq_field(box, message, "reasoning");
    const bool is_silent = content.kind == KQ_ABSENT && is_word(role, "assistant");
    kq_objects_set(box, message.values, kq_word("role"), role);
    kq_objects_set(box, message.values, kq_word("content"),
                   is_silent ? kq_word("") : read_content(box, content, index));
    if (reasoning.kind == KQ_STRING && kq_field(box, message, "reasoning_content").kind == KQ_ABSENT)
        kq_objects_set(box, message.values, kq_word("reasoning_content"), reasoning);
    if (calls.kind != KQ_ABSENT) read_calls(box, calls, index);
}

static void check_tools(kq_sandbox *box, kq_object tools) {
    if (tools.kind != KQ_LIST) kq_sandbox_raise(box, "tools must be a list");
    for (size_t i = 0; i < tools.values->count; i++) {
        const kq_object function = kq_field(box, tools.values->items[i], "function");
        if (kq_field(box, function, "name").kind != KQ_STRING)
            kq_sandbox_raise(box, "tools[%zu] must be a function with a name", i);
    }
}

kq_object kq_read_conversation(kq_sandbox *box, kq_marked json) {
    json_error_t error;
    const kq_object variables = kq_object_parse_json(box, json, &error);
    if (variables.kind == KQ_ABSENT) kq_sandbox_raise(box, "the conversation is not JSON: %s", error.text);
    const kq_object messages = kq_field(box, variables, "messages"), tools = kq_field(box, variables, "tools");
    if (messages.kind != KQ_LIST || !messages.values->count)
        kq_sandbox_raise(box, "messages must be a list of at least one message");
    for (size_t i = 0; i < messages.values->count; i++) read_message(box, messages.values->items[i], i);
    if (kq_object_true(tools)) check_tools(box, tools);
    else kq_objects_set(box, variables.values, kq_word("tools"), (kq_object){KQ_NONE});
    return variables;
}

/* A later one becomes the user's, since moving it to the front would spoil the cached prefix. It joins a neighbour of
 * the same role, since some templates want the roles to alternate. */
void kq_fold_system_messages(kq_sandbox *box, kq_objects *messages) {
    size_t kept = 1;
    bool follows_system = false;
    for (size_t i = 1; i < messages->count; i++) {
        const kq_object last = messages->items[kept - 1], message = messages->items[i];
        const kq_object last_role = kq_field(box, last, "role");
        const bool is_system = is_word(kq_field(box, message, "role"), "system");
        if (is_system && !is_word(last_role, "system"))
            kq_objects_set(box, message.values, kq_word("role"), kq_word("user"));
        if ((is_system || follows_system) && kq_object_equal(box, kq_field(box, message, "role"), last_role)) {
            kq_marked text = kq_field(box, last, "content").text;
            kq_marked_put(box, &text, "\n\n");
            kq_marked_append(box, &text, kq_field(box, message, "content").text);
            kq_objects_set(box, last.values, kq_word("content"), kq_text(text));
        } else {
            messages->items[kept++] = message;
        }
        follows_system = is_system;
    }
    messages->count = kept;
}
