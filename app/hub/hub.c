/* From ORG/REPO[:QUANT] to a path. A model that is in the cache is used without asking the hub. Otherwise the hub says
 * what there is, and if it cannot be reached, anything in the cache that fits will do. */
#include "hub.h"

#include <ctype.h>
#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "choose.h"
#include "remote.h"
#include "support.h"
#include "text.h"

#define INDEX_FILE "model.safetensors.index.json"
#define SINGLE_FILE "model.safetensors"

enum { MAX_WORD = 96 };

typedef struct {
    hub_repository repository;
    char name[2 * MAX_WORD + 2];
    const char *quant; /* NULL if none was given */
    char mix[NAME_MAX / 2];
    char path[PATH_MAX]; /* the result */
} request;

/* Takes one part of the spec, by the hub's rules for a name. */
static bool take_word(const char **text, size_t most) {
    const char *word = *text;
    const size_t length = strspn(word, NAME_CHARACTERS);
    *text += length;
    return length && length <= most && word[0] != '.' && word[0] != '-' && !memmem(word, length, "--", 2);
}

static bool parse_spec(const char *spec, request *asked) {
    const char *at = spec;
    bool valid = take_word(&at, MAX_WORD) && *at++ == '/' && take_word(&at, MAX_WORD);
    if (valid) PRINT(asked->name, "%.*s", (int)(at - spec), spec);
    if (valid && *at == ':') {
        asked->quant = ++at;
        valid = take_word(&at, sizeof asked->mix - 1);
    }
    if (!valid || *at) return report_error("-hf takes ORG/REPO or ORG/REPO:QUANT, not %s", spec);
    asked->repository.name = asked->name;
    PRINT(asked->mix, "%s", asked->quant ? asked->quant : DEFAULT_QUANT);
    for (char *letter = asked->mix; *letter; letter++) *letter = (char)toupper((unsigned char)*letter);
    return true;
}

/* Opening the header finds a missing shard or a cut file, which the hub can then replace. */
static bool opens(const char *path) {
    kq_file *file;
    const bool opened = kq_file_open(path, &file) == KQ_OK;
    kq_file_close(file);
    return opened;
}

static void name_conversion(request *asked, const char *commit) {
    PRINT(asked->path, "%s/keepquant/%s/%s-%s.gguf", asked->repository.cache.folder, commit,
          strchr(asked->name, '/') + 1, asked->mix);
}

static bool find_cached(request *asked, const char *commit, bool strict) {
    const hub_cache *cache = &asked->repository.cache;
    json_t *files = cache_list(cache, commit);
    const char *name = choose_gguf(files, asked->quant, strict);
    if (name) cache_snapshot_path(cache, commit, name, asked->path);
    json_decref(files);
    if (name && opens(asked->path)) return true;
    name_conversion(asked, commit);
    return opens(asked->path);
}

static bool find_in_any_snapshot(request *asked) {
    char path[PATH_MAX];
    cache_snapshot_path(&asked->repository.cache, "", "", path);
    DIR *snapshots = opendir(path);
    bool found = false;
    for (const struct dirent *entry; snapshots && !found && (entry = readdir(snapshots));)
        found = is_hex(entry->d_name, COMMIT_DIGITS) && find_cached(asked, entry->d_name, false);
    if (snapshots) closedir(snapshots);
    return found;
}

static bool has_checkpoint(const json_t *files) {
    return json_object_get(files, "config.json") &&
           (json_object_get(files, INDEX_FILE) || json_object_get(files, SINGLE_FILE));
}

static bool download_weights(hub_repository *repository, const hub_listing *listing) {
    if (!json_object_get(listing->files, INDEX_FILE)) return remote_download(repository, listing, SINGLE_FILE);
    if (!remote_download(repository, listing, INDEX_FILE)) return false;
    char path[PATH_MAX];
    cache_snapshot_path(&repository->cache, listing->commit, INDEX_FILE, path);
    json_t *index = json_load_file(path, JSON_DECODE_INT_AS_REAL, NULL), *file;
    const char *tensor;
    bool complete = true;
    json_object_foreach(json_object_get(index, "weight_map"), tensor, file) {
        if (complete && json_is_string(file)) complete = remote_download(repository, listing, json_string_value(file));
    }
    json_decref(index);
    return complete;
}

