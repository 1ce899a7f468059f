/* A template and its variables are refused, or give UTF-8 text and tokens that spell it.
 * The input is the template and then, after a zero byte, the variables. Without that byte they are the usual ones. */
#include "fuzz/fuzz.h"
#include "support/chats.h"

static json_t *constructs(void) {
    static json_t *document;
    require(document || (document = json_load_file(TEST_DATA "/chat/constructs.json", JSON_ALLOW_NUL, NULL)));
    return document;
}

/* A conversation, and all that the stored constructs use. */
static const char *usual_variables(void) {
    static char *joined;
    if (joined) return joined;
    char *members = json_dumps(json_array_get(json_object_get(constructs(), "variables"), 0), JSON_EMBED);
    require(members && asprintf(&joined, "{%s, %s}", members, strstr(sample_conversation, "\"messages\"")) > 0);
    free(members);
    return joined;
}

static void check_prompt(const kq_prompt *prompt) {
    require(is_utf8(prompt->text, prompt->size) && !prompt->text[prompt->size]);
    size_t at = 0, size;
    for (int i = 0; i < prompt->count; i++, at += size) {
        const char *bytes = kq_token_bytes(tiny_tokenizer(), prompt->tokens[i], &size);
        require(size <= prompt->size - at && !memcmp(prompt->text + at, bytes, size));
    }
    require(at == prompt->size);
    for (int i = 0; i < prompt->boundary_count; i++)
        require(kq_token_ends_text(tiny_tokenizer(), prompt->tokens[prompt->boundaries[i] - 1]));
    accepted_inputs++;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!size) return 0;
    kq_string variables = {(const char *)data, size};
    const kq_string given = cut(&variables, 0);
    if (!variables.size) variables = (kq_string){usual_variables(), strlen(usual_variables())};
    char *source = strndup(given.data, given.size);
    kq_chat *chat;
    kq_prompt *prompt = NULL;
    if (accepted(kq_chat_create(tiny_file(), tiny_tokenizer(), source, &chat)) &&
        accepted(kq_chat_render(chat, variables.data, variables.size, &prompt)))
        check_prompt(prompt);
    kq_prompt_free(prompt);
    kq_chat_free(chat);
    free(source);
    return 0;
}

void give_seeds(seed_taker *take) {
    size_t index;
    const json_t *pair;
    json_array_foreach(json_object_get(constructs(), "cases"), index, pair) {
        const json_t *source = json_array_get(pair, 0), *output = json_array_get(pair, 1);
        if (json_is_string(output)) take(json_string_value(source), json_string_length(source));
    }
    static const char extremes[] =
        "{% set m, r = -9223372036854775807 - 1, 1e308 * 10 %}{{ 'é' * m }}{{ text[m:-1:3] }}"
        "{{ range(m, m) | list }}{{ [r, r - r] | max }}{{ text.split(' ', m) }}";
    take(extremes, strlen(extremes));
    char *seed;
    const int size = asprintf(&seed, "%s%c{%s}", tools_template("xml"), 0, sample_conversation);
    require(size > 0);
    take(seed, (size_t)size);
    free(seed);
}
