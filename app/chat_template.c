#include "chat_template.h"

#include <string.h>

#include "buffer.h"

kq_status open_chat_template(arm *model, kq_chat **chat) {
    if (!model->tokenizer) check(kq_tokenizer_create(model->file, &model->tokenizer));
    buffer source = {0};
    if (model->flags.template_path) {
        const text read = read_input(&(options){.text_path = model->flags.template_path});
        json_t *settings = json_loadb(read.data, read.size, 0, NULL);
        const bool is_json = json_object_size(settings);
        json_decref(settings);
        if (is_json) {
            free(read.data);
            fail("%s is JSON, not a template; give a file of Jinja alone, such as chat_template.jinja",
                 model->flags.template_path);
        }
        buffer_append(&source, read.data, read.size);
        buffer_append(&source, "\n", 1); /* read_input took off the one that Jinja takes off */
        free(read.data);
    }
    const kq_status status = kq_chat_create(model->file, model->tokenizer, source.data, chat);
    free(source.data);
    return status;
}

json_t *template_variables(const options *flags) {
    json_t *variables = json_loads(flags->template_variables ? flags->template_variables : "{}", 0, NULL);
    if (json_is_object(variables)) return variables;
    json_decref(variables);
    fail_usage("--chat-template-kwargs takes a JSON object, such as '{\"enable_thinking\": false}'");
}

kq_status render_conversation(const kq_chat *chat, const json_t *variables, kq_prompt **prompt) {
    char *json = json_dumps(variables, JSON_COMPACT);
    *prompt = NULL;
    const kq_status status =
        !json || memory_ran_out() ? KQ_ERROR_MEMORY : kq_chat_render(chat, json, strlen(json), prompt);
    free(json);
    return status;
}
