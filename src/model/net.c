#include "model/net.h"

#include <float.h>
#include <inttypes.h>
#include <stdio.h>

enum { NAME_SIZE = 128 };

typedef struct {
    char text[NAME_SIZE];
} label;

bool kq_next_layer(kq_net *net) {
    if (!net->program->status && ++net->layer < net->layers) return true;
    net->layer = KQ_NO_LAYER;
    return false;
}

/* NULL if the key is absent, or after a failure. */
static const kq_gguf_value *find_key(kq_net *net, const char *key, bool required) {
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "%s.%s", net->architecture, key);
    const kq_gguf_value *value = kq_gguf_find(net->file, name);
    if (!value && required) kq_net_fail(net, KQ_ERROR_FORMAT, "the key %s is missing", name);
    return net->program->status ? NULL : value;
}

static size_t element_of(const kq_net *net, const kq_gguf_value *value) {
    return value->is_array && net->layer != KQ_NO_LAYER ? (size_t)net->layer : 0;
}

static int read_integer(kq_net *net, const char *key, int fallback, int least) {
    const kq_gguf_value *value = find_key(net, key, fallback == KQ_REQUIRED);
    int64_t integer = fallback;
    if (value) {
        net->program->status = kq_gguf_integer(value, element_of(net, value), &integer);
        if (integer < least || integer > KQ_MAX_SIZE)
            kq_net_fail(net, KQ_ERROR_FORMAT, "%s is %" PRId64 ", but must be from %d to %d", value->key, integer,
                        least, KQ_MAX_SIZE);
    }
    return net->program->status ? 1 : (int)integer;
}

int kq_net_integer(kq_net *net, const char *key, int fallback) { return read_integer(net, key, fallback, 0); }

int kq_net_size(kq_net *net, const char *key, int fallback) {
    return read_integer(net, key, fallback < 1 ? KQ_REQUIRED : fallback, 1);
}

double kq_net_real(kq_net *net, const char *key, double fallback) {
    const kq_gguf_value *value = find_key(net, key, fallback == KQ_REQUIRED);
    double real = fallback;
    if (value) {
        net->program->status = kq_gguf_real(value, element_of(net, value), &real);
        if (!(real >= 0 && real <= FLT_MAX))
            kq_net_fail(net, KQ_ERROR_FORMAT, "%s is %g, but must be finite and not negative", value->key, real);
    }
    return net->program->status ? 1 : real;
}

kq_string kq_net_string(kq_net *net, const char *key, const char *fallback) {
    const kq_gguf_value *value = find_key(net, key, false);
    kq_string string;
    if (value) net->program->status = kq_gguf_string(value, element_of(net, value), &string);
    return value && !net->program->status ? string : (kq_string){fallback, strlen(fallback)};
}

int kq_net_times(kq_net *net, int count, int size) {
    if ((int64_t)count * size > KQ_MAX_SIZE)
        kq_net_fail(net, KQ_ERROR_FORMAT, "layer %d has %d heads of size %d, more than the limit of %d elements",
                    net->layer, count, size, KQ_MAX_SIZE);
    return net->program->status ? 1 : count * size;
}

static label full_name(const kq_net *net, const char *name) {
    label full;
    if (net->layer == KQ_NO_LAYER) snprintf(full.text, sizeof full.text, "%s", name);
    else snprintf(full.text, sizeof full.text, "blk.%d.%s", net->layer, name);
    return full;
}

const kq_gguf_tensor *kq_net_find(const kq_net *net, const char *name) {
    return kq_gguf_find_tensor(net->file, full_name(net, name).text);
}

/* Leaves out dimensions of 1, which writers place differently and which change no byte. */
static label shape_text(const int64_t *shape) {
    label out = {""};
    for (int i = 0, used = 0; i < KQ_GGUF_MAX_DIMENSIONS; i++)
        if (shape[i] != 1)
            used += snprintf(out.text + used, sizeof out.text - (size_t)used, "%s%" PRId64, used ? ", " : "", shape[i]);
    return out.text[0] ? out : (label){"1"};
}

/* Finds a tensor of this shape, and gives its name in the file. */
static const char *find_origin(kq_net *net, const char *name, int columns, int rows, int experts, kq_origin *origin) {
    const kq_gguf_tensor *tensor = kq_net_find(net, name);
    *origin = (kq_origin){0};
    if (!tensor) {
        kq_net_fail(net, KQ_ERROR_FORMAT, "tensor %s is missing", full_name(net, name).text);
        return name;
    }
    const label has = shape_text(tensor->shape), needs = shape_text((const int64_t[]){columns, rows, experts, 1});
    if (strcmp(has.text, needs.text) != 0) {
        kq_net_fail(net, KQ_ERROR_FORMAT, "tensor %s has shape [%s], but the metadata calls for [%s]", tensor->name,
                    has.text, needs.text);
        return name;
    }
    *origin = (kq_origin){
        .type = tensor->type,
        .format = kq_format_find(tensor->type),
        .data = tensor->data,
        .size = tensor->size,
        .elements = (int64_t)columns * rows * experts,
        .expert_rows = rows,
    };
    if (origin->format && columns % origin->format->type.block_weights)
        kq_net_fail(net, KQ_ERROR_FORMAT, "tensor %s has rows of %d, which are not whole blocks", tensor->name,
                    columns);
    return tensor->name;
}

static const kq_weight *add_weight(kq_net *net, const char *name, int columns, kq_slice rows, int experts) {
    kq_origin origin;
    name = find_origin(net, name, columns, rows.total, experts, &origin);
    origin.first = rows.first;
    return kq_program_weight(net->program, name, origin, columns, rows.count, experts);
}

const kq_weight *kq_net_experts(kq_net *net, const char *name, int columns, int rows, int experts) {
    return add_weight(net, name, columns, kq_whole(rows), experts);
}

const kq_weight *kq_net_part(kq_net *net, const char *name, const char *fused, int columns, kq_slice rows,
                             int experts) {
    return kq_net_find(net, fused) ? add_weight(net, fused, columns, rows, experts)
                                   : kq_net_experts(net, name, columns, rows.count, experts);
}

const kq_weight *kq_net_matrix(kq_net *net, const char *name, int columns, int rows) {
    return kq_net_experts(net, name, columns, rows, 1);
}

const kq_weight *kq_net_half(kq_net *net, const char *name, int columns, int rows, int half) {
    kq_origin origin;
    name = find_origin(net, name, 2 * columns, rows, 1, &origin);
    if (origin.format && columns % origin.format->type.block_weights)
        kq_net_fail(net, KQ_ERROR_UNSUPPORTED, "the halves of tensor %s are not whole blocks", name);
    /* The same bytes are twice the rows at half the length, and a half is every other one of them. */
    origin.first = half;
    origin.skipped_rows = 1;
    return kq_program_weight(net->program, name, origin, columns, rows, 1);
}

const kq_vector *kq_net_table(kq_net *net, const char *name, int columns, int rows) {
    kq_origin origin;
    name = find_origin(net, name, columns, rows, 1, &origin);
    return kq_program_vector(net->program, name, origin, (int)origin.elements);
}

const kq_vector *kq_net_vector(kq_net *net, const char *name, int length) { return kq_net_table(net, name, length, 1); }

const kq_vector *kq_net_optional(kq_net *net, const char *name, kq_slice elements) {
    if (!kq_net_find(net, name)) return NULL;
    kq_origin origin;
    name = find_origin(net, name, elements.total, 1, 1, &origin);
    origin.first = elements.first;
    return kq_program_vector(net->program, name, origin, elements.count);
}
