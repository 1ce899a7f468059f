#include "format/quantize/mix.h"

#include <strings.h>

#include "base/compiler.h"
#include "base/error.h"
#include "format/quantize/quantize.h"

static const struct {
    const char *name, *base, *raised, *head;
    kq_mix_rule rule;
    int file_type;
} mixes[] = {
    {"Q4_K_M", "Q4_K", "Q6_K", "Q6_K", KQ_RAISE_SOME_LAYERS, 15},
    {"Q5_K_M", "Q5_K", "Q6_K", "Q6_K", KQ_RAISE_SOME_LAYERS, 17},
    {"IQ4_XS", "IQ4_XS", "Q5_K", "Q6_K", KQ_RAISE_VALUES, 30},
    {"Q6_K", "Q6_K", "Q6_K", "Q6_K", KQ_RAISE_NOTHING, 18},
    {"Q8_0", "Q8_0", "Q8_0", "Q8_0", KQ_RAISE_NOTHING, 7},
    {"F16", "F16", "F16", "F16", KQ_RAISE_NOTHING, 1},
    {"BF16", "BF16", "BF16", "BF16", KQ_RAISE_NOTHING, 32},
    {"F32", "F32", "F32", "F32", KQ_RAISE_NOTHING, 0},
};

bool kq_mix_named(const char *name, kq_mix *mix) {
    for (size_t i = 0; i < KQ_COUNT(mixes); i++) {
        if (name && strcasecmp(name, mixes[i].name) != 0) continue;
        *mix = (kq_mix){kq_format_named(mixes[i].base), kq_format_named(mixes[i].raised),
                        kq_format_named(mixes[i].head), mixes[i].rule, mixes[i].file_type};
        return mix->base;
    }
    const kq_format *format = kq_format_named(name);
    *mix = (kq_mix){format, format, kq_format_named("Q6_K"), KQ_RAISE_NOTHING, -1};
    return format;
}

kq_status kq_mix_for_quantizing(const char *name, kq_mix *mix) {
    if (kq_mix_named(name, mix) && kq_has_quantizer(mix->base)) return KQ_OK;
    return kq_fail(KQ_ERROR_ARGUMENT, "cannot quantize to %s; choose Q4_K_M, Q5_K_M, Q6_K, Q8_0, F16, BF16 or F32",
                   name);
}

static bool is_raised(kq_mix_rule rule, kq_mix_role role, int layer, int layers) {
    if (role != KQ_MIX_VALUE && role != KQ_MIX_DOWN) return false;
    const bool early = layer < layers / 8;
    if (rule == KQ_RAISE_VALUES) return role == KQ_MIX_VALUE || early;
    return rule == KQ_RAISE_SOME_LAYERS && (early || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2);
}

const kq_format *kq_mix_format(const kq_mix *mix, kq_mix_role role, int layer, int layers, int64_t columns) {
    if (role == KQ_MIX_EXACT) return kq_format_of_element(KQ_F32);
    if (role == KQ_MIX_HEAD) return kq_format_fitting(mix->head, columns);
    return kq_format_fitting(is_raised(mix->rule, role, layer, layers) ? mix->raised : mix->base, columns);
}

const kq_format *kq_format_fitting(const kq_format *wanted, int64_t columns) {
    if (columns % wanted->type.block_weights == 0) return wanted;
    return columns % KQ_GROUP == 0 ? kq_format_named("Q8_0") : kq_format_of_element(KQ_F16);
}
