/* A repository on the hub: its list of files, and downloading one into the cache. */
#pragma once

#include "cache.h"
#include "http.h"

typedef struct {
    const char *name; /* ORG/REPO */
    hub_cache cache;
    http_client client;
} hub_repository;

/* Lists the main branch, without any name that could leave the cache. A failure's cause is in client.error, unprinted,
 * since the cache may still serve. The caller releases listing->files either way. */
bool remote_list(hub_repository *repository, hub_listing *listing);

/* Makes a listed file appear in its snapshot, whole and checked. Prints the cause of a failure. */
bool remote_download(hub_repository *repository, const hub_listing *listing, const char *name);
