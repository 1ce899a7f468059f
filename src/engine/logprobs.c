/* Log-probabilities from logits, with the library's own exp and log, so that they are the same on every machine. */
#include "base/exact.h"
#include "base/series.h"
#include "engine/generator.h"

enum { NEGLIGIBLE = -32 }; /* nats below the best token */

void kq_find_logprobs(const float *logits, int vocabulary, kq_token token, int top, kq_logprob *logprobs) {
    kq_logprob *best = logprobs + 1;
    float highest = logits[0];
    for (int id = 0, kept = 0; id < vocabulary; id++) {
        highest = KQ_MAX(highest, logits[id]);
        if (kept == top && (!top || logits[id] <= best[top - 1].logprob)) continue;
        kept += kept < top;
        int at = kept - 1;
        for (; at && best[at - 1].logprob < logits[id]; at--) best[at] = best[at - 1];
        best[at] = (kq_logprob){id, logits[id]};
    }
    double sum = 0;
    for (int id = 0; id < vocabulary; id++)
        if (logits[id] - highest > NEGLIGIBLE) sum += kq_exp(logits[id] - highest);
    const double shift = highest + kq_logarithm(sum);
    logprobs[0] = (kq_logprob){token, logits[token]};
    for (int i = 0; i <= top; i++) logprobs[i].logprob = (float)(logprobs[i].logprob - shift);
}
