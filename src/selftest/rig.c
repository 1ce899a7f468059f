/* The one-op harness. */
#include "selftest/rig.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/random.h"
#include "format/element.h"

static void *host_buffer(kq_rig *rig, size_t size) {
    void *data = malloc(size);
    if (!data) rig->status = kq_out_of_memory();
    return data;
}

static float *random_floats(kq_rig *rig, size_t count, float centre, float spread) {
    float *floats = host_buffer(rig, count * sizeof *floats);
    for (size_t i = 0; floats && i < count; i++) floats[i] = centre + spread * kq_random_signed(&rig->random);
    return floats;
}

kq_port *kq_rig_port(kq_rig *rig, kq_port port) {
    port.rows = KQ_MAX(port.rows, 1);
    port.value = (kq_value){.width = port.width, .stride = (size_t)port.width + port.gap, .element = port.element};
    if (port.input) port.pool = random_floats(rig, (size_t)rig->pool_tokens * port.rows * port.width, 0, 2);
    rig->ports[rig->port_count] = port;
    return &rig->ports[rig->port_count++];
}

const kq_weight *kq_rig_weight(kq_rig *rig, const kq_format *format, int columns, int rows, int experts) {
    const int64_t weights = (int64_t)columns * rows * experts;
    uint8_t *blocks = host_buffer(rig, kq_row_bytes(format, weights));
    /* Results stay near 1, where a gate's SiLU hides nothing. */
    if (blocks) kq_random_blocks(format, blocks, weights, 1 / __builtin_sqrtf((float)columns), &rig->random);
    rig->weight_blocks[rig->weight_count] = blocks;
    rig->weights[rig->weight_count] = (kq_weight){"selftest", format, columns, rows, experts};
    return &rig->weights[rig->weight_count++];
}

const kq_vector *kq_rig_vector(kq_rig *rig, int length, float centre, float spread) {
    rig->vector_elements[rig->vector_count] = random_floats(rig, length, centre, spread);
    rig->vectors[rig->vector_count] = (kq_vector){"selftest", length};
    return &rig->vectors[rig->vector_count++];
}

bool kq_rig_over_outputs(const kq_rig *rig) {
    return rig->op.kind == KQ_OP_PICK || (rig->op.kind == KQ_OP_MATMUL && rig->op.matmul.outputs_only);
}

/* Guarded, and filled with 0xff: a NaN in every float format, and -1 as an index. */
static kq_status poisoned_block(kq_rig *rig, size_t size, void **data) {
    *data = NULL;
    if (!size) return KQ_OK;
    size = KQ_ROUND_UP(size, KQ_ALIGNMENT);
    KQ_TRY(rig->device->backend->allocate(rig->device, size, true, data));
    rig->blocks[rig->block_count].data = *data;
    rig->blocks[rig->block_count++].size = size;

    void *poison = malloc(size);
    if (!poison) return kq_out_of_memory();
    const kq_status status = rig->device->backend->write(rig->device, *data, memset(poison, 0xff, size), size);
    free(poison);
    return status;
}

/* In each kind of part that a loader may send: some rows, the remaining rows, and whole experts. */
static kq_status mount_weight(kq_rig *rig, kq_weight *weight) {
    const kq_backend *backend = rig->device->backend;
    KQ_TRY(poisoned_block(rig, backend->weight_bytes(rig->device, weight), &weight->data));
    const uint8_t *blocks = kq_rig_blocks(rig, weight);
    const size_t row_bytes = kq_row_bytes(weight->format, weight->columns);
    const int split = KQ_MIN(weight->rows, KQ_UPLOAD_ROWS);
    const kq_weight_part parts[] = {
        {0, 0, split, 1, blocks},
        {0, split, weight->rows - split, 1, blocks + split * row_bytes},
        {1, 0, weight->rows, weight->experts - 1, blocks + weight->rows * row_bytes},
    };
    for (size_t i = 0; i < KQ_COUNT(parts); i++)
        if (parts[i].rows && parts[i].experts) KQ_TRY(backend->upload(rig->device, weight, &parts[i]));
    return KQ_OK;
}

static kq_status mount_vector(kq_rig *rig, kq_vector *vector) {
    const size_t size = vector->length * sizeof(float);
    KQ_TRY(poisoned_block(rig, size, &vector->data));
    return rig->device->backend->write(rig->device, vector->data, kq_rig_elements(rig, vector), size);
}

static kq_status mount_port(kq_rig *rig, kq_port *port, int tokens) {
    const size_t elements = ((size_t)tokens * port->rows - 1) * port->value.stride + port->width;
    port->bytes = elements * (port->element == KQ_F32 ? 4 : 2);
    port->image = malloc(port->bytes);
    if (!port->image) return kq_out_of_memory();
    KQ_TRY(poisoned_block(rig, port->bytes, &port->value.data));
    if (port->unaligned) port->value.data = (char *)port->value.data + -port->bytes % KQ_ALIGNMENT;
    return KQ_OK;
}

