/* Tokens' log probabilities, in the shapes of the chat route and of the text route. */
#pragma once

#include "serve/request.h"

/* `rows` is as in kq_event. *offset is the characters before these tokens, and moves past them. */
json_t *logprobs_json(const kq_tokenizer *tokenizer, const api_request *request, const kq_logprob *rows, int count,
                      int *offset);
