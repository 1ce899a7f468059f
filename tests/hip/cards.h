/* A stand-in for HIP's library that describes the cards a test gives it, and can run nothing. */
#pragma once

#include <stddef.h>

typedef struct {
    const char *name, *architecture;
    int integrated;
    size_t total_bytes, free_bytes;
} mock_card;

/* A list that ends with a card without a name. */
extern const mock_card *mock_cards;
