/* The hub's API: which commit is main, and which files it has. */
#include <stdlib.h>
#include <string.h>

#include "remote.h"
#include "text.h"

enum { MAX_ANSWER_BYTES = 16 << 20, MAX_PAGES = 100 };

static bool collect(void *stream, const char *bytes, size_t size) {
    return (size_t)ftell(stream) + size <= MAX_ANSWER_BYTES && fwrite(bytes, 1, size, stream) == size;
}

static bool not_a_hub(http_client *client) {
    PRINT(client->error, "%s did not answer as a Hugging Face hub does; check HF_ENDPOINT and any proxy",
          client->origin);
    return false;
}

static json_t *get_json(http_client *client, const char *url) {
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    const bool received = stream && http_get(client, url, 0, collect, stream);
    if (stream) fclose(stream);
    json_t *answer = received ? json_loadb(text, size, 0, NULL) : NULL;
    if (!answer && (received || !stream)) not_a_hub(client);
    free(text);
    return answer;
}

static bool read_commit(hub_repository *repository, hub_listing *listing) {
    char url[URL_SIZE];
    PRINT(url, "%s/api/models/%s/revision/main", repository->client.endpoint, repository->name);
    json_t *answer = get_json(&repository->client, url);
    if (!answer) return false;
    const char *commit = json_string_value(json_object_get(answer, "sha"));
    const bool valid = is_hex(commit, COMMIT_DIGITS) && PRINT(listing->commit, "%s", commit);
    json_decref(answer);
    return valid || not_a_hub(&repository->client);
}

static bool read_page(http_client *client, const char *url, json_t *files) {
    json_t *page = get_json(client, url), *entry;
    if (!page) return false;
    bool valid = json_is_array(page);
    size_t index;
    json_array_foreach(page, index, entry) {
        const char *name = json_string_value(json_object_get(entry, "path"));
        const char *type = json_string_value(json_object_get(entry, "type"));
        if (type && !strcmp(type, "file") && is_safe_name(name)) valid &= !json_object_set(files, name, entry);
    }
    json_decref(page);
    return valid || not_a_hub(client);
}

bool remote_list(hub_repository *repository, hub_listing *listing) {
    http_client *client = &repository->client;
    *listing = (hub_listing){.files = json_object()};
    if (!read_commit(repository, listing)) return false;
    char url[URL_SIZE];
    PRINT(url, "%s/api/models/%s/tree/%s?recursive=true", client->endpoint, repository->name, listing->commit);
    for (int page = 0; page < MAX_PAGES; page++) {
        if (!read_page(client, url, listing->files)) return false;
        if (!client->next_page[0]) return true;
        PRINT(url, "%s", client->next_page);
    }
    PRINT(client->error, "its list of files has more than %d pages", MAX_PAGES);
    return false;
}
