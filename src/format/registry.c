/* Finding formats and types. */
#include <strings.h>

#include "format/codecs.h"
#include "format/types/iq1_xs.h"
#include "format/types/iq1_xxs.h"
#include "format/types/iq1_xxxs.h"

static const kq_format float_formats[] = {
    [KQ_F32] = {{0, "F32", 1, 4}, KQ_FAMILY_FLOAT, KQ_F32},
    [KQ_F16] = {{1, "F16", 1, 2}, KQ_FAMILY_FLOAT, KQ_F16},
    [KQ_BF16] = {{30, "BF16", 1, 2}, KQ_FAMILY_FLOAT, KQ_BF16},
};

#define FORMAT(name) &kq_##name.format,
static const kq_format *const formats[] = {float_formats, float_formats + 1, float_formats + 2,
                                           KQ_FORMATS(FORMAT) NULL};

/* Types that a file may hold, but that no model runs on. */
static const kq_type other_types[] = {
    {9, "Q8_1", 32, 36}, {15, "Q8_K", 256, 292}, {24, "I8", 1, 1},  {25, "I16", 1, 2},
    {26, "I32", 1, 4},   {27, "I64", 1, 8},      {28, "F64", 1, 8},
};

static const kq_type *const fork_types[] = {&kq_iq1_xs.format.type, &kq_iq1_xxs.format.type, &kq_iq1_xxxs.format.type,
                                            NULL};

const kq_format *kq_format_at(size_t index) { return index < sizeof formats / sizeof(void *) ? formats[index] : NULL; }

const kq_format *kq_format_of_element(kq_element element) { return &float_formats[element]; }

const kq_format *kq_format_find(uint32_t id) {
    for (size_t i = 0; formats[i]; i++)
        if (formats[i]->type.id == id) return formats[i];
    return NULL;
}

const kq_format *kq_format_named(const char *name) {
    for (size_t i = 0; formats[i]; i++)
        if (!strcasecmp(formats[i]->type.name, name)) return formats[i];
    return NULL;
}

static const kq_type *find_fork_type(uint32_t id) {
    for (size_t i = 0; fork_types[i]; i++)
        if (fork_types[i]->id == id) return fork_types[i];
    return NULL;
}

const kq_type *kq_type_find(uint32_t id) {
    const kq_format *format = kq_format_find(id);
    if (format) return &format->type;
    for (size_t i = 0; i < KQ_COUNT(other_types); i++)
        if (other_types[i].id == id) return &other_types[i];
    return find_fork_type(id);
}

const char *kq_type_remedy(uint32_t id) {
    if (find_fork_type(id))
        return "this build lacks its codebook, which is published in ggml/src/ggml-common.h of "
               "github.com/unslothai/llama.cpp, branch iq1-narrow; docs/formats.md says how to build with it";
    return "use a file of this model in another quantization";
}
