/* One completion, on its connection's thread: from a body to a job, and from the job's tokens to JSON or to events. */
#pragma once

#include "serve/request.h"

typedef struct answer answer;

/* NULL if the request is refused. */
answer *answer_start(server *shared, bool is_chat, buffer *body, refusal *why);
/* Cancels what is left of it. It accepts NULL. */
void answer_free(answer *made);

bool answer_is_streamed(const answer *made);
bool answer_is_over(const answer *made);

/* Waits a moment for tokens. A stream gains their events in `out`. Otherwise `out` gains the whole body at the end, and
 * the result is then the HTTP status. */
unsigned answer_advance(answer *made, buffer *out);
