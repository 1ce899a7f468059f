#include "http.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "keepquant.h"
#include "text.h"

enum { MAX_REDIRECTS = 10, MAX_SKIPPED_BYTES = 1 << 20, CONNECT_SECONDS = 10, STALL_SECONDS = 60 };

#define fail(client, ...) (PRINT((client)->error, __VA_ARGS__), false)

/* "scheme://host:port", for HTTP and HTTPS alone. */
static bool origin_of(const char *url, char *origin, size_t size) {
    char *scheme = NULL, *host = NULL, *port = NULL;
    CURLU *parts = curl_url();
    const bool valid = parts && !curl_url_set(parts, CURLUPART_URL, url, 0) &&
                       !curl_url_get(parts, CURLUPART_SCHEME, &scheme, 0) &&
                       !curl_url_get(parts, CURLUPART_HOST, &host, 0) &&
                       !curl_url_get(parts, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) &&
                       (!strcmp(scheme, "http") || !strcmp(scheme, "https")) &&
                       print_into(origin, size, "%s://%s:%s", scheme, host, port);
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parts);
    return valid;
}

bool http_open(http_client *client, const char *token) {
    *client = (http_client){curl_easy_init()};
    if (!client->curl) return fail(client, "cannot start libcurl");
    const char *endpoint = environment("HF_ENDPOINT");
    if (!PRINT(client->endpoint, "%s", endpoint ? endpoint : "https://huggingface.co") ||
        !origin_of(client->endpoint, client->origin, sizeof client->origin))
        return fail(client, "HF_ENDPOINT must be an http:// or https:// address");
    for (char *end = strchr(client->endpoint, 0); end[-1] == '/';) *--end = 0;

    char line[URL_SIZE];
    if (*token && (has_control(token) || !PRINT(line, "Authorization: Bearer %s", token) ||
                   !(client->authorization = curl_slist_append(NULL, line))))
        return fail(client, "the Hugging Face token is not one line of text; check HF_TOKEN");
    PRINT(line, "keepquant/%s", kq_version());
    curl_easy_setopt(client->curl, CURLOPT_USERAGENT, line);
    curl_easy_setopt(client->curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(client->curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(client->curl, CURLOPT_LOW_SPEED_TIME, (long)STALL_SECONDS);
    curl_easy_setopt(client->curl, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(client->curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    if (environment("SSL_CERT_FILE")) curl_easy_setopt(client->curl, CURLOPT_CAINFO, environment("SSL_CERT_FILE"));
    return true;
}

void http_close(http_client *client) {
    curl_slist_free_all(client->authorization);
    curl_easy_cleanup(client->curl);
}

typedef struct {
    http_client *client;
    http_receiver *receive;
    void *user;
    size_t skipped;
} transfer;

static bool succeeded(const http_client *client) { return client->status == 200 || client->status == 206; }
static bool redirected(const http_client *client) { return client->status / 100 == 3; }

static size_t on_body(char *bytes, size_t one, size_t size, void *user) {
    transfer *to = user;
    http_client *client = to->client;
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &client->status);
    /* libcurl tells where a redirect leads only after its body, which is read up to a limit. */
    if (redirected(client)) return (to->skipped += size) <= MAX_SKIPPED_BYTES ? size : 0;
    return succeeded(client) && to->receive(to->user, bytes, one * size) ? size : 0;
}

/* Link: <URL>; rel="next" */
static size_t on_header(char *bytes, size_t one, size_t size, void *user) {
    http_client *client = user;
    const char *next = size > 5 && !strncasecmp(bytes, "link:", 5) ? memmem(bytes, size, "rel=\"next\"", 10) : NULL;
    const char *open = next ? memrchr(bytes, '<', (size_t)(next - bytes)) : NULL;
    const char *close = open ? memchr(open, '>', (size_t)(next - open)) : NULL;
    if (close) PRINT(client->next_page, "%.*s", (int)(close - open - 1), open + 1);
    return one * size;
}

static bool refused(http_client *client, const char *origin) {
    const long status = client->status;
    const char *advice = status == 401 || status == 403
                             ? "check the name; a private or gated model needs an HF_TOKEN that has access to it"
                         : status == 404 ? "check the name"
                                         : "try again later";
    return fail(client, "%s answered HTTP %ld; %s", origin, status, advice);
}

bool http_get(http_client *client, const char *url, uint64_t offset, http_receiver *receive, void *user) {
    CURL *curl = client->curl;
    char range[32], origin[sizeof client->origin];
    PRINT(range, "%" PRIu64 "-", offset);
    curl_easy_setopt(curl, CURLOPT_RANGE, offset ? range : NULL);
    transfer to = {client, receive, user};
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &to);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, client);

    /* Redirects are followed here: older libcurls hand a header on to another port of the same host. */
    for (int hop = 0; hop <= MAX_REDIRECTS; hop++) {
        if (!url || !origin_of(url, origin, sizeof origin) ||
            (starts_with(client->origin, "https:") && !starts_with(origin, "https:")))
            return fail(client, "%s redirected to an address that is not safe to follow", client->origin);
        curl_easy_setopt(curl, CURLOPT_URL, url);
        curl_easy_setopt(curl, CURLOPT_HTTPHEADER, strcasecmp(origin, client->origin) ? NULL : client->authorization);
        client->next_page[0] = 0;
        const CURLcode result = curl_easy_perform(curl);
        curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &client->status);
        if (client->status >= 400) return refused(client, origin);
        if (!redirected(client)) {
            if (result) return fail(client, "%s: %s", origin, curl_easy_strerror(result));
            return succeeded(client) || refused(client, origin);
        }
        curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &url);
    }
    return fail(client, "%s redirected more than %d times", client->origin, MAX_REDIRECTS);
}

bool http_may_retry(const http_client *client) {
    return !client->status || succeeded(client) || client->status == 429 || client->status >= 500;
}
