/* The trie of added tokens. */
#include "text/added.h"

#include "text/unicode.h"

struct kq_trie_node {
    int32_t child, sibling;
    kq_token token; /* that ends here */
    char byte;
    bool is_control;
};

static kq_status insert(kq_added_tokens *added, kq_string bytes, kq_token token, bool is_control) {
    if (!bytes.size) return KQ_OK;
    KQ_TRY(kq_list_reserve(&added->nodes, bytes.size));
    struct kq_trie_node *nodes = added->nodes.items, *node = nodes;
    int32_t *link = &added->roots[(uint8_t)bytes.data[0]];
    for (size_t i = 0; i < bytes.size; i++, link = &node->child) {
        while (*link && nodes[*link].byte != bytes.data[i]) link = &nodes[*link].sibling;
        if (!*link) {
            *link = (int32_t)added->nodes.count++;
            nodes[*link] = (struct kq_trie_node){.token = KQ_NO_TOKEN, .byte = bytes.data[i]};
        }
        node = &nodes[*link];
    }
    node->token = token;
    node->is_control = is_control;
    return KQ_OK;
}

kq_status kq_added_tokens_load(const kq_vocabulary *vocabulary, kq_added_tokens *added) {
    added->nodes.count = 1;
    for (kq_token token = 0; token < vocabulary->count; token++) {
        const kq_token_kind kind = vocabulary->kinds[token];
        if (kind != KQ_TOKEN_USER_DEFINED && !kq_kind_is_control(kind)) continue;
        const kq_string bytes = kq_vocabulary_bytes(vocabulary, token);
        /* One that is not whole characters would cut a text inside a character. */
        if (kq_utf8_check(bytes) != KQ_OK) return kq_fail(KQ_ERROR_FORMAT, "added token %d is not valid UTF-8", token);
        KQ_TRY(insert(added, bytes, token, kq_kind_is_control(kind)));
    }
    return KQ_OK;
}

kq_token kq_added_tokens_find(const kq_added_tokens *added, kq_string text, bool with_control, size_t *offset) {
    kq_token longest = KQ_NO_TOKEN;
    size_t start = 0;
    for (; start < text.size; start++) {
        int32_t index = added->roots[(uint8_t)text.data[start]];
        for (size_t at = start; index && at < text.size;) {
            const struct kq_trie_node *node = &added->nodes.items[index];
            if (node->byte != text.data[at]) {
                index = node->sibling;
                continue;
            }
            if (node->token != KQ_NO_TOKEN && (with_control || !node->is_control)) longest = node->token;
            index = node->child;
            at++;
        }
        if (longest != KQ_NO_TOKEN) break;
    }
    *offset = start;
    return longest;
}
