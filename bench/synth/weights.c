/* Random weights, scaled so that the residual stream stays near 1 at any depth and the logits spread by about 2.
 * A tensor's bytes depend on the seed and on its own name, shape and format, not on which other tensors there are. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"
#include "base/error.h"
#include "base/random.h"
#include "synth.h"

enum { FULLY_RANDOM_BYTES = 1 << 20, TILE_PERIOD = 1021 /* blocks; a prime */ };

static const float logit_spread = 2;

static bool starts(const kq_part *part, const char *prefix) { return !strncmp(part->stem, prefix, strlen(prefix)); }

static float uniform(uint64_t *random, float low, float high) {
    return low + (high - low) * (kq_random_signed(random) + 1) / 2;
}

static float matrix_rms(const kq_blueprint *model, const kq_part *part) {
    if (starts(part, "token_embd")) return 1;
    const float unit = 1 / sqrtf((float)part->shape[0]);
    if (part->role == KQ_MIX_HEAD) return logit_spread * unit;
    const bool adds_to_stream = part->role == KQ_MIX_DOWN || starts(part, "attn_output") || starts(part, "ssm_out");
    return adds_to_stream ? unit * fminf(1, 2 / sqrtf((float)model->layers)) : unit;
}

static float exact_weight(const kq_blueprint *model, const kq_part *part, int64_t column, uint64_t *random) {
    const float noise = kq_random_signed(random), norm = 1 + noise / 4;
    /* Without the random signs, a tied head would always predict the token that it was given. */
    if (model->tied && starts(part, "output_norm"))
        return (kq_random(random) & 1 ? norm : -norm) * logit_spread / sqrtf((float)model->width);
    if (strstr(part->stem, "norm")) return norm;
    /* As Mamba starts them: rates of 1 to 16 and steps of 0.001 to 0.1, so heads remember 1 to 1,000 tokens. */
    if (starts(part, "ssm_a")) return -uniform(random, 1, 16);
    if (starts(part, "ssm_dt")) return uniform(random, -6.9f, -2.3f);
    if (starts(part, "rope_freqs")) return column < part->shape[0] / 2 ? 1 : 8;
    if (strstr(part->stem, ".bias")) return noise * (starts(part, "attn_k") || starts(part, "attn_q") ? 1 : 0.125f);
    return noise * sqrtf(3 / (float)part->shape[0]);
}

/* Cuts each row from a small pool of blocks, as two windows that drift apart, so that no two rows are alike. */
static kq_status tile_rows(const kq_part *part, float rms, uint64_t *random, int64_t rows, uint8_t *out) {
    const kq_type *type = &part->format->type;
    const size_t row_blocks = (size_t)(part->shape[0] / type->block_weights), block = (size_t)type->block_bytes;
    const size_t left = row_blocks / 2, pool_blocks = TILE_PERIOD + row_blocks;
    const size_t step = row_blocks % TILE_PERIOD ? row_blocks : 1;
    uint8_t *pool = malloc(pool_blocks * block);
    if (!pool) return kq_out_of_memory();
    kq_random_blocks(part->format, pool, (int64_t)pool_blocks * type->block_weights, rms, random);
    for (size_t row = 0; row < (size_t)rows; row++, out += row_blocks * block) {
        const size_t first = row * step % TILE_PERIOD, second = (first + left + row / TILE_PERIOD) % TILE_PERIOD;
        memcpy(out, pool + first * block, left * block);
        memcpy(out + left * block, pool + second * block, (row_blocks - left) * block);
    }
    free(pool);
    return KQ_OK;
}

kq_status synth_rows(const void *source, const kq_part *part, int64_t first_row, int64_t rows, void *blocks) {
    const synth_source *synth = source;
    const int64_t columns = part->shape[0];
    uint64_t random = synth->seed;
    for (const char *letter = part->name; *letter; letter++) random = kq_random(&random) + (uint8_t)*letter;
    random = kq_random(&random) + (uint64_t)first_row;
    random = kq_random(&random);

    if (part->role == KQ_MIX_EXACT && !starts(part, "ffn_gate_inp")) {
        float *weights = blocks;
        for (int64_t i = 0; i < rows * columns; i++)
            weights[i] = exact_weight(&synth->model, part, i % columns, &random);
        return KQ_OK;
    }
    const float rms = matrix_rms(&synth->model, part);
    if (columns > part->format->type.block_weights && kq_row_bytes(part->format, columns * rows) > FULLY_RANDOM_BYTES)
        return tile_rows(part, rms, &random, rows, blocks);
    kq_random_blocks(part->format, blocks, rows * columns, rms, &random);
    return KQ_OK;
}
