/* A network being built: the file's metadata and tensors, checked and turned into a program's constants.
 *
 * Keys are given without the architecture's prefix, and inside a layer, tensors without "blk.N.". A key that holds an
 * array gives the current layer's element. After a failure (see program.h) sizes read as 1. */
#pragma once

#include <string.h>

#include "gguf/gguf.h"
#include "program/program.h"

enum { KQ_NO_LAYER = -1, KQ_REQUIRED = -1, KQ_MAX_SIZE = 1 << 24 };

typedef struct {
    kq_program *program;
    const kq_file *file;
    const char *architecture;
    int layers, width, trained_context;
    float epsilon;
    int layer;
    const kq_weight *embedding, *output;
    const kq_vector *rope_divisors; /* or NULL */
} kq_net;

#define kq_net_fail(net, ...) kq_program_fail((net)->program, __VA_ARGS__)

/* Moves to the first or the next layer; false, and outside the layers again, after the last or a failure. */
bool kq_next_layer(kq_net *net);

/* `fallback` stands for an absent key, unless it is KQ_REQUIRED. */
int kq_net_integer(kq_net *net, const char *key, int fallback);    /* from 0 to KQ_MAX_SIZE */
int kq_net_size(kq_net *net, const char *key, int fallback);       /* from 1 */
double kq_net_real(kq_net *net, const char *key, double fallback); /* finite and not negative */
kq_string kq_net_string(kq_net *net, const char *key, const char *fallback);
/* count * size, which must be a size too. */
int kq_net_times(kq_net *net, int count, int size);

/* NULL if absent. */
const kq_gguf_tensor *kq_net_find(const kq_net *net, const char *name);

/* Rows, or a vector's elements, out of a tensor that fuses several. */
typedef struct {
    int first, count, total;
} kq_slice;

static inline kq_slice kq_whole(int count) { return (kq_slice){0, count, count}; }

const kq_weight *kq_net_experts(kq_net *net, const char *name, int columns, int rows, int experts);
/* The tensor `name`, unless the file has `fused`: then these rows of that. */
const kq_weight *kq_net_part(kq_net *net, const char *name, const char *fused, int columns, kq_slice rows, int experts);
const kq_weight *kq_net_matrix(kq_net *net, const char *name, int columns, int rows);
/* Half 0 or 1 of each row of a matrix with twice `columns`. */
const kq_weight *kq_net_half(kq_net *net, const char *name, int columns, int rows, int half);
const kq_vector *kq_net_vector(kq_net *net, const char *name, int length);
/* A small matrix, read as a vector of its rows. */
const kq_vector *kq_net_table(kq_net *net, const char *name, int columns, int rows);
/* NULL if absent. */
const kq_vector *kq_net_optional(kq_net *net, const char *name, kq_slice elements);
