#include "cache.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support.h"
#include "text.h"

/* The variable's folder with `rest` appended, if it is set. A leading ~ is the home folder, as for huggingface_hub. */
static bool from_variable(const char *name, const char *rest, char path[PATH_MAX]) {
    const char *value = environment(name), *home = environment("HOME");
    if (!value) return false;
    const bool in_home = home && (starts_with(value, "~/") || !strcmp(value, "~"));
    print_into(path, PATH_MAX, "%s%s%s", in_home ? home : "", value + in_home, rest);
    return true;
}

static bool in_hub_home(const char *name, char path[PATH_MAX]) {
    char home[PATH_MAX];
    return (from_variable("HF_HOME", "", home) || from_variable("XDG_CACHE_HOME", "/huggingface", home) ||
            from_variable("HOME", "/.cache/huggingface", home)) &&
           print_into(path, PATH_MAX, "%s/%s", home, name);
}

bool cache_locate(const char *repository, hub_cache *cache) {
    char root[PATH_MAX], name[NAME_MAX + 1];
    if (!from_variable("HF_HUB_CACHE", "", root) && !from_variable("HUGGINGFACE_HUB_CACHE", "", root) &&
        !in_hub_home("hub", root))
        return report_error("there is no home folder to keep models in; set HF_HOME");
    const int owner = (int)strcspn(repository, "/");
    PRINT(name, "models--%.*s--%s", owner, repository, repository + owner + 1);
    return (PRINT(cache->folder, "%s/%s", root, name) && PRINT(cache->locks, "%s/.locks/%s", root, name)) ||
           report_error("the path of the Hugging Face cache is too long");
}

static void trim(char *text) {
    static const char blanks[] = " \t\r\n";
    const size_t start = strspn(text, blanks);
    size_t end = strlen(text);
    while (end > start && strchr(blanks, text[end - 1])) end--;
    memmove(text, text + start, end - start);
    text[end - start] = 0;
}

/* Empty if the file cannot be read. */
static void read_first_line(const char *path, char *text, size_t size) {
    FILE *file = fopen(path, "re");
    if (!file || !fgets(text, (int)size, file)) text[0] = 0;
    if (file) fclose(file);
    trim(text);
}

void cache_read_token(char *token, size_t size) {
    char path[PATH_MAX];
    print_into(token, size, "%s", environment("HF_TOKEN") ? environment("HF_TOKEN") : "");
    trim(token);
    if (!*token && (from_variable("HF_TOKEN_PATH", "", path) || in_hub_home("token", path)))
        read_first_line(path, token, size);
}

bool is_safe_name(const char *name) {
    if (!name || strlen(name) > MAX_FILE_NAME || has_control(name) || strchr(name, '\\')) return false;
    for (const char *part = name;; part++) {
        const size_t length = strcspn(part, "/");
        if (strspn(part, ".") == length) return false;
        part += length;
        if (!*part) return true;
    }
}

void cache_snapshot_path(const hub_cache *cache, const char *commit, const char *name, char path[PATH_MAX]) {
    print_into(path, PATH_MAX, "%s/snapshots/%s%s%s", cache->folder, commit, *name ? "/" : "", name);
}

bool cache_read_main(const hub_cache *cache, char commit[COMMIT_DIGITS + 1]) {
    char path[PATH_MAX];
    PRINT(path, "%s/refs/main", cache->folder);
    read_first_line(path, commit, COMMIT_DIGITS + 1);
    return is_hex(commit, COMMIT_DIGITS);
}

bool cache_write_main(const hub_cache *cache, const char *commit) {
    char path[PATH_MAX], partial[PATH_MAX], current[COMMIT_DIGITS + 1];
    if (cache_read_main(cache, current) && !strcmp(current, commit)) return true;
    PRINT(path, "%s/refs/main", cache->folder);
    PRINT(partial, "%s/main.incomplete", cache->folder);
    const int lock = make_parent_folders(path) ? cache_lock(cache, "main") : -1;
    if (lock < 0) return false;
    FILE *file = fopen(partial, "we");
    bool written = file && fputs(commit, file) != EOF;
    if (file) written &= !fclose(file);
    written = (written && !rename(partial, path)) || report_error("cannot write %s: %m", path);
    close(lock);
    return written;
}

json_t *cache_list(const hub_cache *cache, const char *commit) {
    char root[PATH_MAX];
    cache_snapshot_path(cache, commit, "", root);
    json_t *files = json_object();
    FTS *walk = fts_open((char *[]){root, NULL}, FTS_LOGICAL, NULL);
    for (const FTSENT *entry; walk && (entry = fts_read(walk));) {
        const char *name = entry->fts_info == FTS_F && entry->fts_level ? entry->fts_path + strlen(root) + 1 : NULL;
        if (is_safe_name(name)) json_object_set_new(files, name, json_true());
    }
    if (walk) fts_close(walk);
    return files;
}

bool make_parent_folders(const char *path) {
    char folder[PATH_MAX];
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        PRINT(folder, "%.*s", (int)(slash - path), path);
        if (mkdir(folder, 0777) && errno != EEXIST)
            return report_error("cannot create %s: %m; set HF_HOME to a folder that you can write to", folder);
    }
    return true;
}

int cache_lock(const hub_cache *cache, const char *name) {
    char path[PATH_MAX];
    PRINT(path, "%s/%s.lock", cache->locks, name);
    if (!make_parent_folders(path)) return -1;
    const int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (lock >= 0 && !flock(lock, LOCK_EX | LOCK_NB)) return lock;
    if (lock >= 0 && errno == EWOULDBLOCK) {
        fputs("waiting for another program that is fetching the same model\n", stderr);
        if (!flock(lock, LOCK_EX)) return lock;
    }
    report_error("cannot lock %s: %m", path);
    if (lock >= 0) close(lock);
    return -1;
}

bool cache_link(const char *snapshot_path, const char *name, const char *checksum) {
    char target[PATH_MAX] = "../../", *end = strchr(target, 0);
    for (const char *slash = name; (slash = strchr(slash + 1, '/'));) end = stpcpy(end, "../");
    print_into(end, (size_t)(target + sizeof target - end), "blobs/%s", checksum);
    if (!make_parent_folders(snapshot_path)) return false;
    unlink(snapshot_path);
    return !symlink(target, snapshot_path) || errno == EEXIST || report_error("cannot create %s: %m", snapshot_path);
}
