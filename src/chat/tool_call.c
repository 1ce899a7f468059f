/* Reads one tool call as a model wrote it, and gives its arguments as JSON. */
#include "chat/chat.h"
#include "chat/jinja/json.h"
#include "chat/jinja/print.h"

static const kq_tool_call malformed = {KQ_CALL_MALFORMED}, unfinished = {KQ_CALL_UNFINISHED};

static kq_tool_call whole(kq_sandbox *box, kq_marked name, kq_object arguments) {
    if (!name.size || memchr(name.data, 0, name.size)) return malformed;
    kq_tool_call call = {KQ_CALL_WHOLE, name, kq_marked_of("")};
    const kq_print_style style = {.json = true, .after_item = kq_marked_of(", "), .after_key = kq_marked_of(": ")};
    kq_object_print(box, &call.arguments, arguments, &style);
    return call;
}

/* KQ_ABSENT if no tool has that name. */
static kq_object offered_function(kq_sandbox *box, const kq_rendered *prompt, kq_marked name) {
    for (size_t i = 0; i < prompt->tools.values->count; i++) {
        const kq_object function = kq_field(box, prompt->tools.values->items[i], "function");
        if (kq_object_equal(box, kq_field(box, function, "name"), kq_text(name))) return function;
    }
    return (kq_object){KQ_ABSENT};
}

static kq_tool_call read_json(kq_sandbox *box, const kq_rendered *prompt, kq_marked text) {
    json_error_t error;
    const kq_object call = kq_object_parse_json(box, text, &error), name = kq_field(box, call, "name");
    if (call.kind == KQ_ABSENT && json_error_code(&error) == json_error_premature_end_of_input) return unfinished;
    if (name.kind != KQ_STRING) return malformed;
    /* Without tags, only its name tells a call from an answer in JSON. */
    if (prompt->form == KQ_CALLS_BARE && offered_function(box, prompt, name.text).kind == KQ_ABSENT) return malformed;

    kq_object arguments = kq_field(box, call, "arguments");
    if (arguments.kind == KQ_ABSENT) arguments = kq_field(box, call, "parameters");
    if (arguments.kind == KQ_ABSENT && call.values->count == 2) arguments = kq_collection(box, KQ_DICT, KQ_PLAIN);
    if (arguments.kind == KQ_STRING) arguments = kq_object_parse_json(box, arguments.text, NULL);
    return arguments.kind == KQ_DICT ? whole(box, name.text, arguments) : malformed;
}

/* ---- The XML form, whose values have no quotes ---- */

/* Whether a JSON schema names `type`, itself or in an alternative. */
static bool allows(kq_sandbox *box, kq_object schema, const char *type) {
    const kq_object types = kq_field(box, schema, "type");
    if (types.kind == KQ_LIST) return kq_object_contains(box, types, kq_word(type));
    if (types.kind == KQ_STRING) return kq_marked_is(types.text, type);
    kq_object alternatives = kq_field(box, schema, "anyOf");
    if (alternatives.kind != KQ_LIST) alternatives = kq_field(box, schema, "oneOf");
    for (size_t i = 0; alternatives.kind == KQ_LIST && i < alternatives.values->count; i++)
        if (allows(box, alternatives.values->items[i], type)) return true;
    return false;
}

static kq_object typed(kq_sandbox *box, kq_marked text, kq_object schema) {
    /* The templates show these as Python does, and so models write them. */
    static const char *const spellings[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    const kq_object choices = kq_field(box, schema, "enum");
    if (choices.kind == KQ_LIST && kq_object_contains(box, choices, kq_text(text))) return kq_text(text);
    kq_marked json = kq_marked_strip(box, text, KQ_BOTH_SIDES, NULL);
    for (size_t i = 0; i < KQ_COUNT(spellings); i++)
        if (kq_marked_is(json, spellings[i][0])) json = kq_marked_of(spellings[i][1]);
    if (allows(box, schema, "string") && !(kq_marked_is(json, "null") && allows(box, schema, "null")))
        return kq_text(text);
    const kq_object value = kq_object_parse_json(box, json, NULL);
    return value.kind == KQ_ABSENT ? kq_text(text) : value;
}

/* Moves past white space and `tag`, if that comes next. */
static bool accept(kq_sandbox *box, kq_marked *rest, const char *tag) {
    const kq_marked text = kq_marked_strip(box, *rest, KQ_LEFT, NULL);
    if (!kq_marked_has_at(text, 0, kq_marked_of(tag))) return false;
    *rest = kq_marked_part(text, strlen(tag), text.size);
    return true;
}

/* Reads <function=NAME> and its like. */
static bool accept_named(kq_sandbox *box, kq_marked *rest, const char *opener, kq_marked *name) {
    if (!accept(box, rest, opener)) return false;
    const size_t end = kq_marked_find(box, *rest, 0, kq_marked_of(">"));
    if (end == SIZE_MAX) return false;
    *name = kq_marked_strip(box, kq_marked_part(*rest, 0, end), KQ_BOTH_SIDES, NULL);
    *rest = kq_marked_part(*rest, end + 1, rest->size);
    return true;
}

/* A value may hold any tag. It ends at the closing one that the next parameter or the function's end follows. */
static bool accept_value(kq_sandbox *box, kq_marked *rest, kq_marked *value) {
    const kq_marked closer = kq_marked_of("</parameter>");
    for (size_t end = 0; (end = kq_marked_find(box, *rest, end, closer)) != SIZE_MAX; end++) {
        const kq_marked after = kq_marked_part(*rest, end + closer.size, rest->size);
        kq_marked ahead = after;
        if (!accept(box, &ahead, "<parameter=") && !accept(box, &ahead, "</function>")) continue;
        const size_t start = end && rest->data[0] == '\n';
        *value = kq_marked_part(*rest, start, end - (end > start && rest->data[end - 1] == '\n'));
        *rest = after;
        return true;
    }
    return false;
}

static kq_tool_call read_xml(kq_sandbox *box, const kq_rendered *prompt, kq_marked rest) {
    kq_marked name, key, value;
    if (!accept_named(box, &rest, "<function=", &name)) return malformed;
    const kq_object schemas =
        kq_field(box, kq_field(box, offered_function(box, prompt, name), "parameters"), "properties");
    const kq_object arguments = kq_collection(box, KQ_DICT, KQ_PLAIN);
    while (!accept(box, &rest, "</function>")) {
        if (!accept_named(box, &rest, "<parameter=", &key)) return malformed;
        if (!accept_value(box, &rest, &value)) return unfinished;
        const kq_object schema = schemas.kind == KQ_DICT ? kq_objects_get(box, schemas.values, kq_text(key)) : schemas;
        kq_objects_set(box, arguments.values, kq_text(key), typed(box, value, schema));
    }
    return kq_marked_strip(box, rest, KQ_LEFT, NULL).size ? malformed : whole(box, name, arguments);
}

kq_tool_call kq_read_tool_call(kq_sandbox *box, const kq_rendered *prompt, kq_marked text) {
    const bool is_json = kq_marked_has_at(kq_marked_strip(box, text, KQ_LEFT, NULL), 0, kq_marked_of("{"));
    return is_json || prompt->form == KQ_CALLS_BARE ? read_json(box, prompt, text) : read_xml(box, prompt, text);
}
