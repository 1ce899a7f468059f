/* One file, from the hub to its blob: resumed where an earlier try stopped, checked, and only then renamed. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "progress.h"
#include "remote.h"
#include "support.h"
#include "text.h"

enum { MAX_IDLE_TRIES = 3, SHA1_DIGITS = 40, SHA256_DIGITS = 64, SMALLEST_SHOWN = 1 << 20 };

typedef struct {
    http_client *client;
    const char *name, *checksum;
    uint64_t size;
    char url[URL_SIZE], partial_path[PATH_MAX];

    int descriptor, write_error;
    EVP_MD_CTX *digest;
    uint64_t done;
    bool answered, overlong; /* in this try */
    file_progress progress;
} download;

/* A large file is known by its SHA-256, and a small one by Git's hash of it. */
static bool restart_digest(download *job) {
    const bool in_git = strlen(job->checksum) == SHA1_DIGITS;
    char header[32];
    PRINT(header, "blob %" PRIu64, job->size);
    job->done = 0;
    return EVP_DigestInit_ex(job->digest, in_git ? EVP_sha1() : EVP_sha256(), NULL) &&
           (!in_git || EVP_DigestUpdate(job->digest, header, strlen(header) + 1));
}

static bool digest_matches(download *job) {
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned size = 0;
    char hex[2 * EVP_MAX_MD_SIZE + 1] = "";
    EVP_DigestFinal_ex(job->digest, digest, &size);
    for (size_t i = 0; i < size; i++) print_into(hex + 2 * i, 3, "%02x", digest[i]);
    return !job->overlong && job->done == job->size && !strcmp(hex, job->checksum);
}

static bool start_over(download *job) {
    progress_clear();
    job->progress.announced = job->overlong = false;
    if (restart_digest(job) && !ftruncate(job->descriptor, 0)) return true;
    job->write_error = errno ? errno : EIO;
    return false;
}

static void digest_partial_file(download *job) {
    char bytes[1 << 16];
    for (ssize_t size;
         job->done <= job->size && (size = pread(job->descriptor, bytes, sizeof bytes, (off_t)job->done)) > 0;) {
        EVP_DigestUpdate(job->digest, bytes, (size_t)size);
        job->done += (uint64_t)size;
    }
}

static bool receive(void *user, const char *bytes, size_t size) {
    download *job = user;
    const bool range_ignored = !job->answered && job->done && job->client->status == 200;
    job->answered = true;
    if (range_ignored && !start_over(job)) return false;
    job->overlong = size > job->size - job->done;
    if (job->overlong) return false;
    while (size) {
        const ssize_t written = pwrite(job->descriptor, bytes, size, (off_t)job->done);
        if (written < 0) {
            job->write_error = errno;
            return false;
        }
        EVP_DigestUpdate(job->digest, bytes, (size_t)written);
        job->done += (uint64_t)written;
        bytes += written;
        size -= (size_t)written;
    }
    if (job->size >= SMALLEST_SHOWN) progress_of_file(&job->progress, job->done, job->size);
    return true;
}

/* Asks for the rest for as long as that brings more. True once the server has sent all that it will. */
static bool fetch_rest(download *job) {
    uint64_t furthest = job->done;
    for (int idle_tries = 0; job->done < job->size;) {
        job->answered = false;
        const bool ended = http_get(job->client, job->url, job->done, receive, job);
        progress_clear();
        if (job->write_error) return false;
        if (job->overlong || (ended && job->client->status == 200)) break;
        idle_tries = job->done > furthest ? 0 : idle_tries + 1;
        if (job->done > furthest) furthest = job->done;
        if (ended && idle_tries) break;
        if (idle_tries == MAX_IDLE_TRIES || !http_may_retry(job->client))
            return report_error("cannot download %s: %s%s", job->name, job->client->error,
                                job->done ? "; the same command will resume" : "");
        usleep((useconds_t)idle_tries * 300000);
    }
    return true;
}

