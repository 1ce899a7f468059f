/* Byte-pair encoding: which neighbouring tokens join, and in what order. It serves both kinds of vocabulary. */
#pragma once

#include "base/list.h"
#include "text/vocabulary.h"

typedef struct {
    kq_token left, right, joined;
    uint32_t rank; /* the lowest joins first, the leftmost on a tie; 0 marks an empty slot */
} kq_merge;

typedef struct {
    kq_merge *slots; /* a hash table by pair */
    size_t slot_count;
} kq_merges;

/* `merges` starts zeroed, and free(merges->slots) ends it, after a failure too. */
kq_status kq_merges_load(const kq_file *file, const kq_vocabulary *vocabulary, kq_merges *merges);

/* Working memory, kept from word to word. It starts zeroed. */
typedef struct {
    KQ_LIST_OF(struct kq_link) links;
    KQ_LIST_OF(uint64_t) queue;
} kq_merge_scratch;

void kq_merge_scratch_free(kq_merge_scratch *scratch);

/* Joins the tokens from `first` to the end of the list, in place and in O(n log n). */
kq_status kq_merge_tokens(const kq_merges *merges, kq_merge_scratch *scratch, kq_token_list *tokens, size_t first);
