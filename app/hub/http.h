/* GET requests to the hub. The token goes to the endpoint's own scheme, host and port, and nowhere else. */
#pragma once

#include <curl/curl.h>
#include <stdbool.h>
#include <stdint.h>

enum { URL_SIZE = 8192 };

typedef struct {
    CURL *curl;
    char endpoint[URL_SIZE / 4], origin[URL_SIZE / 4];
    struct curl_slist *authorization;

    /* Of the last request: */
    long status; /* 0 if there was no answer */
    char next_page[URL_SIZE];
    char error[1024];
} http_client;

/* Reads HF_ENDPOINT. `token` may be empty. A failure's cause is in client->error; close the client either way. */
bool http_open(http_client *client, const char *token);
void http_close(http_client *client);

/* Hears only the body of a successful answer; client->status tells a whole one from a part. False stops the transfer.
 */
typedef bool http_receiver(void *user, const char *bytes, size_t size);

/* Asks for the bytes from `offset` on, following redirects. */
bool http_get(http_client *client, const char *url, uint64_t offset, http_receiver *receive, void *user);

/* Whether the last failure may pass by itself. */
bool http_may_retry(const http_client *client);
