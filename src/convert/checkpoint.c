/* Where each GGUF tensor lies in a checkpoint, and what llama.cpp's conventions change on the way. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/half.h"
#include "convert/convert.h"
#include "format/quantize/quantize.h"

enum { NAME_SIZE = 160 };

typedef enum {
    AS_STORED,
    NORM,          /* Qwen3.5 stores a norm's weights less 1 */
    ROTARY,        /* llama rotates adjacent pairs, and transformers the two halves of a head */
    VALUE_OUTPUTS, /* DeltaNet's value heads go from grouped by key head to tiled; they are the last outputs */
    VALUE_INPUTS,
    VALUE_SCALARS, /* one output for each value head */
    DECAY,         /* the same, and from a logarithm to the negative rate */
} treatment;

typedef struct {
    const char *stem, *stored; /* without ".weight" or ".bias", where both names have it */
    treatment treatment;
} naming;

static const naming namings[] = {
    {"token_embd", "embed_tokens"},
    {"output_norm", "norm", NORM},
    {"output", "lm_head"},
    {"attn_norm", "input_layernorm", NORM},
    {"ffn_norm", "post_attention_layernorm", NORM},
    {"post_attention_norm", "post_attention_layernorm", NORM},
    {"attn_q", "self_attn.q_proj", ROTARY},
    {"attn_k", "self_attn.k_proj", ROTARY},
    {"attn_v", "self_attn.v_proj"},
    {"attn_output", "self_attn.o_proj"},
    {"attn_q_norm", "self_attn.q_norm", NORM},
    {"attn_k_norm", "self_attn.k_norm", NORM},
    {"attn_qkv", "linear_attn.in_proj_qkv", VALUE_OUTPUTS},
    {"attn_gate", "linear_attn.in_proj_z", VALUE_OUTPUTS},
    {"ssm_conv1d", "linear_attn.conv1d", VALUE_OUTPUTS},
    {"ssm_alpha", "linear_attn.in_proj_a", VALUE_SCALARS},
    {"ssm_beta", "linear_attn.in_proj_b", VALUE_SCALARS},
    {"ssm_dt.bias", "linear_attn.dt_bias", VALUE_SCALARS},
    {"ssm_a", "linear_attn.A_log", DECAY},
    {"ssm_norm", "linear_attn.norm"},
    {"ssm_out", "linear_attn.out_proj", VALUE_INPUTS},
    {"ffn_gate", "mlp.gate_proj"},
    {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"},
    {"ffn_gate_inp", "mlp.gate"},
    {"ffn_gate_exps", "gate_proj"},
    {"ffn_up_exps", "up_proj"},
    {"ffn_down_exps", "down_proj"},
    {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
    {"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
    {"ffn_up_shexp", "mlp.shared_expert.up_proj"},
    {"ffn_down_shexp", "mlp.shared_expert.down_proj"},
    {"nextn.eh_proj", "fc"},
    {"nextn.enorm", "pre_fc_norm_embedding", NORM},
    {"nextn.hnorm", "pre_fc_norm_hidden", NORM},
    {"nextn.shared_head_norm", "norm", NORM},
};

struct kq_stored_part {
    treatment treatment;
    kq_floats *matrices; /* one for each expert; NULL for the RoPE factors, which are computed */
};

static const naming *naming_of(const kq_part *part, const char **suffix) {
    for (const naming *entry = namings; entry < namings + KQ_COUNT(namings); entry++) {
        const size_t length = strlen(entry->stem);
        if (strncmp(part->stem, entry->stem, length) != 0) continue;
        *suffix = part->stem + length;
        if (!**suffix || **suffix == '.') return entry;
    }
    return NULL;
}

static void scope_of(const kq_checkpoint *checkpoint, const kq_part *part, char scope[NAME_SIZE / 2]) {
    if (part->layer == checkpoint->model.layers)
        snprintf(scope, NAME_SIZE / 2, "%s", strstr(part->stem, "nextn.") ? "mtp." : "mtp.layers.0.");
    else if (part->layer >= 0) snprintf(scope, NAME_SIZE / 2, "%slayers.%d.", checkpoint->prefix, part->layer);
    else snprintf(scope, NAME_SIZE / 2, "%s", strcmp(part->stem, "output.weight") ? checkpoint->prefix : "");
}

/* Experts are stored one by one, or as two stacks. In the first stack each expert's gate rows precede its up rows. */
static kq_status find_experts(kq_folder *folder, const kq_part *part, const char *scope, const char *stored,
                              kq_stored_part *origin) {
    const int64_t experts = part->shape[2], weights = part->shape[0] * part->shape[1];
    const bool down = part->role == KQ_MIX_DOWN, up = !strcmp(stored, "up_proj");
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "%smlp.experts.0.%s.weight", scope, stored);
    if (kq_folder_has(folder, name)) {
        for (int e = 0; e < experts; e++) {
            snprintf(name, sizeof name, "%smlp.experts.%d.%s.weight", scope, e, stored);
            KQ_TRY(kq_folder_take(folder, name, (int64_t[]){part->shape[0], part->shape[1], 1}, &origin->matrices[e]));
        }
        return KQ_OK;
    }
    const int64_t together = down ? 1 : 2;
    snprintf(name, sizeof name, "%smlp.experts.%s", scope, down ? stored : "gate_up_proj");
    kq_floats stack;
    KQ_TRY(kq_folder_take(folder, name, (int64_t[]){part->shape[0], together * part->shape[1], experts}, &stack));
    for (int64_t e = 0; e < experts; e++)
        origin->matrices[e] =
            (kq_floats){stack.data + kq_floats_size(stack, (together * e + up) * weights), stack.element};
    return KQ_OK;
}

static kq_status find_origin(kq_checkpoint *checkpoint, const kq_part *part, kq_stored_part *origin) {
    const char *suffix;
    const naming *entry = naming_of(part, &suffix);
    if (!entry) return KQ_OK;
    const bool idle = (entry->treatment == NORM && !checkpoint->model.key_heads) ||
                      (entry->treatment == ROTARY && strcmp(checkpoint->model.architecture, "llama") != 0);
    origin->treatment = idle ? AS_STORED : entry->treatment;
    origin->matrices = calloc((size_t)part->shape[2], sizeof *origin->matrices);
    if (!origin->matrices) return kq_out_of_memory();

    char scope[NAME_SIZE / 2], name[NAME_SIZE];
    scope_of(checkpoint, part, scope);
    if (strstr(entry->stem, "_exps")) return find_experts(checkpoint->folder, part, scope, entry->stored, origin);
    snprintf(name, sizeof name, "%s%s%s", scope, entry->stored, suffix);
    return kq_folder_take(checkpoint->folder, name, part->shape, origin->matrices);
}

static bool has_tensor(const kq_checkpoint *checkpoint, const char *rest) {
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "%s%s", checkpoint->prefix, rest);
    return kq_folder_has(checkpoint->folder, name);
}

/* Some checkpoints store a tied head as a second copy. */
static kq_status read_tying(kq_checkpoint *checkpoint) {
    kq_blueprint *model = &checkpoint->model;
    if (!model->tied || !kq_folder_has(checkpoint->folder, "lm_head.weight")) return KQ_OK;
    const int64_t shape[] = {model->width, model->vocabulary, 1};
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "%sembed_tokens.weight", checkpoint->prefix);
    kq_floats table, head;
    KQ_TRY(kq_folder_take(checkpoint->folder, name, shape, &table));
    KQ_TRY(kq_folder_take(checkpoint->folder, "lm_head.weight", shape, &head));
    model->tied =
        table.element == head.element && !memcmp(table.data, head.data, kq_floats_size(head, shape[0] * shape[1]));
    return KQ_OK;
}

