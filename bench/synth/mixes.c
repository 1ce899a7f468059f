/* The stock mixes, and those only a synthetic model has: imitations of "dynamic" files, and a cycle of all formats. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/compiler.h"
#include "base/error.h"
#include "base/random.h"
#include "synth.h"

enum { MAX_SHARES = 14 };

/* The counts are those of a 27B with its MTP block, without the head, the embedding table and the 96 Q8_0 matrices for
 * alpha and beta. Which tensor has which format in the real files is not copied. */
typedef struct {
    const char *name, *embedding, *head;
    struct {
        const char *format;
        int count;
    } shares[MAX_SHARES]; /* the most bits first */
} dynamic_mix;

/* clang-format off */
static const dynamic_mix dynamic_mixes[] = {
    {"UD-Q2_K_XL", "Q2_K", "Q4_K",
     {{"Q8_0", 2}, {"Q6_K", 6}, {"Q5_K", 2}, {"Q4_K", 20}, {"IQ4_XS", 19}, {"Q3_K", 5}, {"IQ3_S", 57}, {"IQ3_XXS", 112},
      {"Q2_K", 15}, {"IQ2_S", 67}, {"IQ2_XS", 34}, {"IQ2_XXS", 48}, {"IQ1_M", 1}, {"IQ1_S", 20}}},
    {"UD-Q4_K_M", "Q4_K", "Q6_K",
     {{"Q8_0", 10}, {"Q6_K", 29}, {"Q5_K", 131}, {"Q4_K", 103}, {"IQ4_NL", 7}, {"IQ4_XS", 117}, {"Q3_K", 7},
      {"IQ3_S", 4}}},
};
/* clang-format on */

typedef struct {
    double key;
    kq_part *part;
} ranked;

static int by_key(const void *a, const void *b) {
    const double left = ((const ranked *)a)->key, right = ((const ranked *)b)->key;
    return (left > right) - (left < right);
}

static void assign(kq_part *part, const kq_format *format) { part->format = kq_format_fitting(format, part->shape[0]); }

static const char *pinned_format(const dynamic_mix *mix, const kq_part *part) {
    if (part->role == KQ_MIX_HEAD) return mix->head;
    if (part->layer < 0) return mix->embedding;
    return !strcmp(part->stem, "ssm_alpha.weight") || !strcmp(part->stem, "ssm_beta.weight") ? "Q8_0" : NULL;
}

/* Deals the formats out in proportion. Small tensors tend to get more bits, which brings the size near the real file's.
 */
static kq_status deal_dynamic(const dynamic_mix *mix, kq_part *parts, size_t count) {
    ranked *order = calloc(count, sizeof *order);
    if (!order) return kq_out_of_memory();
    size_t dealt = 0, total = 0;
    uint64_t random = 0;
    for (kq_part *part = parts; part < parts + count; part++) {
        if (part->role == KQ_MIX_EXACT) continue;
        const char *pinned = pinned_format(mix, part);
        const double weights = (double)part->shape[0] * (double)kq_part_rows(part);
        if (pinned) assign(part, kq_format_named(pinned));
        else order[dealt++] = (ranked){weights * (double)kq_random(&random), part};
    }
    qsort(order, dealt, sizeof *order, by_key);

    for (int share = 0; share < MAX_SHARES; share++) total += (size_t)mix->shares[share].count;
    for (size_t share = 0, passed = 0, next = 0; next < dealt; share++) {
        passed += (size_t)mix->shares[share].count;
        for (; next * total < passed * dealt; next++)
            assign(order[next].part, kq_format_named(mix->shares[share].format));
    }
    free(order);
    return KQ_OK;
}

static void deal_cycle(kq_part *parts, size_t count, bool with_forks) {
    enum { FIRST_FORK_TYPE = 64 };
    size_t turn = 0;
    for (kq_part *part = parts; part < parts + count; part++) {
        if (part->role == KQ_MIX_EXACT) continue;
        const kq_format *format;
        do {
            if (!kq_format_at(turn)) turn = 0;
            format = kq_format_at(turn++);
        } while (!with_forks && format->type.id >= FIRST_FORK_TYPE);
        assign(part, format);
    }
}

kq_status synth_parts(const kq_blueprint *model, const char *mix_name, const char *head, kq_mix *mix, kq_part **parts,
                      size_t *count) {
    const dynamic_mix *dynamic = NULL;
    for (size_t i = 0; i < KQ_COUNT(dynamic_mixes); i++)
        if (!strcasecmp(mix_name, dynamic_mixes[i].name)) dynamic = &dynamic_mixes[i];
    const bool all_formats = !strcasecmp(mix_name, "cycle"),
               cycle = all_formats || !strcasecmp(mix_name, "cycle-stock");
    if (!kq_mix_named(dynamic || cycle ? NULL : mix_name, mix))
        return kq_fail(KQ_ERROR_ARGUMENT, "there is no mix or format %s", mix_name);
    if (head && !kq_format_named(head)) return kq_fail(KQ_ERROR_ARGUMENT, "there is no format %s", head);
    if (dynamic || cycle) mix->file_type = -1;
    if (mix->base->family != KQ_FAMILY_FLOAT) mix->head = kq_format_named("Q6_K");

    KQ_TRY(kq_blueprint_parts(model, mix, parts, count));
    if (dynamic) KQ_TRY(deal_dynamic(dynamic, *parts, *count));
    if (cycle) deal_cycle(*parts, *count, all_formats);
    for (kq_part *part = *parts; head && part < *parts + *count; part++)
        if (part->role == KQ_MIX_HEAD) assign(part, kq_format_named(head));
    return KQ_OK;
}
