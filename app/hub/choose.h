/* Which of a repository's GGUF files a quantization's name means. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#define DEFAULT_QUANT "Q4_K_M"

/* The model's file or first shard, or NULL. `quant` may also be a file's name, or NULL for the default and, failing
 * that, the nearest to it. With `strict`, only a file that no other could beat is chosen, so part of a listing is
 * enough. */
const char *choose_gguf(json_t *files, const char *quant, bool strict);

/* The models on offer, for a message; empty if there is none. */
void list_ggufs(json_t *files, char *text, size_t size);

/* 1 for a file that is not split. */
int shard_count(const char *first_shard);
/* `number` counts from 1. */
void shard_name(const char *first_shard, int number, char *name, size_t size);
