/* What the host and the firmware agree on: the chip's geometry, the map of a tile's memory, and the commands. */
#pragma once

#include "backend/attention_math.h"
#include "backend/delta_math.h"
#include "backend/tt/layout.h"
#include "program/op.h"

/* ---- Geometry, in the coordinates that the card's own firmware sets up ---- */

enum { KQ_TT_TILES = 120, KQ_TT_BANKS = 8, KQ_TT_PAGE = 4096 };

static inline uint32_t kq_tt_at(uint32_t x, uint32_t y) { return x | y << 6; }
static inline uint32_t kq_tt_x(uint32_t tile) { return tile & 63; }
static inline uint32_t kq_tt_y(uint32_t tile) { return tile >> 6; }

/* Columns 8 and 9 hold no Tensix tiles, and a P150 has 15 and 16 fused off. */
static inline uint32_t kq_tt_tile(uint32_t rank) {
    return kq_tt_at(rank % 12 + (rank % 12 < 7 ? 1 : 3), 2 + rank / 12);
}

/* GDDR is one flat space, whose pages are dealt out to the banks in turn. In a command, 0 stands for none. */
typedef uint64_t kq_tt_address;

static inline uint32_t kq_tt_bank_of(kq_tt_address address) { return address / KQ_TT_PAGE % KQ_TT_BANKS; }
static inline uint32_t kq_tt_in_bank(kq_tt_address address) {
    return address / KQ_TT_PAGE / KQ_TT_BANKS * KQ_TT_PAGE + address % KQ_TT_PAGE;
}

/* ---- A tile ---- */

#define KQ_TT_RESET_REGISTER 0xffb121b0u
#define KQ_TT_ALL_IN_RESET 0x47800u

/* The firmware starts at 0. firmware/link.ld maps the rest. */
enum { KQ_TT_MAILBOX = 0x2f000, KQ_TT_ROUTINES = 0x30000, KQ_TT_ROUTINE_ROOM = 0x50000 };

/* The address in a tile of a routine for its Tensix coprocessor. tensix/routines.h describes each. */
typedef uint32_t kq_tt_routine;

typedef struct {
    kq_tt_routine clear_dots, add_key_dots, add_value_dots, start_span, score, weigh, encode, merge;
} kq_tt_attention_routines;

typedef struct {
    kq_tt_routine start, clear, collect;
    kq_tt_attention_routines attention;
    kq_tt_routine recall, update, fold;
} kq_tt_common_routines;

/* Another tile can only add to a word that is aligned so. */
typedef struct {
    _Alignas(16) volatile uint32_t count;
} kq_tt_counter;

typedef struct {
    kq_tt_counter doorbell, done; /* of tile 0: the number of the last step asked for, and finished. Booting is 1 */
    kq_tt_counter stop;           /* not 0: go back into reset when idle */
    kq_tt_counter progress;       /* changes while the tile works */
    kq_tt_counter arrived, released, scratch;
    uint32_t rank, tiles, banks[KQ_TT_BANKS];
    kq_tt_common_routines routines;
    uint32_t codebooks; /* the firmware says where its own are */
} kq_tt_mailbox;

/* ---- Commands ---- */

typedef struct {
    kq_tt_address data;
    uint64_t stride; /* in bytes */
} kq_tt_value;

enum { KQ_TT_MAX_COLUMNS = 1 << 20 };

typedef struct {
    kq_tt_address data;
    int32_t rows, columns;
    uint32_t type, element; /* of its format */
    uint32_t storage;       /* a kq_tt_storage */
    kq_tt_routine expand, multiply;
} kq_tt_weight;

typedef struct {
    kq_tt_weight table;
    kq_tt_value output;
} kq_tt_embed;

typedef struct {
    kq_tt_weight weight, gate;
    kq_tt_address bias;
    kq_tt_value output;
    int32_t add;
} kq_tt_product;

typedef struct {
    kq_tt_value input;
    int32_t element, outputs_only, product_count;
    uint32_t families; /* of the weights, as a set */
    float epsilon;
    kq_tt_address norm;
    kq_tt_address squares;                       /* float [token][unit] */
    kq_tt_address prepared[KQ_FAMILY_FLOAT + 1]; /* kq_tt_activations [unit][token], or float [token][unit][256] */
    kq_tt_product products[KQ_MAX_PRODUCTS];
} kq_tt_matmul;

/* Up to this many tokens, a query's groups of positions go to different tiles. */
enum { KQ_TT_SPLIT_TOKENS = 4 };

typedef struct {
    _Alignas(64) float unit;
    int32_t finite;
    int16_t code[KQ_MAX_HEAD_SIZE];
} kq_tt_fixed_vector;

typedef struct {
    _Alignas(64) kq_softmax softmax;
    float weighted[KQ_MAX_HEAD_SIZE];
} kq_tt_attention_sums;

typedef struct {
    kq_tt_value query, key, value, output, memory;
    kq_tt_address query_norm, key_norm, rope_steps, balance;
    kq_tt_address vectors; /* kq_tt_fixed_vector [token][kv_head][key, value, its queries] */
    kq_tt_address parts;   /* kq_tt_attention_sums [token][head][group] */
    int32_t heads, kv_heads, head_size, gated, rope_pairs, rope_adjacent;
    float epsilon, rope_gain, scale;
} kq_tt_attention;

typedef struct {
    kq_tt_value qkv, gate, alpha, beta, output, memory;
    kq_tt_value mixed; /* the convolution's output */
    kq_tt_address filter, decay_rate, alpha_bias, norm;
    int32_t key_heads, value_heads, head_size;
    float epsilon;
} kq_tt_delta;

enum { KQ_TT_PICK_CHUNK = 2048 };

typedef struct {
    kq_tt_value logits, output;
    kq_tt_address ranks; /* uint64_t [output][chunk] */
    int32_t width;
} kq_tt_pick;

typedef struct {
    kq_tt_address to, from;
    uint64_t size;
} kq_tt_copy;

enum { KQ_TT_COPY = KQ_OP_KINDS };

typedef struct {
    _Alignas(64) int32_t kind; /* a kq_op_kind, or KQ_TT_COPY */
    union {
        kq_tt_embed embed;
        kq_tt_matmul matmul;
        kq_tt_attention attention;
        kq_tt_delta delta;
        kq_tt_pick pick;
        kq_tt_copy copy;
    };
} kq_tt_command;

/* Entry i is about token i, except that `output_token` is about output i and `run` about run i. */
typedef struct {
    int32_t id, slot, position, output_token;
    kq_run run;
} kq_tt_batch_entry;

/* What the doorbell starts. It lies at address 0. */
typedef struct {
    _Alignas(64) kq_tt_address commands;
    kq_tt_address entries;
    int32_t command_count, tokens, run_count, outputs;
    int32_t depth; /* the most positions that a token sees */
} kq_tt_step;
