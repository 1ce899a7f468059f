/* One repository's place in the Hugging Face cache, laid out as huggingface_hub does:
 *
 *   models--ORG--REPO/blobs/CHECKSUM
 *                     snapshots/COMMIT/NAME       a link to the blob
 *                     refs/main                   holds the commit
 *                     keepquant/COMMIT/NAME.gguf  our conversions
 *   .locks/models--ORG--REPO/CHECKSUM.lock
 *
 * The functions that change it print the cause of a failure. */
#pragma once

#include <jansson.h>
#include <limits.h>
#include <stdbool.h>

/* With these limits every path fits PATH_MAX. */
enum { MAX_FILE_NAME = 1024, COMMIT_DIGITS = 40 };

typedef struct {
    char folder[PATH_MAX / 2], locks[PATH_MAX / 2];
} hub_cache;

/* The files of one commit, on the hub or in the cache: a JSON object by name. */
typedef struct {
    char commit[COMMIT_DIGITS + 1];
    json_t *files;
} hub_listing;

bool cache_locate(const char *repository, hub_cache *cache);

/* HF_TOKEN, or what `hf auth login` saved, or else empty. */
void cache_read_token(char *token, size_t size);

/* Whether a file's name stays inside the folder that it is appended to. */
bool is_safe_name(const char *name);

void cache_snapshot_path(const hub_cache *cache, const char *commit, const char *name, char path[PATH_MAX]);

bool cache_read_main(const hub_cache *cache, char commit[COMMIT_DIGITS + 1]);
bool cache_write_main(const hub_cache *cache, const char *commit);

/* The files that the cache holds of a commit. NULL if memory runs out. */
json_t *cache_list(const hub_cache *cache, const char *commit);

bool make_parent_folders(const char *path);

/* Waits for the lock. Returns a descriptor to close, or -1. */
int cache_lock(const hub_cache *cache, const char *name);

bool cache_link(const char *snapshot_path, const char *name, const char *checksum);