static bool download_checkpoint(request *asked, const hub_listing *listing, const char *folder) {
    static const char *const optional[] = {"tokenizer_config.json", "generation_config.json", "chat_template.jinja",
                                           "chat_template.json"};
    hub_repository *repository = &asked->repository;
    if (!remote_download(repository, listing, "config.json")) return false;
    /* A dry run refuses an unsupported model or mix before its gigabytes are fetched. */
    if (kq_convert(folder, NULL, asked->mix, NULL, NULL) != KQ_OK) return report_error("%s", kq_last_error());
    for (size_t i = 0; i < COUNT(optional); i++)
        if (json_object_get(listing->files, optional[i]) && !remote_download(repository, listing, optional[i]))
            return false;
    return remote_download(repository, listing, "tokenizer.json") && download_weights(repository, listing);
}

/* `listing` is NULL to convert what the cache holds. */
static bool convert(request *asked, const char *commit, const hub_listing *listing) {
    char folder[PATH_MAX];
    cache_snapshot_path(&asked->repository.cache, commit, "", folder);
    name_conversion(asked, commit);
    if (listing && !download_checkpoint(asked, listing, folder)) return false;
    const int lock = make_parent_folders(asked->path) ? cache_lock(&asked->repository.cache, asked->mix) : -1;
    if (lock < 0) return false;
    const bool converted = opens(asked->path) || convert_with_progress(folder, asked->path, asked->mix) == KQ_OK;
    close(lock);
    return converted;
}

static bool download_gguf(request *asked, const hub_listing *listing, const char *first_shard) {
    char name[MAX_FILE_NAME + 1];
    for (int number = 1; number <= shard_count(first_shard); number++) {
        shard_name(first_shard, number, name, sizeof name);
        if (!remote_download(&asked->repository, listing, name)) return false;
    }
    cache_snapshot_path(&asked->repository.cache, listing->commit, first_shard, asked->path);
    return true;
}

static bool download_model(request *asked, const hub_listing *listing) {
    const char *name = choose_gguf(listing->files, asked->quant, false);
    if (name) return download_gguf(asked, listing, name);
    if (has_checkpoint(listing->files)) return convert(asked, listing->commit, listing);
    char offered[3000];
    list_ggufs(listing->files, offered, sizeof offered);
    if (!*offered)
        return report_error("%s has neither a GGUF model nor config.json with safetensors weights", asked->name);
    return report_error("%s has no %s model; after the colon, name the quantization of one of: %s", asked->name,
                        asked->mix, offered);
}

/* `commit` is the cache's main branch, or NULL. */
static bool make_do_offline(request *asked, const char *commit, const char *cause) {
    if (commit && find_cached(asked, commit, false)) return true;
    if (find_in_any_snapshot(asked)) return true;
    json_t *files = commit ? cache_list(&asked->repository.cache, commit) : NULL;
    const bool convertible = has_checkpoint(files);
    json_decref(files);
    return convertible ? convert(asked, commit, NULL) : report_error("cannot get %s: %s", asked->name, cause);
}

static bool is_offline(void) {
    const char *value = environment("HF_HUB_OFFLINE");
    return value &&
           (!strcmp(value, "1") || !strcasecmp(value, "true") || !strcasecmp(value, "yes") || !strcasecmp(value, "on"));
}

static bool resolve(request *asked) {
    hub_repository *repository = &asked->repository;
    char main_commit[COMMIT_DIGITS + 1], token[4096];
    const char *commit = cache_read_main(&repository->cache, main_commit) ? main_commit : NULL;
    if (commit && find_cached(asked, commit, true)) return true;
    if (is_offline()) return make_do_offline(asked, commit, "it is not in the cache, and HF_HUB_OFFLINE is set");

    hub_listing listing = {0};
    cache_read_token(token, sizeof token);
    const bool listed = http_open(&repository->client, token) && remote_list(repository, &listing);
    const bool found = listed ? download_model(asked, &listing) && cache_write_main(&repository->cache, listing.commit)
                              : make_do_offline(asked, commit, repository->client.error);
    json_decref(listing.files);
    http_close(&repository->client);
    return found;
}

bool hub_resolve(const char *spec, char **path) {
    request asked = {0};
    *path = NULL;
    if (!parse_spec(spec, &asked) || !cache_locate(asked.name, &asked.repository.cache) || !resolve(&asked))
        return false;
    *path = strdup(asked.path);
    return *path || report_error("out of host memory");
}
