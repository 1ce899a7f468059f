/* The body of a completion request, checked and turned into tokens. */
#pragma once

#include "serve/server.h"

typedef struct {
    bool is_chat;
    kq_request generation;
    bool stream, stream_usage, one_call;
    const char **stops;
    int stop_count;

    /* What the rest points into: */
    json_t *body;
    kq_prompt *prompt; /* of a chat */
    kq_token *tokens;  /* of a text */
} api_request;

/* `request` starts zeroed but for `is_chat`, and needs freeing after a refusal too. */
bool request_read(const server *shared, buffer *body, api_request *request, refusal *why);
void request_free(api_request *request);

/* The parameters other than the prompt, from request->body. One that cannot be honoured is refused. */
bool read_parameters(api_request *request, refusal *why);
/* NULL for a null too, which clients send for what they leave out. */
json_t *parameter_of(const api_request *request, const char *name);
