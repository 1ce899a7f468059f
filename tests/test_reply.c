/* Replies, taken apart into reasoning, content and tool calls. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/chats.h"
#include "support/test.h"

/* Content as it is, with «reasoning» and [name arguments] among it. */
typedef struct {
    char text[1024];
    bool in_reasoning;
} transcript;

static void note(void *user, const kq_reply_part *part) {
    transcript *out = user;
    const size_t at = strlen(out->text);
    const bool reasons = part->kind == KQ_REPLY_REASONING;
    const char *mark = reasons == out->in_reasoning ? "" : reasons ? "«" : "»";
    out->in_reasoning = reasons;
    if (part->name)
        snprintf(out->text + at, sizeof out->text - at, "%s[%s %.*s]", mark, part->name, (int)part->size, part->text);
    else snprintf(out->text + at, sizeof out->text - at, "%s%.*s", mark, (int)part->size, part->text);
}

static transcript read_tokens(kq_reply_options options, const kq_token *tokens, size_t count, bool finishes) {
    transcript out = {""};
    kq_reply *reply;
    options.receive = note;
    options.user = &out;
    assert_ok(kq_reply_create(chat_tokenizer, &options, &reply));
    for (size_t i = 0; i < count; i++) assert_ok(kq_reply_push(reply, tokens[i]));
    if (finishes) assert_ok(kq_reply_finish(reply));
    kq_reply_free(reply);
    return out;
}

/* The result must not depend on where tokens end: byte by byte, and then as the tokenizer cuts it. */
static void check_reply(kq_reply_options options, const char *written, bool finishes, const char *expected) {
    char *text = with_quotes(written), *wanted = with_quotes(expected);
    kq_token bytes[1024], *tokens;
    size_t count = 0;
    for (; text[count]; count++) bytes[count] = (unsigned char)text[count];
    const transcript by_byte = read_tokens(options, bytes, count, finishes);
    assert_string_equal(by_byte.text, wanted);
    assert_ok(kq_tokenize(chat_tokenizer, text, count, 0, &tokens, &count));
    const transcript by_token = read_tokens(options, tokens, count, finishes);
    assert_string_equal(by_token.text, wanted);
    free(tokens);
    free(wanted);
    free(text);
}

#define READS(written, expected) check_reply((kq_reply_options){prompt}, written, true, expected)
#define READS_SO_FAR(written, expected) check_reply((kq_reply_options){prompt}, written, false, expected)
#define KEEPS(written) READS(written, written)

#define WITH_TOOLS(thinking)                                                                                       \
    "{'enable_thinking': " thinking ", 'messages': [{'role': 'user', 'content': ''}], 'tools': [{'function': "     \
    "{'name': 'f', 'parameters': {'properties': {'s': {'type': 'string'}, 'n': {'type': 'number'}, 'b': {'type': " \
    "'boolean'}, 'o': {'anyOf': [{'type': 'string'}, {'type': 'null'}]}}}}}]}"
#define XML(parameters) "<tool_call>\n<function=f>\n" parameters "</function>\n</tool_call>"
#define PARAMETER(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"

static void reasoning_comes_apart(void **state) {
    (void)state;
    kq_prompt *prompt = prompt_of(tools_template("xml"), SAYING("'<think>'"));
    READS("\n<think>\né\n\nb\n</think>\n\n熊 \n", "«é\n\nb»熊 \n");
    READS("<think>\n\n</think>\n\nb", "b");
    READS_SO_FAR("<think>a\n</thi", "«a");
    KEEPS(" a <think>b</think>");
    KEEPS("<thin");
    KEEPS(XML(""));
    kq_prompt_free(prompt);

    prompt = prompt_of(tools_template("xml"), WITH_TOOLS("true"));
    READS("a</think>b</think>", "«a»b</think>");
    READS("never closed </th", "«never closed </th");
    kq_prompt_free(prompt);

    prompt = prompt_of(NULL, SAYING("''"));
    KEEPS("<think>a</think>b");
    kq_prompt_free(prompt);
}

