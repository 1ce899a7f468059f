/* Repacks file blocks into the panels of layout.h. */
#include <string.h>

#include "backend/cpu/cpu.h"
#include "backend/cpu/layout.h"
#include "format/codecs.h"

typedef struct {
    const kq_weight *weight;
    const kq_weight_part *part;
    int lanes, items_per_expert;
} upload_job;

/* One row's block into its lane of a panel's block. */
KQ_INLINE void pack_block(const kq_codec *codec, const uint8_t *from, uint8_t *to, size_t width, size_t lane) {
    const kq_format *format = &codec->format;
    const kq_block_layout at = kq_layout_of(format);
    const size_t words = (size_t)format->words;
    uint32_t nibbles = 0, pairs = 0;
    const size_t groups = (size_t)format->type.block_weights / KQ_GROUP;
    KQ_UNROLL
    for (size_t group = 0; group < groups; group++) {
        kq_split split = {0};
        codec->split(from, group, &split);
        KQ_UNROLL
        for (size_t i = 0; i < words; i++) memcpy(to + ((group * words + i) * width + lane) * 4, &split.word[i], 4);
        uint32_t aux = split.aux;
        if (format->aux_bits & 16) memcpy(to + at.halves * width + (group * width + lane) * 2, &aux, 2), aux >>= 16;
        if (format->aux_bits & 8) to[(at.bytes + group) * width + lane] = (uint8_t)aux, aux >>= 8;
        if (format->aux_bits & 4) nibbles |= (aux & 15) << 4 * group, aux >>= 4;
        pairs |= (aux & 3) << 2 * group;
    }
    if (format->aux_bits & 4) memcpy(to + at.nibbles * width + lane * 4, &nibbles, 4);
    if (format->aux_bits & 2) memcpy(to + at.pairs * width + lane * 2, &pairs, 2);
    const uint32_t head = kq_split_head(codec, from);
    memcpy(to + at.head * width + lane * format->head_bytes, &head, (size_t)format->head_bytes);
}

/* The processor does not follow so many rows at once, so the next panel's are fetched meanwhile, in order. */
KQ_INLINE void pack_blocks(const kq_codec *codec, const uint8_t *from, uint8_t *to, size_t width, size_t row_bytes) {
    const size_t block_bytes = (size_t)codec->format.type.block_bytes;
    size_t fetched = width * row_bytes;
    for (size_t at = 0; at < row_bytes; at += block_bytes)
        for (size_t lane = 0; lane < width; lane++) {
            for (; fetched < width * (row_bytes + at) + (lane + 1) * block_bytes; fetched += KQ_LINE)
                __builtin_prefetch(from + fetched, 0, 2);
            pack_block(codec, from + lane * row_bytes + at, to + at * width, width, lane);
        }
}

KQ_INLINE void pack_floats(size_t size, const uint8_t *from, uint8_t *to, size_t width, size_t row_bytes) {
    /* Lines are taken whole, since rows a power of two apart evict each other's. */
    for (size_t line = 0; line < row_bytes; line += KQ_LINE)
        for (size_t lane = 0; lane < width; lane++)
            for (size_t at = line; at < KQ_MIN(row_bytes, line + KQ_LINE); at += size)
                memcpy(to + at * width + lane * size, from + lane * row_bytes + at, size);
}

#define PACKER(name)                                                                                           \
    static __attribute__((flatten, noinline)) void pack_##name(const uint8_t *from, uint8_t *to, size_t width, \
                                                               size_t row_bytes) {                             \
        pack_blocks(&kq_##name, from, to, width, row_bytes);                                                   \
    }
KQ_FORMATS(PACKER)

static void pack_panel(const kq_format *format, const uint8_t *from, uint8_t *to, size_t width, size_t row_bytes) {
#define PACK_IF_IT_IS(name) \
    if (format->type.id == kq_##name.format.type.id) pack_##name(from, to, width, row_bytes);
    KQ_FORMATS(PACK_IF_IT_IS)
    if (format->family != KQ_FAMILY_FLOAT) return;
    if (format->element == KQ_F32) pack_floats(4, from, to, width, row_bytes);
    else pack_floats(2, from, to, width, row_bytes);
}

void kq_cpu_pack(const kq_weight *weight, const uint8_t *blocks, size_t rows, size_t lanes, uint8_t *panels) {
    const size_t row_bytes = kq_row_bytes(weight->format, weight->columns);
    for (size_t row = 0; row < rows; row += lanes)
        pack_panel(weight->format, blocks + row * row_bytes, panels + row * row_bytes, KQ_MIN(lanes, rows - row),
                   row_bytes);
}

/* An item is KQ_UPLOAD_ROWS rows. */
static void pack_rows(const void *argument, int item, void *scratch) {
    (void)scratch;
    const upload_job *job = argument;
    const kq_weight_part *part = job->part;
    const size_t row_bytes = kq_row_bytes(job->weight->format, job->weight->columns), rows = (size_t)part->rows;
    const size_t expert = (size_t)(item / job->items_per_expert);
    const size_t first = (size_t)(item % job->items_per_expert) * KQ_UPLOAD_ROWS;
    kq_cpu_pack(job->weight, (const uint8_t *)part->blocks + (expert * rows + first) * row_bytes,
                KQ_MIN(rows - first, KQ_UPLOAD_ROWS), (size_t)job->lanes,
                kq_panel(job->weight, part->expert + expert, part->first_row + first));
}

size_t kq_cpu_weight_bytes(const kq_device *device, const kq_weight *weight) {
    const size_t overhang = weight->rows % kq_cpu_of(device)->tier->lanes ? KQ_PANEL_OVERHANG : 0;
    return kq_row_bytes(weight->format, weight->columns) * weight->rows * weight->experts + overhang;
}

kq_status kq_cpu_upload(kq_device *device, const kq_weight *weight, const kq_weight_part *part) {
    const kq_cpu *cpu = kq_cpu_of(device);
    const upload_job job = {weight, part, cpu->tier->lanes, KQ_DIVIDE_UP(part->rows, KQ_UPLOAD_ROWS)};
    kq_pool_run(cpu->pool, pack_rows, &job, job.items_per_expert * part->experts);
    return KQ_OK;
}
