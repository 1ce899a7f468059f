/* Finding the tensor behind logits that are not finite. Only a failed step pays for this. */
#include "base/half.h"
#include "engine/engine.h"
#include "gguf/gguf.h"

enum { SPAN = 1 << 20 }; /* weights looked at before their pages are let go */

static bool floats_are_finite(const kq_format *format, const uint8_t *data, int64_t count) {
    float floats[KQ_WIDE_BLOCK];
    for (int64_t first = 0; first < count; first += KQ_WIDE_BLOCK) {
        const int64_t decoded = KQ_MIN(count - first, KQ_WIDE_BLOCK);
        kq_decode_row(format, data + kq_row_bytes(format, first), decoded, floats);
        for (int64_t i = 0; i < decoded; i++)
            if (!kq_is_finite(floats[i])) return false;
    }
    return true;
}

static bool scales_are_finite(const kq_format *format, const uint8_t *data, int64_t count) {
    for (int64_t index = 0; index < count / KQ_GROUP; index += KQ_DIVIDE_UP(format->term_span, KQ_GROUP)) {
        kq_plain_group group;
        kq_unpack_group(format, data, index, &group);
        for (int half = 0; half < 2; half++)
            if (!kq_is_finite(group.d[half]) || !kq_is_finite(group.dmin[half])) return false;
    }
    return true;
}

static bool tensor_is_finite(const kq_origin *origin) {
    const kq_format *format = origin->format;
    bool finite = true;
    for (int64_t first = 0; finite && first < origin->elements; first += SPAN) {
        const uint8_t *data = origin->data + kq_row_bytes(format, first);
        const int64_t count = KQ_MIN(origin->elements - first, SPAN);
        finite = (format->family == KQ_FAMILY_FLOAT ? floats_are_finite : scales_are_finite)(format, data, count);
        kq_gguf_release(data, kq_row_bytes(format, count));
    }
    return finite;
}

kq_status kq_explain_nonfinite_logits(const kq_program *program) {
    for (const kq_constant *constant = program->constants; constant; constant = constant->next) {
        if (constant->derive || tensor_is_finite(&constant->origin)) continue;
        const kq_format *format = constant->origin.format;
        return kq_fail(
            KQ_ERROR_NUMERIC,
            "the logits are not finite: tensor %s (%s) holds a %s that is NaN or infinite, so the file is damaged",
            kq_constant_name(constant), format->type.name, format->family == KQ_FAMILY_FLOAT ? "value" : "scale");
    }
    return kq_fail(KQ_ERROR_NUMERIC, "the logits are not finite, though every weight is: an activation overflowed");
}
