/* The table of merges, and the priority queue that applies it. */
#include "text/merges.h"

#include <string.h>

#include "base/exact.h"
#include "base/random.h"

/* ---- The table ---- */

typedef KQ_LIST_OF(kq_merge) merge_list;

enum { PREFETCH_DISTANCE = 16 };

static size_t first_slot(const kq_merges *merges, kq_token left, kq_token right) {
    uint64_t pair = (uint64_t)left << 32 | (uint32_t)right;
    return (kq_random(&pair) >> 32) * merges->slot_count >> 32;
}

/* The pair's slot, or the empty one that it would take. */
static kq_merge *find_merge(const kq_merges *merges, kq_token left, kq_token right) {
    for (size_t index = first_slot(merges, left, right);; index++) {
        if (index == merges->slot_count) index = 0;
        kq_merge *slot = &merges->slots[index];
        if (!slot->rank || (slot->left == left && slot->right == right)) return slot;
    }
}

static kq_status index_merges(const merge_list *list, kq_merges *merges) {
    merges->slot_count = 2 * list->count + 1;
    merges->slots = calloc(merges->slot_count, sizeof *merges->slots);
    if (!merges->slots) return kq_out_of_memory();
    for (size_t i = 0; i < list->count; i++) {
        const kq_merge *merge = &list->items[i], *later = &list->items[KQ_MIN(i + PREFETCH_DISTANCE, list->count - 1)];
        __builtin_prefetch(&merges->slots[first_slot(merges, later->left, later->right)], 1);
        *find_merge(merges, merge->left, merge->right) = *merge;
    }
    return KQ_OK;
}

/* Records that the two sides of `cut` join. A merge that involves anything but normal tokens can never apply. */
static kq_status add_merge(merge_list *merges, const kq_vocabulary *vocabulary, kq_string bytes, size_t cut,
                           uint32_t rank) {
    const kq_merge merge = {
        .left = kq_vocabulary_find(vocabulary, bytes.data, cut),
        .right = kq_vocabulary_find(vocabulary, bytes.data + cut, bytes.size - cut),
        .joined = kq_vocabulary_find(vocabulary, bytes.data, bytes.size),
        .rank = rank,
    };
    if (merge.left == KQ_NO_TOKEN || merge.right == KQ_NO_TOKEN || merge.joined == KQ_NO_TOKEN) return KQ_OK;
    KQ_TRY(kq_list_reserve(merges, 1));
    merges->items[merges->count++] = merge;
    return KQ_OK;
}

/* A byte-level file lists its merges in order, each as two tokens with a space between. */
static kq_status load_listed(const kq_file *file, const kq_vocabulary *vocabulary, merge_list *merges) {
    const kq_gguf_value *list;
    KQ_TRY(kq_tokenizer_value(file, "tokenizer.ggml.merges", &list));
    for (size_t i = 0; i < list->count; i++) {
        kq_string line;
        KQ_TRY(kq_gguf_string(list, i, &line));
        const char *space = memchr(line.data, ' ', line.size);
        if (!space || line.size > KQ_MAX_TOKEN_BYTES + 1)
            return kq_fail(KQ_ERROR_FORMAT, "entry %zu of %s is not two tokens with a space between", i, list->key);

        char bytes[KQ_MAX_TOKEN_BYTES];
        const kq_string left = {line.data, space - line.data}, right = {space + 1, line.size - left.size - 1};
        const size_t cut = kq_unspell(vocabulary->spelling, left, bytes);
        const size_t size = cut + kq_unspell(vocabulary->spelling, right, bytes + cut);
        KQ_TRY(add_merge(merges, vocabulary, (kq_string){bytes, size}, cut, (uint32_t)i + 1));
    }
    return KQ_OK;
}

