/* The body of a completion request gets a client's error in JSON, or becomes a prompt and settings that the library
 * takes. The input is a byte whose lowest bit picks the chat route, and then the body. */
#include "serve/request.h"

#include "fuzz/fuzz.h"
#include "support/chats.h"
#include "support/models.h"

/* Its template refuses a late system message, as Qwen's does. */
static const server *tiny_server(void) {
    static const kq_model_info info = {.vocabulary = TINY_VOCABULARY, .context = 2048};
    static server shared;
    if (shared.template) return &shared;
    shared.tokenizer = tiny_tokenizer();
    shared.info = &info;
    shared.template_variables = json_object();
    shared.defaults.sampling = kq_sampling_defaults(NULL);
    const char *tools = tools_template("xml");
    char *source;
    require(asprintf(&source, "%s%s", "{{ raise_exception('late') if messages[-1].role == 'system' }}", tools) > 0);
    require(kq_chat_create(tiny_file(), shared.tokenizer, source, &shared.template) == KQ_OK);
    free(source);
    return &shared;
}

static void check_generation(const kq_request *generation, const kq_model_info *info) {
    require(generation->count > 0 && generation->count <= info->context && generation->limit >= 0);
    require(generation->top_logprobs >= 0 && generation->top_logprobs <= KQ_MAX_TOP_LOGPROBS);
    for (int i = 0; i < generation->count; i++)
        require(generation->tokens[i] >= 0 && generation->tokens[i] < info->vocabulary);

    float logits[TINY_VOCABULARY];
    for (int i = 0; i < TINY_VOCABULARY; i++) logits[i] = (float)(i % 37 - 18);
    kq_sampler *sampler;
    require(kq_sampler_create(&generation->sampling, TINY_VOCABULARY, &sampler) == KQ_OK);
    const kq_token token = kq_sample(sampler, logits, generation->tokens, (size_t)generation->count);
    require(token >= 0 && token < TINY_VOCABULARY);
    kq_sampler_free(sampler);
    accepted_inputs++;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!size) return 0;
    buffer body = {0};
    buffer_append(&body, (const char *)data + 1, size - 1);
    api_request request = {.is_chat = data[0] & 1};
    refusal why = {0};
    if (request_read(tiny_server(), &body, &request, &why)) {
        check_generation(&request.generation, tiny_server()->info);
    } else {
        json_t *answer = refusal_json(&why);
        require(why.status == 400 && *why.message && answer);
        json_decref(answer);
    }
    request_free(&request);
    free(body.data);
    return 0;
}

void give_seeds(seed_taker *take) {
    give_text(take, 0, "{\"prompt\": \"a <|im_end|>\\u0000\", \"max_tokens\": 5.0, \"stop\": \"b\", \"logprobs\": 2}");
    give_text(take, 0, "\xef\xbb\xbf{\"prompt\": [[1, 511]], \"echo\": false, \"n\": 1, \"seed\": -1, \"user\": null}");
    give_text(take, 0,
              "{\"prompt\": [\"aa\"], \"temperature\": 0.7, \"top_k\": 40, \"top_p\": 0.9, \"min_p\": 0.05, "
              "\"presence_penalty\": -1, \"frequency_penalty\": 2e1, \"repeat_penalty\": 1.1, \"repeat_last_n\": 9}");
    give_text(take, 1,
              "{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}], \"stream\": true, \"stream_options\": "
              "{\"include_usage\": true}, \"logprobs\": true, \"top_logprobs\": 3, \"reasoning_effort\": \"none\", "
              "\"chat_template_kwargs\": {\"enable_thinking\": true}, \"response_format\": {\"type\": \"text\"}}");
    char *chat;
    require(asprintf(&chat, "{%s, \"tool_choice\": \"auto\", \"parallel_tool_calls\": false, \"stop\": [\"a\"]}",
                     sample_conversation) > 0);
    give_text(take, 1, chat);
    free(chat);
}
