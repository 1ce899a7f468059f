/* Reads one tool call as a model wrote it, and gives its arguments as JSON. */
#include "chat/chat.h"
#include "chat/jinja/json.h"
#include "chat/jinja/print.h"

static const kq_tool_call malformed = {KQ_CALL_MALFORMED}, unfinished = {KQ_CALL_UNFINISHED};

static kq_tool_call whole(kq_run *run, kq_marked name, kq_value arguments) {
    if (!name.size || memchr(name.data, 0, name.size)) return malformed;
    kq_tool_call call = {KQ_CALL_WHOLE, name, kq_marked_of("")};
    const kq_print_style style = {.json = true, .after_item = kq_marked_of(", "), .after_key = kq_marked_of(": ")};
    kq_value_print(run, &call.arguments, arguments, &style);
    return call;
}

/* KQ_ABSENT if no tool has that name. */
static kq_value offered_function(kq_run *run, const kq_rendered *prompt, kq_marked name) {
    for (size_t i = 0; i < prompt->tools.values->count; i++) {
        const kq_value function = kq_field(run, prompt->tools.values->items[i], "function");
        if (kq_value_equal(run, kq_field(run, function, "name"), kq_text(name))) return function;
    }
    return (kq_value){KQ_ABSENT};
}

static kq_tool_call read_json(kq_run *run, const kq_rendered *prompt, kq_marked text) {
    json_error_t error;
    const kq_value call = kq_value_parse_json(run, text, &error), name = kq_field(run, call, "name");
    if (call.kind == KQ_ABSENT && json_error_code(&error) == json_error_premature_end_of_input) return unfinished;
    if (name.kind != KQ_STRING) return malformed;
    /* Without tags, only its name tells a call from an answer in JSON. */
    if (prompt->form == KQ_CALLS_BARE && offered_function(run, prompt, name.text).kind == KQ_ABSENT) return malformed;

    kq_value arguments = kq_field(run, call, "arguments");
    if (arguments.kind == KQ_ABSENT) arguments = kq_field(run, call, "parameters");
    if (arguments.kind == KQ_ABSENT && call.values->count == 2) arguments = kq_collection(run, KQ_DICT, KQ_PLAIN);
    if (arguments.kind == KQ_STRING) arguments = kq_value_parse_json(run, arguments.text, NULL);
    return arguments.kind == KQ_DICT ? whole(run, name.text, arguments) : malformed;
}

/* ---- The XML form, whose values have no quotes ---- */

/* Whether a JSON schema names `type`, itself or in an alternative. */
static bool allows(kq_run *run, kq_value schema, const char *type) {
    const kq_value types = kq_field(run, schema, "type");
    if (types.kind == KQ_LIST) return kq_value_contains(run, types, kq_word(type));
    if (types.kind == KQ_STRING) return kq_marked_is(types.text, type);
    kq_value alternatives = kq_field(run, schema, "anyOf");
    if (alternatives.kind != KQ_LIST) alternatives = kq_field(run, schema, "oneOf");
    for (size_t i = 0; alternatives.kind == KQ_LIST && i < alternatives.values->count; i++)
        if (allows(run, alternatives.values->items[i], type)) return true;
    return false;
}

static kq_value typed(kq_run *run, kq_marked text, kq_value schema) {
    /* The templates show these as Python does, and so models write them. */
    static const char *const spellings[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    const kq_value choices = kq_field(run, schema, "enum");
    if (choices.kind == KQ_LIST && kq_value_contains(run, choices, kq_text(text))) return kq_text(text);
    kq_marked json = kq_marked_strip(run, text, KQ_BOTH_SIDES, NULL);
    for (size_t i = 0; i < KQ_COUNT(spellings); i++)
        if (kq_marked_is(json, spellings[i][0])) json = kq_marked_of(spellings[i][1]);
    if (allows(run, schema, "string") && !(kq_marked_is(json, "null") && allows(run, schema, "null")))
        return kq_text(text);
    const kq_value value = kq_value_parse_json(run, json, NULL);
    return value.kind == KQ_ABSENT ? kq_text(text) : value;
}

/* Moves past white space and `tag`, if that comes next. */
static bool accept(kq_run *run, kq_marked *rest, const char *tag) {
    const kq_marked text = kq_marked_strip(run, *rest, KQ_LEFT, NULL);
    if (!kq_marked_has_at(text, 0, kq_marked_of(tag))) return false;
    *rest = kq_marked_part(text, strlen(tag), text.size);
    return true;
}

/* Reads <function=NAME> and its like. */
static bool accept_named(kq_run *run, kq_marked *rest, const char *opener, kq_marked *name) {
    if (!accept(run, rest, opener)) return false;
    const size_t end = kq_marked_find(run, *rest, 0, kq_marked_of(">"));
    if (end == SIZE_MAX) return false;
    *name = kq_marked_strip(run, kq_marked_part(*rest, 0, end), KQ_BOTH_SIDES, NULL);
    *rest = kq_marked_part(*rest, end + 1, rest->size);
    return true;
}

/* A value may hold any tag. It ends at the closing one that the next parameter or the function's end follows. */
static bool accept_value(kq_run *run, kq_marked *rest, kq_marked *value) {
    const kq_marked closer = kq_marked_of("</parameter>");
    for (size_t end = 0; (end = kq_marked_find(run, *rest, end, closer)) != SIZE_MAX; end++) {
        const kq_marked after = kq_marked_part(*rest, end + closer.size, rest->size);
        kq_marked ahead = after;
        if (!accept(run, &ahead, "<parameter=") && !accept(run, &ahead, "</function>")) continue;
        const size_t start = end && rest->data[0] == '\n';
        *value = kq_marked_part(*rest, start, end - (end > start && rest->data[end - 1] == '\n'));
        *rest = after;
        return true;
    }
    return false;
}

static kq_tool_call read_xml(kq_run *run, const kq_rendered *prompt, kq_marked rest) {
    kq_marked name, key, value;
    if (!accept_named(run, &rest, "<function=", &name)) return malformed;
    const kq_value schemas =
        kq_field(run, kq_field(run, offered_function(run, prompt, name), "parameters"), "properties");
    const kq_value arguments = kq_collection(run, KQ_DICT, KQ_PLAIN);
    while (!accept(run, &rest, "</function>")) {
        if (!accept_named(run, &rest, "<parameter=", &key)) return malformed;
        if (!accept_value(run, &rest, &value)) return unfinished;
        const kq_value schema = schemas.kind == KQ_DICT ? kq_values_get(run, schemas.values, kq_text(key)) : schemas;
        kq_values_set(run, arguments.values, kq_text(key), typed(run, value, schema));
    }
    return kq_marked_strip(run, rest, KQ_LEFT, NULL).size ? malformed : whole(run, name, arguments);
}

kq_tool_call kq_read_tool_call(kq_run *run, const kq_rendered *prompt, kq_marked text) {
    const bool is_json = kq_marked_has_at(kq_marked_strip(run, text, KQ_LEFT, NULL), 0, kq_marked_of("{"));
    return is_json || prompt->form == KQ_CALLS_BARE ? read_json(run, prompt, text) : read_xml(run, prompt, text);
}