static void unmount(kq_rig *rig) {
    if (!rig->device) return;
    const kq_backend *backend = rig->device->backend;
    if (rig->prepared && backend->forget) backend->forget(rig->device, &rig->schedule);
    for (int i = 0; i < rig->block_count; i++)
        backend->release(rig->device, rig->blocks[i].data, rig->blocks[i].size, true);
    for (int i = 0; i < rig->port_count; i++) {
        free(rig->ports[i].image);
        rig->ports[i].image = NULL;
    }
    rig->device = NULL;
    rig->prepared = false;
    rig->block_count = 0;
}

kq_status kq_rig_mount(kq_rig *rig, kq_device *device, kq_limits limits) {
    KQ_TRY(rig->status);
    unmount(rig);
    rig->device = device;
    const kq_backend *backend = device->backend;
    for (int i = 0; i < rig->weight_count; i++) KQ_TRY(mount_weight(rig, &rig->weights[i]));
    for (int i = 0; i < rig->vector_count; i++) KQ_TRY(mount_vector(rig, &rig->vectors[i]));
    for (int i = 0; i < rig->port_count; i++) KQ_TRY(mount_port(rig, &rig->ports[i], limits.tokens));
    if (rig->watch_ids) {
        void *flag;
        KQ_TRY(poisoned_block(rig, sizeof rig->bad_id, &flag));
        rig->op.matmul.bad_id = flag;
    }

    rig->op.memory_stride = KQ_ROUND_UP(backend->memory_bytes(device, &rig->op, limits.context), KQ_ALIGNMENT);
    KQ_TRY(poisoned_block(rig, rig->op.memory_stride * limits.sequences, &rig->op.memory));
    rig->schedule = (kq_schedule){.ops = &rig->op, .op_count = 1, .head = !kq_rig_over_outputs(rig), .limits = limits};
    KQ_TRY(poisoned_block(rig, backend->workspace_bytes(device, &rig->op, &limits), &rig->schedule.workspace));
    if (backend->prepare) KQ_TRY(backend->prepare(device, &rig->schedule));
    rig->prepared = true;
    return KQ_OK;
}

static void fill_row(kq_port *port, size_t row, const float *from) {
    for (int i = 0; i < port->width; i++)
        kq_store_element(port->element, port->image, row * port->value.stride + i, from[i]);
}

static kq_status write_port(kq_rig *rig, kq_port *port, int tokens, const int *sources) {
    if (port->output)
        for (size_t i = 0; i < port->bytes / 4; i++) port->image[i] = KQ_POISON_BITS;
    else memset(port->image, 0xff, port->bytes);
    for (int token = 0; port->input && token < tokens; token++)
        for (int row = 0; row < port->rows; row++)
            fill_row(port, (size_t)token * port->rows + row,
                     kq_port_token(port, sources[token]) + (size_t)row * port->width);
    return rig->device->backend->write(rig->device, port->value.data, port->image, port->bytes);
}

static kq_status run(kq_rig *rig, kq_batch batch, const int *sources) {
    int32_t *ids = calloc(batch.tokens, sizeof *ids);
    if (!ids) return kq_out_of_memory();
    for (int i = 0; rig->ids && i < batch.tokens; i++) ids[i] = rig->ids[sources[i]];
    batch.ids = ids;
    const kq_status status = rig->device->backend->run(rig->device, &rig->schedule, 0, &batch);
    free(ids);
    return status;
}

kq_status kq_rig_step(kq_rig *rig, kq_batch batch, const int *sources) {
    kq_device *device = rig->device;
    const kq_backend *backend = device->backend;
    for (int i = 0; i < rig->port_count; i++) KQ_TRY(write_port(rig, &rig->ports[i], batch.tokens, sources));
    rig->bad_id = 0;
    if (rig->watch_ids) KQ_TRY(backend->write(device, rig->op.matmul.bad_id, &rig->bad_id, sizeof rig->bad_id));

    KQ_TRY(run(rig, batch, sources));

    for (kq_port *port = rig->ports; port < rig->ports + rig->port_count; port++)
        if (port->output) KQ_TRY(backend->read(device, port->image, port->value.data, port->bytes));
    if (rig->watch_ids) KQ_TRY(backend->read(device, &rig->bad_id, rig->op.matmul.bad_id, sizeof rig->bad_id));
    return KQ_OK;
}

void kq_rig_free(kq_rig *rig) {
    unmount(rig);
    for (int i = 0; i < rig->port_count; i++) free(rig->ports[i].pool);
    for (int i = 0; i < rig->weight_count; i++) free(rig->weight_blocks[i]);
    for (int i = 0; i < rig->vector_count; i++) free(rig->vector_elements[i]);
}
