/* The memory plan. A program lives in one device allocation:
 *
 *     | constants, in the order the ops read them | each op's slots | values, packed by liveness | workspace |
 */
#pragma once

#include "program/program.h"

typedef struct {
    kq_limits limits;
    int checkpoints; /* further slots of each recurrent op, after the sequences' */
    /* Bytes, which stop at KQ_PLAN_LIMIT. */
    uint64_t constants, cache, state, saved_states, values, workspace, total;
} kq_plan;

#define KQ_PLAN_LIMIT ((uint64_t)1 << 62)

/* Sets the offset and size of every constant and value. It follows admission: a refused weight counts as nothing. */
kq_plan kq_plan_memory(kq_program *program, const kq_device *device, kq_limits limits, int checkpoints);

/* Points the program into `base`, which holds plan->total bytes, and gives each stage's schedule. The plan is the
 * program's latest. */
void kq_plan_place(kq_program *program, const kq_plan *plan, uint8_t *base, kq_schedule schedules[KQ_STAGES]);
