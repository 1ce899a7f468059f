/* One op on one device, with guarded buffers and poison in every byte that the op has no business reading.
 *
 * Declare the operands, which start with random contents, and point `op` at them. The inputs hold a pool of tokens on
 * the host. The rig can then be mounted on any device, and each step runs a batch drawn from that pool. */
#pragma once

#include "backend/backend.h"

/* What an output holds before a step: a signalling NaN, which no arithmetic produces. */
#define KQ_POISON_BITS 0xffa5a5a5u

/* A kq_value, and its contents on the host. */
typedef struct {
    const char *name;
    int width;
    int rows;       /* for each token; 0 for 1 */
    int gap;        /* elements between rows */
    bool unaligned; /* the last row ends at the guard, wherever that puts the first */
    kq_element element;
    bool input, output, integers;

    /* The rig sets the rest. */
    kq_value value;
    float *pool;     /* of an input: [token][row][width]; int32_t if `integers` */
    uint32_t *image; /* the device's buffer, as a step left it */
    size_t bytes;
} kq_port;

enum { KQ_RIG_OPERANDS = 2 * KQ_MAX_PRODUCTS, KQ_RIG_BLOCKS = 3 * KQ_RIG_OPERANDS + 3 };

typedef struct {
    int pool_tokens;
    uint64_t random;
    kq_status status; /* of the declarations; after a failure their host buffers may be NULL */
    kq_op op;
    const int32_t *ids; /* for an embed op: [pool_tokens] */
    bool watch_ids;     /* whether to give a matmul a bad_id flag */
    int32_t bad_id;     /* that flag, as a step left it */

    int port_count, weight_count, vector_count;
    kq_port ports[KQ_RIG_OPERANDS];
    kq_weight weights[KQ_RIG_OPERANDS];
    uint8_t *weight_blocks[KQ_RIG_OPERANDS];
    kq_vector vectors[KQ_RIG_OPERANDS];
    float *vector_elements[KQ_RIG_OPERANDS];

    kq_device *device; /* NULL unless mounted */
    kq_schedule schedule;
    bool prepared;
    int block_count;
    struct {
        void *data;
        size_t size;
    } blocks[KQ_RIG_BLOCKS];
} kq_rig;

kq_port *kq_rig_port(kq_rig *rig, kq_port port);
const kq_weight *kq_rig_weight(kq_rig *rig, const kq_format *format, int columns, int rows, int experts);
/* Elements are uniform within `spread` of `centre`. */
const kq_vector *kq_rig_vector(kq_rig *rig, int length, float centre, float spread);

/* The host's copies, which may be changed until the rig is mounted. */
static inline uint8_t *kq_rig_blocks(const kq_rig *rig, const kq_weight *weight) {
    return rig->weight_blocks[weight - rig->weights];
}

static inline float *kq_rig_elements(const kq_rig *rig, const kq_vector *vector) {
    return rig->vector_elements[vector - rig->vectors];
}

static inline float *kq_port_token(const kq_port *port, int token) {
    return port->pool + (size_t)token * port->rows * port->width;
}

/* A row of an output, after a step. */
static inline const uint32_t *kq_port_result(const kq_port *port, int row) {
    return port->image + (size_t)row * port->value.stride;
}

/* Whether the op's rows are a batch's outputs, and not its tokens. */
bool kq_rig_over_outputs(const kq_rig *rig);

/* Unmounts first. Op memory and the workspace start poisoned. */
kq_status kq_rig_mount(kq_rig *rig, kq_device *device, kq_limits limits);
/* Row i of the batch is token sources[i] of the pool. The rig supplies batch.ids. */
kq_status kq_rig_step(kq_rig *rig, kq_batch batch, const int *sources);
void kq_rig_free(kq_rig *rig);
