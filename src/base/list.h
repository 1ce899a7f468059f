/* Arrays that grow by doubling. A zeroed one is empty, and free(list.items) ends it. */
#pragma once

#include <stdlib.h>

#include "base/compiler.h"
#include "base/error.h"

#define KQ_LIST_OF(type)    \
    struct {                \
        type *items;        \
        size_t count, room; \
    }

typedef KQ_LIST_OF(kq_token) kq_token_list;

/* Returns `items` as they were if they cannot grow. */
static inline void *kq_list_grow(void *items, size_t *room, size_t needed, size_t item_size) {
    if (needed <= *room) return items;
    const size_t new_room = KQ_MAX(needed, 2 * *room);
    void *grown = reallocarray(items, new_room, item_size);
    if (!grown) return items;
    *room = new_room;
    return grown;
}

/* Makes room for `more` items past the count, and yields a kq_status. */
#define kq_list_reserve(list, more)                                                                             \
    ((list)->items = kq_list_grow((list)->items, &(list)->room, (list)->count + (more), sizeof *(list)->items), \
     (list)->count + (more) <= (list)->room ? KQ_OK : kq_out_of_memory())
