/* What every thread of the server sees, and how a request is refused. */
#pragma once

#include <time.h>

#include "serve/queue.h"

/* Only the queue, the counts and the atomics change once it serves. */
typedef struct {
    const kq_tokenizer *tokenizer;
    const kq_model_info *info;
    const char *model_name; /* UTF-8 */
    time_t started;
    kq_chat *template;
    char template_failure[256]; /* why there is none */
    json_t *template_variables;
    kq_request defaults;

    const char *host, *api_key;
    job_queue queue;
    metrics counts;
    atomic_bool draining;
    atomic_int open_requests;
} server;

typedef struct {
    unsigned status;
    const char *code; /* OpenAI's, or NULL */
    char parameter[64], message[512];
} refusal;

/* Fills `why`, and returns false. `parameter` may be NULL. Once memory has run out, a refusal may leave `why` unset. */
__attribute__((format(printf, 4, 5))) bool refuse(refusal *why, unsigned status, const char *parameter,
                                                  const char *format, ...);
/* With the message of a call that gave this status. */
bool refuse_as_library(refusal *why, kq_status status, const char *parameter);
json_t *refusal_json(const refusal *why);

/* Answers on a listening socket, with a thread for each connection. */
struct MHD_Daemon *http_start(server *shared, int listener);
