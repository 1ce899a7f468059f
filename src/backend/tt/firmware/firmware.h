/* The firmware runs on one core of each tile. All tiles walk the same commands, share out each phase's jobs, and meet
 * at a barrier after it. Data between phases lives in GDDR. */
#pragma once

#include "backend/tt/abi.h"

static inline void *at_address(uintptr_t address) { return (void *)address; } /* NOLINT(performance-no-int-to-ptr) */

#define MAILBOX ((kq_tt_mailbox *)at_address(KQ_TT_MAILBOX))
#define BUFFER static _Alignas(64) /* as direct transfers need */

void *memcpy(void *to, const void *from, size_t size);
void *memset(void *to, int byte, size_t size);

/* ---- tile.c has every wait of the core ---- */

void start_network(void);

/* These need both ends aligned alike, to 64 bytes for loads and 16 for stores, and run until `finish_transfers`. */
void begin_load(void *to, kq_tt_address from, size_t size);
void begin_store(kq_tt_address to, const void *from, size_t size);
void finish_transfers(void);
/* At any alignment. They finish all transfers. */
void load(void *to, kq_tt_address from, size_t size);
void store(kq_tt_address to, const void *from, size_t size);

/* Runs a routine of tensix/routines.h to its end. */
void call(kq_tt_routine routine, const void *values, const void *first, uintptr_t second);

/* Every tile has finished its transfers before any goes on. */
void barrier(void);
/* Returns the step's number. */
uint32_t await_doorbell(void);

/* This tile's share of a phase's next `count` jobs. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `job` is a name */
#define FOR_JOBS(job, count) \
    for (int job##s = (count), job = first_job(job##s); job < job##s; job += (int)MAILBOX->tiles)
/* NOLINTEND(bugprone-macro-parentheses) */
int first_job(int count);

/* ---- The step ---- */

extern kq_tt_step step;
kq_tt_batch_entry batch_entry(int index);

static inline kq_tt_address element_at(kq_tt_value value, int row, int column) {
    return value.data + (uint32_t)row * value.stride + (uint64_t)column * sizeof(float);
}

static inline float load_float(kq_tt_address from) {
    float x;
    load(&x, from, sizeof x);
    return x;
}

/* Room for the large buffers of one op at a time. */
enum { ARENA_BYTES = 320 << 10 };
extern uint8_t arena[ARENA_BYTES];
#define IN_ARENA(type) ((void)sizeof(char[sizeof(type) <= ARENA_BYTES ? 1 : -1]), (type *)arena)

/* ---- vectors.c ---- */

/* The pairwise tree of the numerics contract. It overwrites x. */
float tree_sum(float *x, int count);
float sum_of_squares(const float *x, int count); /* of at most KQ_TT_UNIT */
/* x = x * factor * weight, for at most KQ_TT_UNIT elements. */
void apply_norm(float *x, int count, float factor, kq_tt_address weight);
void rms_norm(float *x, int count, kq_tt_address weight, float epsilon);
void load_elements(float *to, kq_element element, kq_tt_address row, int first, int count); /* at most KQ_TT_UNIT */

/* ---- weights.c ---- */

/* NULL for a float format. */
const kq_codec *codec_of(const kq_tt_weight *weight);
kq_tt_address float_row(const kq_tt_weight *weight, int row);
void begin_fetch(const kq_tt_weight *weight, const kq_codec *codec, int band, int unit, kq_tt_packed_unit *to);

typedef struct {
    kq_decoded decoded;
    kq_factors factors[2]; /* for each half */
} decoded_group;

/* A wide format's factors are set by group 0 only. */
void decode_group(const kq_tt_weight *weight, const kq_codec *codec, const kq_tt_packed_unit *unit, int row, int group,
                  decoded_group *out);

/* ---- The ops ---- */

/* The vector unit takes subnormals for zero. With factors that are zero or at least these, every term of a product is a
 * whole multiple of 2^-126, and so is every sum of terms. */
#define LEAST_WEIGHT_FACTOR 0x1p-30f
#define LEAST_INPUT_FACTOR 0x1p-70f
static inline bool is_tiny(float factor, float least) { return kq_magnitude_bits(factor) - 1 < kq_bits_of(least) - 1; }

void prepare_input(const kq_tt_matmul *op, int tokens);
void run_matmul(const kq_tt_matmul *op);
void run_embed(const kq_tt_embed *op);
void run_attention(const kq_tt_attention *op);
void run_delta(const kq_tt_delta *op);
