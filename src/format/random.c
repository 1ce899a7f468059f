/* Valid blocks of random weights, for tests and synthetic models. */
#include <math.h>
#include <string.h>

#include "base/random.h"
#include "format/element.h"
#include "format/host_codec.h"

#define ROOT_OF_THREE 1.73205081f /* the bound of a uniform distribution whose root mean square is 1 */

static uint8_t clamp_byte(int value, int low, int high) { return (uint8_t)KQ_MIN(KQ_MAX(value, low), high); }

void kq_set_factors(const kq_format *format, void *block, float d, float dmin) {
    const kq_codec *codec = kq_codec_of(format);
    uint8_t *head = (uint8_t *)block + codec->head_at;
    const uint16_t halves[2] = {kq_to_f16(d * (float)(1 << codec->unit_shift)),
                                kq_to_f16(codec->head_kind == KQ_HEAD_F16_BIAS ? -dmin : dmin)};
    if (codec->head_kind == KQ_HEAD_E8M0) {
        head[0] = clamp_byte((int)(kq_magnitude_bits(d * 1.41421356f) >> 23) + 1, 0, 255);
    } else if (codec->head_kind == KQ_HEAD_UE4M3) {
        memset(head, clamp_byte((kq_to_f16(fabsf(d) / 128) + 64) >> 7, d != 0, 126), 4);
    } else if (codec->head_kind == KQ_HEAD_F16_SCATTERED) {
        for (int i = 0; i < 4; i++) head[2 * i + 1] = (head[2 * i + 1] & 15) | (halves[0] >> 4 * i & 15) << 4;
    } else {
        memcpy(head, halves, (size_t)format->head_bytes);
    }
}

static void random_bytes(uint8_t *bytes, size_t size, uint64_t *state) {
    for (size_t at = 0; at < size; at += 8) {
        const uint64_t bits = kq_random(state);
        memcpy(bytes + at, &bits, KQ_MIN(size - at, 8));
    }
}

static void random_floats(kq_element element, uint8_t *bytes, int64_t count, float rms, uint64_t *state) {
    for (size_t i = 0; i < (size_t)count; i++)
        kq_store_element(element, bytes, i, kq_random_signed(state) * ROOT_OF_THREE * rms);
}

/* The dmin that centres the weights at d = 1, and their root mean square then. */
static void measure_codes(const kq_format *format, float *centring, float *rms) {
    enum { WEIGHTS = 2048 };
    uint8_t blocks[2 * WEIGHTS];
    float weights[WEIGHTS], squares = 0;
    uint64_t state = 1;
    *centring = format->has_min ? (float)format->max_code / 2 : 0;
    random_bytes(blocks, sizeof blocks, &state);
    for (size_t at = 0; at < kq_row_bytes(format, WEIGHTS); at += (size_t)format->type.block_bytes)
        kq_set_factors(format, blocks + at, 1, *centring);
    kq_decode_row(format, blocks, WEIGHTS, weights);
    for (int i = 0; i < WEIGHTS; i++) squares += weights[i] * weights[i];
    *rms = sqrtf(squares / WEIGHTS);
}

void kq_random_blocks(const kq_format *format, void *blocks, int64_t weights, float rms, uint64_t *random_state) {
    if (format->family == KQ_FAMILY_FLOAT) {
        random_floats(format->element, blocks, weights, rms, random_state);
        return;
    }
    float centring, code_rms;
    measure_codes(format, &centring, &code_rms);
    const size_t size = kq_row_bytes(format, weights);
    random_bytes(blocks, size, random_state);
    for (size_t at = 0; at < size; at += (size_t)format->type.block_bytes) {
        /* A random sign cancels the mean of codes that are not centred. */
        const float noise = kq_random_signed(random_state), d = (copysignf(0.75f, noise) + noise / 2) * rms / code_rms;
        kq_set_factors(format, (uint8_t *)blocks + at, d, d * centring);
    }
}
