/* A weight that the load left in its file, for its back end to read when a step needs it. */
#pragma once

#include "program/op.h"
#include "program/reader.h"

struct kq_deferred {
    kq_block_reader *read;
    const void *file;
    const uint8_t *blocks; /* only an address for `read`: touching it could fault */
    size_t expert_stride;
    int rows; /* of each matrix. A view of its first rows shares this struct */

    /* The back end's own, which start as zeros. */
    _Atomic int error;
    int resident;
    int32_t places[]; /* [experts] */
};