static bool is_needless(const char *name) { return strstr(name, "visual.") || strstr(name, "rotary_emb.inv_freq"); }

kq_status kq_checkpoint_survey(kq_checkpoint *checkpoint, const kq_mix *mix) {
    static const char *const prefixes[] = {"model.language_model.", "", "model."};
    for (size_t i = 0; i < KQ_COUNT(prefixes); i++) {
        checkpoint->prefix = prefixes[i];
        if (has_tensor(checkpoint, "embed_tokens.weight")) break;
    }
    kq_blueprint *model = &checkpoint->model;
    model->qkv_bias = has_tensor(checkpoint, "layers.0.self_attn.q_proj.bias");
    model->output_bias = has_tensor(checkpoint, "layers.0.self_attn.o_proj.bias");
    model->ffn_bias = has_tensor(checkpoint, "layers.0.mlp.up_proj.bias");
    model->mtp = model->key_heads && kq_folder_has(checkpoint->folder, "mtp.fc.weight") ? KQ_MTP_PRESENT : KQ_MTP_NONE;
    KQ_TRY(read_tying(checkpoint));

    KQ_TRY(kq_blueprint_parts(model, mix, &checkpoint->parts, &checkpoint->count));
    checkpoint->origins = calloc(checkpoint->count, sizeof *checkpoint->origins);
    if (!checkpoint->origins) return kq_out_of_memory();
    for (size_t i = 0; i < checkpoint->count; i++)
        KQ_TRY(find_origin(checkpoint, &checkpoint->parts[i], &checkpoint->origins[i]));
    const char *leftover = kq_folder_leftover(checkpoint->folder, is_needless);
    if (!leftover) return KQ_OK;
    return kq_fail(KQ_ERROR_UNSUPPORTED, "cannot convert %s: its tensor %s has no place in the architecture",
                   checkpoint->folder->path, leftover);
}

