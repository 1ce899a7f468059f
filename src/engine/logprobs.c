/* Log-probabilities from logits, with the library's own exp and log, so that they are the same on every machine. */
#include "base/exact.h"
#include "base/series.h"
#include "engine/generator.h"

enum { NEGLIGIBLE = -32 }; /* nats below the best token */

/* The `top` highest logits, highest first and the lowest id on a tie. */
static void find_likeliest(const float *logits, int vocabulary, int top, kq_logprob *best) {
    for (int id = 0, kept = 0; top && id < vocabulary; id++) {
        if (kept < top) kept++;
        else if (logits[id] <= best[top - 1].logprob) continue;
        int at = kept - 1;
        for (; at && best[at - 1].logprob < logits[id]; at--) best[at] = best[at - 1];
        best[at] = (kq_logprob){id, logits[id]};
    }
}

static double log_sum_of_exponentials(const float *logits, int vocabulary) {
    float highest = logits[0];
    for (int id = 1; id < vocabulary; id++) highest = KQ_MAX(highest, logits[id]);
    double sum = 0;
    for (int id = 0; id < vocabulary; id++)
        if (logits[id] - highest > NEGLIGIBLE) sum += kq_exp(logits[id] - highest);
    return highest + kq_logarithm(sum);
}

void kq_find_logprobs(const float *logits, int vocabulary, kq_token token, int top, kq_logprob *logprobs) {
    logprobs[0] = (kq_logprob){token, logits[token]};
    find_likeliest(logits, vocabulary, top, logprobs + 1);
    const double shift = log_sum_of_exponentials(logits, vocabulary);
    for (int i = 0; i <= top; i++) logprobs[i].logprob = (float)(logprobs[i].logprob - shift);
}
