/* Finds added tokens, such as <|im_end|> and <think>, which are cut out of a text before all else. */
#pragma once

#include "base/list.h"
#include "text/vocabulary.h"

/* A trie. Node 0 is unused, so that 0 means none. */
typedef struct {
    int32_t roots[256];
    KQ_LIST_OF(struct kq_trie_node) nodes;
} kq_added_tokens;

/* `added` starts zeroed, and free(added->nodes.items) ends it, after a failure too. */
kq_status kq_added_tokens_load(const kq_vocabulary *vocabulary, kq_added_tokens *added);

/* The leftmost added token, the longest if several start there, and its offset; or KQ_NO_TOKEN and the text's size. */
kq_token kq_added_tokens_find(const kq_added_tokens *added, kq_string text, bool with_control, size_t *offset);
