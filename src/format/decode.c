/* File blocks to integers and floats, on the host. */
#include "format/host_codec.h"

void kq_unpack_group(const kq_format *format, const void *row, int64_t index, kq_plain_group *group) {
    const kq_codec *codec = kq_codec_of(format);
    const int groups = format->type.block_weights / KQ_GROUP, within = (int)(index % groups);
    const uint8_t *block = (const uint8_t *)row + index / groups * format->type.block_bytes;

    union {
        kq_split split;
        kq_packed packed;
    } parts = {0};
    kq_decoded decoded = {.scale = {1, 1}, .min = {1, 1}};
    codec->split(block, (size_t)within, &parts.split);
    codec->decode(&parts.packed, kq_codebook_in(&kq_host_codebooks, format), &decoded);

    const uint8_t *codes = (const uint8_t *)decoded.code;
    for (int i = 0; i < KQ_GROUP; i++) group->value[i] = (int16_t)(codes[i] - format->offset);
    for (int half = 0; half < 2; half++) {
        const int own = format->scale_span == 16 ? half : 0, term = (within * KQ_GROUP + 16 * half) / format->term_span;
        const kq_factors factors = kq_decode_head(codec, kq_split_head(codec, block), term);
        group->scale[half] = decoded.scale[own];
        group->min[half] = format->has_min ? (int32_t)decoded.min[own] : 0;
        group->d[half] = factors.d;
        group->dmin[half] = factors.dmin;
    }
}

static void decode_floats(kq_element element, const uint8_t *bytes, int64_t count, float *floats) {
    for (int64_t i = 0; i < count; i++) {
        if (element == KQ_F32) floats[i] = kq_float_of(kq_load32(bytes + 4 * i));
        if (element == KQ_F16) floats[i] = kq_from_f16(kq_load16(bytes + 2 * i));
        if (element == KQ_BF16) floats[i] = kq_from_bf16(kq_load16(bytes + 2 * i));
    }
}

void kq_decode_row(const kq_format *format, const void *blocks, int64_t weights, float *floats) {
    if (format->family == KQ_FAMILY_FLOAT) {
        decode_floats(format->element, blocks, weights, floats);
        return;
    }
    for (int64_t index = 0; index < weights / KQ_GROUP; index++) {
        kq_plain_group group;
        kq_unpack_group(format, blocks, index, &group);
        for (int half = 0; half < 2; half++) {
            const float step = group.d[half] * (float)group.scale[half];
            const float base = group.dmin[half] * (float)group.min[half];
            for (int i = 16 * half; i < 16 * half + 16; i++) *floats++ = step * (float)group.value[i] - base;
        }
    }
}
