/* Sampling settings: their defaults and their ranges. */
#include "text/sampling.h"

#include <float.h>
#include <limits.h>

#include "base/compiler.h"
#include "base/error.h"
#include "gguf/gguf.h"

static bool is_within(double value, double low, double high) { return value >= low && value <= high; }

/* A file's suggestion counts only if it is usable: a bad one is no reason to refuse a model. */
static double suggested(const kq_file *file, const char *key, double low, double high, double otherwise) {
    const kq_gguf_value *value = file ? kq_gguf_find(file, key) : NULL;
    double real;
    return value && kq_gguf_real(value, 0, &real) == KQ_OK && is_within(real, low, high) ? real : otherwise;
}

kq_sampling kq_sampling_defaults(const kq_file *file) {
    const int top_k = (int)suggested(file, "general.sampling.top_k", -1, INT_MAX, 40);
    return (kq_sampling){
        .temperature = (float)suggested(file, "general.sampling.temp", 0, FLT_MAX, 0.8),
        .top_k = KQ_MAX(top_k, 0),
        .top_p = (float)suggested(file, "general.sampling.top_p", 0, 1, 0.95),
        .min_p = (float)suggested(file, "general.sampling.min_p", 0, 1, 0.05),
        .repeat_penalty = (float)suggested(file, "general.sampling.penalty_repeat", 0, FLT_MAX, 1),
        .penalty_window = (int)suggested(file, "general.sampling.penalty_last_n", -1, INT_MAX, 64),
    };
}

kq_status kq_sampling_check(const kq_sampling *sampling) {
    const struct {
        const char *name, *range;
        double value, low, high;
    } settings[] = {
        {"the temperature", "0 or more", sampling->temperature, 0, FLT_MAX},
        {"top-k", "0 or more", sampling->top_k, 0, INT_MAX},
        {"top-p", "from 0 to 1", sampling->top_p, 0, 1},
        {"min-p", "from 0 to 1", sampling->min_p, 0, 1},
        {"the repeat penalty", "0 or more", sampling->repeat_penalty, 0, FLT_MAX},
        {"the presence penalty", "finite", sampling->presence_penalty, -FLT_MAX, FLT_MAX},
        {"the frequency penalty", "finite", sampling->frequency_penalty, -FLT_MAX, FLT_MAX},
        {"the penalty window", "0 or more, or -1 for all tokens", sampling->penalty_window, -1, INT_MAX},
    };
    for (size_t i = 0; i < KQ_COUNT(settings); i++)
        if (!is_within(settings[i].value, settings[i].low, settings[i].high))
            return kq_fail(KQ_ERROR_ARGUMENT, "%s must be %s, not %g", settings[i].name, settings[i].range,
                           settings[i].value);
    return KQ_OK;
}

bool kq_sampling_has_penalties(const kq_sampling *sampling) {
    const bool repeats = sampling->repeat_penalty != 0 && sampling->repeat_penalty != 1;
    return sampling->penalty_window && (repeats || sampling->presence_penalty != 0 || sampling->frequency_penalty != 0);
}

bool kq_sampling_keeps_one(const kq_sampling *sampling) {
    return sampling->temperature == 0 || sampling->top_k == 1 || sampling->top_p == 0;
}

bool kq_sampling_is_greedy(const kq_sampling *sampling) {
    return kq_sampling_keeps_one(sampling) && !kq_sampling_has_penalties(sampling);
}