/* In SentencePiece any two tokens join if they spell a third, the highest score first. */
static kq_status load_scored(const kq_file *file, const kq_vocabulary *vocabulary, merge_list *merges) {
    const kq_gguf_value *scores;
    KQ_TRY(kq_tokenizer_value(file, "tokenizer.ggml.scores", &scores));
    for (kq_token token = 0; token < vocabulary->count; token++) {
        if (vocabulary->kinds[token] != KQ_TOKEN_NORMAL) continue;
        double score;
        KQ_TRY(kq_gguf_real(scores, token, &score));
        const uint32_t rank = -kq_order_key((float)score);
        const kq_string bytes = kq_vocabulary_bytes(vocabulary, token);
        for (size_t cut = 1; cut < bytes.size; cut++) KQ_TRY(add_merge(merges, vocabulary, bytes, cut, rank));
    }
    return KQ_OK;
}

kq_status kq_merges_load(const kq_file *file, const kq_vocabulary *vocabulary, kq_merges *merges) {
    merge_list list = {0};
    kq_status status =
        (vocabulary->spelling == KQ_SPELLING_BYTE_LEVEL ? load_listed : load_scored)(file, vocabulary, &list);
    if (status == KQ_OK) status = index_merges(&list, merges);
    free(list.items);
    return status;
}

/* ---- Applying it ---- */

/* A token's neighbours, and its merge with the next one. A rank of 0 means none, or that the token is gone. */
struct kq_link {
    int32_t previous, next;
    kq_token joined;
    uint32_t rank;
};

/* The queue is a binary min-heap of rank << 32 | position. An entry is stale if its link's rank has changed. */
typedef struct {
    const kq_merges *merges;
    kq_token *tokens;
    struct kq_link *links;
    int32_t count;
    uint64_t *queue;
    size_t queued;
} linked_word;

static void push(linked_word *word, uint64_t entry) {
    size_t at = word->queued++;
    for (; at && word->queue[(at - 1) / 2] > entry; at = (at - 1) / 2) word->queue[at] = word->queue[(at - 1) / 2];
    word->queue[at] = entry;
}

static uint64_t pop(linked_word *word) {
    uint64_t *queue = word->queue;
    const uint64_t lowest = queue[0], last = queue[--word->queued];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < word->queued; at = child) {
        child += queue[child + 1] < queue[child];
        if (last <= queue[child]) break;
        queue[at] = queue[child];
    }
    queue[at] = last;
    return lowest;
}

static void offer_pair(linked_word *word, int32_t position) {
    struct kq_link *link = &word->links[position];
    link->rank = 0;
    if (link->next == word->count) return;
    const kq_merge *merge = find_merge(word->merges, word->tokens[position], word->tokens[link->next]);
    link->rank = merge->rank;
    link->joined = merge->joined;
    if (merge->rank) push(word, (uint64_t)merge->rank << 32 | (uint32_t)position);
}

static void join_pair(linked_word *word, int32_t position) {
    struct kq_link *link = &word->links[position], *gone = &word->links[link->next];
    word->tokens[position] = link->joined;
    gone->rank = 0;
    link->next = gone->next;
    if (link->next < word->count) word->links[link->next].previous = position;
    if (position) offer_pair(word, link->previous);
    offer_pair(word, position);
}

kq_status kq_merge_tokens(const kq_merges *merges, kq_merge_scratch *scratch, kq_token_list *tokens, size_t first) {
    const size_t count = tokens->count - first;
    if (count < 2) return KQ_OK;
    KQ_TRY(kq_list_reserve(&scratch->links, count));
    KQ_TRY(kq_list_reserve(&scratch->queue, 2 * count)); /* a join takes one entry and adds up to two */
    linked_word word = {merges, tokens->items + first, scratch->links.items, (int32_t)count, scratch->queue.items, 0};

    for (int32_t position = 0; position < word.count; position++) {
        word.links[position] = (struct kq_link){.previous = position - 1, .next = position + 1};
        offer_pair(&word, position);
    }
    while (word.queued) {
        const uint64_t entry = pop(&word);
        if (word.links[(uint32_t)entry].rank == entry >> 32) join_pair(&word, (int32_t)entry);
    }

    tokens->count = first;
    for (int32_t position = 0; position < word.count; position = word.links[position].next)
        tokens->items[tokens->count++] = word.tokens[position];
    return KQ_OK;
}

void kq_merge_scratch_free(kq_merge_scratch *scratch) {
    free(scratch->links.items);
    free(scratch->queue.items);
}
