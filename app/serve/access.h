/* Who may use the server: the holder of its key or, if it has none, a program on this machine that is no web page. */
#pragma once

#include <microhttpd.h>

#include "serve/server.h"

bool is_loopback(const struct sockaddr *address);
bool may_use(const server *shared, struct MHD_Connection *connection, refusal *why);

static inline const char *header_of(struct MHD_Connection *connection, const char *name) {
    return MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
}