static bool has_room(const download *job) {
    struct statvfs disk;
    if (job->done >= job->size || fstatvfs(job->descriptor, &disk) || !disk.f_blocks) return true;
    const double available = (double)disk.f_bavail * (double)disk.f_frsize, needed = (double)(job->size - job->done);
    return needed <= available ||
           report_error("%s needs %.1f GB, and the cache's disk has %.1f GB free; free some, or set HF_HOME", job->name,
                        needed * 1e-9, available * 1e-9);
}

static bool fill_partial_file(download *job) {
    if (!job->digest || !restart_digest(job)) return report_error("cannot compute checksums");
    digest_partial_file(job);
    const bool resumed = job->done;
    if (!has_room(job) || !fetch_rest(job)) return false;
    if (digest_matches(job)) return true;
    /* The fault may lie in what an earlier run left. */
    if (resumed) {
        if (!start_over(job) || !fetch_rest(job)) return false;
        if (digest_matches(job)) return true;
    }
    unlink(job->partial_path);
    return report_error(
        "what arrived for %s fails its checksum and was discarded; a proxy or a login page may be in the way",
        job->name);
}

static bool download_blob(download *job, const char *blob_path) {
    PRINT(job->partial_path, "%s.incomplete", blob_path);
    if (!make_parent_folders(blob_path)) return false;
    job->descriptor = open(job->partial_path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (job->descriptor < 0) return report_error("cannot write %s: %m", job->partial_path);
    job->digest = EVP_MD_CTX_new();
    const bool filled = fill_partial_file(job);
    if (filled && (fsync(job->descriptor) || rename(job->partial_path, blob_path))) job->write_error = errno;
    if (job->write_error) report_error("cannot write %s: %s", job->partial_path, strerror(job->write_error));
    if (!filled && !job->done) unlink(job->partial_path);
    EVP_MD_CTX_free(job->digest);
    close(job->descriptor);
    return filled && !job->write_error;
}

static bool has_size(const char *path, uint64_t size) {
    struct stat facts;
    return !stat(path, &facts) && S_ISREG(facts.st_mode) && (uint64_t)facts.st_size == size;
}

static void append_escaped(char *url, const char *name) {
    for (char *end = strchr(url, 0); *name; name++)
        end += sprintf(end, strchr(NAME_CHARACTERS "/", *name) ? "%c" : "%%%02X", (unsigned char)*name);
}

bool remote_download(hub_repository *repository, const hub_listing *listing, const char *name) {
    const json_t *entry = json_object_get(listing->files, name), *large = json_object_get(entry, "lfs");
    if (!entry) return report_error("%s lacks the file %s", repository->name, name);
    const json_t *facts = json_is_object(large) ? large : entry, *size = json_object_get(facts, "size");
    download job = {&repository->client, name, json_string_value(json_object_get(facts, "oid")),
                    (uint64_t)json_integer_value(size), .progress = {"downloading", name}};
    if (!is_hex(job.checksum, facts == large ? SHA256_DIGITS : SHA1_DIGITS) || !json_is_integer(size) ||
        job.size > INT64_MAX)
        return report_error(
            "the hub gives no size and checksum for %s; a gated model needs an HF_TOKEN that has access to it", name);

    char path[PATH_MAX], blob_path[PATH_MAX];
    cache_snapshot_path(&repository->cache, listing->commit, name, path);
    if (has_size(path, job.size)) return true;
    PRINT(blob_path, "%s/blobs/%s", repository->cache.folder, job.checksum);
    PRINT(job.url, "%s/%s/resolve/%s/", repository->client.endpoint, repository->name, listing->commit);
    append_escaped(job.url, name);

    const int lock = cache_lock(&repository->cache, job.checksum);
    if (lock < 0) return false;
    const bool present = has_size(blob_path, job.size) || download_blob(&job, blob_path);
    const bool linked = present && (has_size(path, job.size) || cache_link(path, name, job.checksum));
    close(lock);
    return linked;
}
