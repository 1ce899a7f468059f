#include "serve/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <string.h>
#include <strings.h>

static bool is_loopback_v4(struct in_addr address) { return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET; }

bool is_loopback(const struct sockaddr *address) {
    if (address->sa_family == AF_INET) return is_loopback_v4(((const struct sockaddr_in *)address)->sin_addr);
    return address->sa_family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
}

/* A page whose name was rebound to this machine is of the same origin as the server, but sends that name. */
static bool names_this_machine(const server *shared, const char *host) {
    char name[256];
    const bool bracketed = host[0] == '[';
    snprintf(name, sizeof name, "%.*s", (int)strcspn(host + bracketed, bracketed ? "]" : ":"), host + bracketed);
    struct in_addr address;
    if (inet_pton(AF_INET, name, &address) == 1) return is_loopback_v4(address);
    return !strcasecmp(name, "localhost") || !strcmp(name, "::1") || !strcasecmp(name, shared->host);
}

static bool has_key(const char *authorization, const char *key) {
    static const char scheme[] = "Bearer ";
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0) return false;
    const char *given = authorization + strlen(scheme);
    return strlen(given) == strlen(key) && !CRYPTO_memcmp(given, key, strlen(key));
}

bool may_use(const server *shared, struct MHD_Connection *connection, refusal *why) {
    if (shared->api_key)
        return has_key(header_of(connection, MHD_HTTP_HEADER_AUTHORIZATION), shared->api_key) ||
               refuse(why, 401, NULL, "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'");
    if (header_of(connection, MHD_HTTP_HEADER_ORIGIN))
        return refuse(why, 403, NULL, "a request with an Origin, as web pages send, needs a server with --api-key");
    const char *host = header_of(connection, MHD_HTTP_HEADER_HOST);
    return !host || names_this_machine(shared, host) ||
           refuse(why, 403, NULL, "a Host other than this machine's loopback needs a server with --api-key");
}
