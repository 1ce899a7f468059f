#include "serve/metrics.h"

#include <inttypes.h>
#include <string.h>

static const char *const bucket_bounds[LATENCY_BUCKETS] = {"0.01", "0.025", "0.05", "0.1", "0.25", "0.5",
                                                           "1",    "2.5",   "5",    "15",  "60",   "+Inf"};

void metrics_observe_first_token(metrics *counts, double seconds) {
    int bucket = 0;
    while (seconds > strtod(bucket_bounds[bucket], NULL)) bucket++;
    counts->first_tokens[bucket]++;
    counts->first_token_microseconds += (int64_t)(seconds * 1e6);
}

static void describe(buffer *out, const char *name, const char *type, const char *help) {
    buffer_print(out, "# HELP keepquant_%s %s\n# TYPE keepquant_%s %s\n", name, help, name, type);
}

static void print_first_tokens(const metrics *counts, buffer *out) {
    static const char name[] = "time_to_first_token_seconds";
    describe(out, name, "histogram", "From a request's last byte to its first token.");
    int64_t total = 0;
    for (int i = 0; i < LATENCY_BUCKETS; i++) {
        total += counts->first_tokens[i];
        buffer_print(out, "keepquant_%s_bucket{le=\"%s\"} %" PRId64 "\n", name, bucket_bounds[i], total);
    }
    buffer_print(out, "keepquant_%s_sum %.6f\n", name, (double)counts->first_token_microseconds / 1e6);
    buffer_print(out, "keepquant_%s_count %" PRId64 "\n", name, total);
}

void metrics_print(const metrics *counts, buffer *out) {
    static const char *const rows[METRIC_COUNT][2] = {
        [JOBS_RUNNING] = {"requests_running", "Requests that have a slot."},
        [JOBS_WAITING] = {"requests_waiting", "Requests in the queue."},
        [JOBS_FAILED] = {"requests_failed_total", "Requests that the model failed on."},
        [CLIENTS_LOST] = {"requests_cancelled_total", "Requests whose client left before the answer ended."},
        [PROMPT_TOKENS] = {"prompt_tokens_total", "Prompt tokens, cached ones too."},
        [CACHED_TOKENS] = {"prompt_tokens_cached_total", "Prompt tokens that were not computed again."},
        [GENERATED_TOKENS] = {"generated_tokens_total", "Tokens generated."},
        [DRAFTED_TOKENS] = {"drafted_tokens_total", "Tokens that speculation proposed."},
        [ACCEPTED_TOKENS] = {"accepted_tokens_total", "Proposed tokens that were right."},
    };
    for (int i = 0; i < METRIC_COUNT; i++) {
        describe(out, rows[i][0], strstr(rows[i][0], "_total") ? "counter" : "gauge", rows[i][1]);
        buffer_print(out, "keepquant_%s %" PRId64 "\n", rows[i][0], counts->values[i]);
    }
    describe(out, "http_responses_total", "counter", "Responses, by status.");
    for (int code = 0; code < STATUS_CODES; code++)
        if (counts->responses[code])
            buffer_print(out, "keepquant_http_responses_total{code=\"%d\"} %" PRId64 "\n", code,
                         counts->responses[code]);
    print_first_tokens(counts, out);
}