void kq_checkpoint_free(kq_checkpoint *checkpoint) {
    for (size_t i = 0; checkpoint->origins && i < checkpoint->count; i++) free(checkpoint->origins[i].matrices);
    free(checkpoint->origins);
    free(checkpoint->parts);
}

/* Where the checkpoint has what GGUF puts at `index` of an axis of `size`. */
static int64_t stored_index(const kq_blueprint *model, treatment kind, int64_t index, int64_t size) {
    if (kind == ROTARY) {
        const int64_t within = index % model->head_size;
        return index - within + within % 2 * (model->head_size / 2) + within / 2;
    }
    if (kind == AS_STORED || kind == NORM) return index;
    const int64_t each = kind == VALUE_OUTPUTS || kind == VALUE_INPUTS ? model->state_size : 1;
    const int64_t first = size - model->value_heads * each, head = (index - first) / each;
    if (index < first) return index;
    const int64_t stored = head % model->key_heads * (model->value_heads / model->key_heads) + head / model->key_heads;
    return index + (stored - head) * each;
}

/* `row` has room for two rows: the result, and the stored one after it. */
static void read_row(const kq_checkpoint *checkpoint, const kq_part *part, int64_t index, float *row) {
    const kq_stored_part *origin = &checkpoint->origins[part - checkpoint->parts];
    const kq_blueprint *model = &checkpoint->model;
    if (!origin->matrices) {
        kq_config_rope_factors(checkpoint->folder, model, row);
        return;
    }
    const int64_t columns = part->shape[0], rows = part->shape[1];
    const treatment kind = origin->treatment;
    const bool along_row = kind != AS_STORED && (kind == VALUE_INPUTS || rows == 1);
    const kq_floats matrix = origin->matrices[index / rows];
    const int64_t stored_row = along_row ? index % rows : stored_index(model, kind, index % rows, rows);
    float *stored = along_row ? row + columns : row;
    kq_decode_row(kq_format_of_element(matrix.element), matrix.data + kq_floats_size(matrix, stored_row * columns),
                  columns, stored);
    for (int64_t i = 0; along_row && i < columns; i++) {
        const float weight = stored[stored_index(model, kind, i, columns)];
        row[i] = kind == NORM ? weight + 1 : kind == DECAY ? (float)-exp((double)weight) : weight;
    }
}

kq_status kq_checkpoint_rows(const void *source, const kq_part *part, int64_t first_row, int64_t rows, void *blocks) {
    const int64_t columns = part->shape[0];
    float *row = calloc(2 * (size_t)columns, sizeof *row);
    if (!row) return kq_out_of_memory();
    bool fits = true;
    for (int64_t i = 0; fits && i < rows; i++) {
        read_row(source, part, first_row + i, row);
        fits = kq_quantize_row(part->format, row, columns, (uint8_t *)blocks + kq_row_bytes(part->format, i * columns));
    }
    free(row);
    return fits ? KQ_OK
                : kq_fail(KQ_ERROR_NUMERIC, "tensor %s has a weight that is not finite, or too large for %s",
                          part->name, part->format->type.name);
}