static void a_call_inside_reasoning_counts_if_no_answer_follows(void **state) {
    (void)state;
    kq_prompt *prompt = prompt_of(tools_template("xml"), WITH_TOOLS("true"));
    READS("so\n" XML(""), "«so»[f {}]");
    READS(XML(PARAMETER("n", "204")) "\n</think>", "[f {'n': 204}]");
    READS("so\n" XML(PARAMETER("s", "204")) "\n" XML("") "</think>\n\n", "«so»[f {'s': '204'}][f {}]");
    READS_SO_FAR("so\n" XML("") "\n</think>\n\n", "«so");
    READS("try " XML("") "\n</think>\n\nno", "«try " XML("") "»no");
    READS("try " XML("") "</think>" XML(PARAMETER("n", "1")), "«try " XML("") "»[f {'n': 1}]");
    READS("try " XML("") "? no</think>", "«try " XML("") "? no");
    kq_prompt_free(prompt);
}

static void calls_in_xml_take_their_types_from_the_schema(void **state) {
    (void)state;
    kq_prompt *prompt = prompt_of(tools_template("xml"), WITH_TOOLS("false"));
    READS("Sure.\n\n" XML(PARAMETER("s", "12") PARAMETER("n", "0.1")) "\n" XML(PARAMETER("b", "True")) "\n",
          "Sure.[f {'s': '12', 'n': 0.1}][f {'b': true}]");
    READS(XML(PARAMETER("o", "null") PARAMETER("x", "[1,{'a':2}]") PARAMETER("n", "many")),
          "[f {'o': null, 'x': [1, {'a': 2}], 'n': 'many'}]");
    READS(XML(PARAMETER("s", "\n  'é'\n") PARAMETER("o", "")), "[f {'s': '\\n  \\'é\\'\\n', 'o': ''}]");
    READS(XML(PARAMETER("s", "</parameter> </tool_call>")), "[f {'s': '</parameter> </tool_call>'}]");
    READS("<tool_call><function=g></function>", "[g {}]");
    READS_SO_FAR("a < b " XML("") "<tool_call>\n<fun", "a < b[f {}]");
    READS("<tool_call>x</tool_call>" XML(""), "<tool_call>x</tool_call>[f {}]");
    KEEPS("cut \n<tool_call>\n<function=f>\n<parameter=s>\nab");
    KEEPS("a <tool \n");
    kq_prompt_free(prompt);
}

static void calls_in_json_come_with_or_without_tags(void **state) {
    (void)state;
    kq_prompt *prompt = prompt_of(tools_template("json"), WITH_TOOLS("false"));
    READS("<think>a</think><tool_call>\n{'arguments':{'s':'</tool_call>'},'name':'f'}\n</tool_call>",
          "«a»[f {'s': '</tool_call>'}]");
    READS("<tool_call>{'name': 'f'}</tool_call> done", "[f {}]done");
    KEEPS("<tool_call>{'name': 'f', 'arguments': 5}</tool_call>");
    KEEPS("<tool_call>{'name': 'f', 'argum");
    KEEPS("{'name': 'f', 'parameters': {}}");
    kq_prompt_free(prompt);

    prompt = prompt_of(tools_template("bare"), WITH_TOOLS("false"));
    READS(" {'name': 'f', 'parameters': {'n': 1}}\n", "[f {'n': 1}]");
    READS_SO_FAR("Say {", "Say {");
    KEEPS("{'name': 'Ann', 'parameters': {}}");
    KEEPS("{'name': 'f', 'parameters': {}} is a call");
    kq_prompt_free(prompt);
}

static void a_stop_string_ends_the_reply_and_never_shows(void **state) {
    (void)state;
    const kq_reply_options options = {.stops = (const char *[]){"aab", "熊!"}, 2};
    check_reply(options, "x aaab y", true, "x a");
    check_reply(options, "熊 熊! aab", true, "熊 ");
    check_reply(options, "x aa", false, "x ");
    check_reply(options, "x aa", true, "x aa");
    kq_reply *reply;
    assert_fails(kq_reply_create(chat_tokenizer, &(kq_reply_options){.stops = (const char *[]){""}, 1}, &reply),
                 KQ_ERROR_ARGUMENT, "1 to 256 bytes");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reasoning_comes_apart),
        cmocka_unit_test(a_call_inside_reasoning_counts_if_no_answer_follows),
        cmocka_unit_test(calls_in_xml_take_their_types_from_the_schema),
        cmocka_unit_test(calls_in_json_come_with_or_without_tags),
        cmocka_unit_test(a_stop_string_ends_the_reply_and_never_shows),
    };
    return cmocka_run_group_tests(tests, open_chat_model, close_chat_model);
}
