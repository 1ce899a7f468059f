/* A model as a flat list of ops, with the constants and values they name, and the calls that build one.
 *
 * The first failure sticks in `status`. Later calls then do nothing and return placeholders, so that a model's code
 * needs no checks of its own. */
#pragma once

#include "backend/backend.h"
#include "base/error.h"

/* Part of a tensor in a file. */
typedef struct {
    uint32_t type;
    const kq_format *format; /* NULL if this build lacks the type: admission refuses it */
    const uint8_t *data;     /* of the whole tensor, as are `size` and `elements` */
    size_t size;
    int64_t elements;
    int64_t first;       /* the part's first row, or a vector's first element */
    int64_t expert_rows; /* rows from one matrix of the tensor to the next */
    int skipped_rows;    /* of the tensor, after each of the part's */
} kq_origin;

/* Computes a vector that no tensor holds. It runs at load, and may read weights. */
typedef kq_status kq_derivation(const void *recipe, int length, void *elements);

/* A weight or a vector. Ops point at its first member. */
typedef struct kq_constant {
    union {
        kq_weight weight;
        kq_vector vector;
    };
    bool is_vector;
    kq_origin origin;
    kq_derivation *derive;
    const void *recipe;
    const kq_weight *whole; /* of a view, which has no memory of its own and is not in the program's list */

    bool embedded, multiplied;     /* by some op */
    const kq_kernel *kernel;       /* from admission: the matmul's if it has one */
    bool refused;                  /* from admission */
    size_t offset, size;           /* from the plan */
    struct kq_constant *next;      /* in the program */
    struct kq_constant *next_part; /* of the same tensor */
} kq_constant;

/* A value. Ops point at its first member. */
typedef struct kq_buffer {
    kq_value value;
    int number;
    int rows;                    /* for each token; 0 for one row for each output */
    int first_op, last_op;       /* that name it */
    size_t offset, size;         /* from the plan */
    struct kq_buffer *next;      /* in the program */
    struct kq_buffer *next_live; /* for the plan */
} kq_buffer;

/* Consecutive ops that run as one schedule. */
typedef struct {
    int first, head, end;   /* `head` is as in kq_schedule */
    const kq_value *hidden; /* the residual stream that the stage leaves */
    const kq_vector *norm;  /* that a head applies to `hidden` */
    const kq_value *logits, *picks;
} kq_stage;

/* A program is the model, and perhaps an MTP block, which is followed by either of its two heads. */
typedef enum { KQ_STAGE_MODEL, KQ_STAGE_DRAFT, KQ_STAGE_SHORT_HEAD, KQ_STAGE_WHOLE_HEAD, KQ_STAGES } kq_stage_id;

typedef struct {
    kq_status status;
    bool expand, byte_cache, journals, wants_mtp;
    kq_op *ops;
    int op_count, op_room;
    kq_stage stages[KQ_STAGES];
    int stage_count;
    const kq_value *draft_input; /* the hidden states that the MTP block starts from */
    kq_constant *constants, *last_constant;
    kq_buffer *buffers, *last_buffer;
    void *tensors;     /* a search tree of constants by name */
    void *allocations; /* a list of all that kq_program_keep gave */
} kq_program;

static inline kq_constant *kq_constant_of(const void *weight_or_vector) { return (kq_constant *)weight_or_vector; }
static inline kq_buffer *kq_buffer_of(const kq_value *value) { return (kq_buffer *)value; }
static inline const char *kq_constant_name(const kq_constant *constant) {
    return constant->is_vector ? constant->vector.name : constant->weight.name;
}

#define kq_program_fail(program, ...) ((program)->status = (program)->status ? (program)->status : kq_fail(__VA_ARGS__))

/* A program starts zeroed. This frees what it holds. */
void kq_program_clear(kq_program *program);

/* A copy that lasts as long as the program; NULL after a failure. */
void *kq_program_keep(kq_program *program, const void *data, size_t size);

/* Names must outlive the program. */
const kq_weight *kq_program_weight(kq_program *program, const char *name, kq_origin origin, int columns, int rows,
                                   int experts);
/* A view of a matrix's first rows: all, or a multiple of KQ_UPLOAD_ROWS. The program must also multiply by the whole.
 */
const kq_weight *kq_program_first_rows(kq_program *program, const kq_weight *whole, int rows);
const kq_vector *kq_program_vector(kq_program *program, const char *name, kq_origin origin, int length);
const kq_vector *kq_program_derived(kq_program *program, const char *name, int length, kq_derivation *derive,
                                    const void *recipe, size_t recipe_size);
/* `rows` is as in kq_buffer. */
const kq_value *kq_program_value(kq_program *program, int width, int rows);
void kq_program_add(kq_program *program, kq_op op);
/* Declares the ops from the route at `first` on to be one mixture of experts. */
void kq_program_end_mixture(kq_program *program, int first);
/* Makes a stage of the ops that were added since the last one. */
void kq_program_end_stage(kq_program *program, kq_stage stage);

/* The first part of the tensor with this name, or NULL if the program does not read it. */
const kq_constant *kq_program_find(const kq_program *program, const char *name);

/* A weight's first block in its file. */
const uint8_t *kq_weight_blocks(const kq_weight *weight);
/* A vector's elements on the host, decoded or derived; NULL for no vector. The caller frees them. */
kq_status kq_vector_elements(const kq_vector *vector, void **elements);
