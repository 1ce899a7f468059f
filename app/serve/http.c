/* The routes, on libmicrohttpd. Each connection has a thread, so a handler may wait for the model. */
#include <fnmatch.h>
#include <poll.h>
#include <string.h>

#include "serve/access.h"
#include "serve/answer.h"

enum {
    MAX_BODY_MIB = 8,
    MAX_BODY = MAX_BODY_MIB << 20,
    SPARE_CONNECTIONS = 512, /* beyond the queue's places */
    IDLE_SECONDS = 60,
    KEEP_ALIVE_SECONDS = 10, /* between comments on a silent stream */
    STREAM_BLOCK_BYTES = 16 << 10,
    MOST_CALL_BYTES = 1 << 20, /* that a model is likely to write in one argument of a tool call */
};

/* Ready to send, since no memory may be left to make it. */
static const char out_of_memory[] =
    "{\"error\":{\"message\":\"out of host memory\",\"type\":\"server_error\",\"param\":null,\"code\":null}}";

/* One request and its response. */
typedef struct {
    server *shared;
    struct MHD_Connection *connection;
    const struct route *route;
    size_t received;
    buffer body, out;
    size_t sent; /* of `out` */
    answer *completion;
    bool responded, gave_up;
} exchange;

static enum MHD_Result respond_with(exchange *call, unsigned status, const char *type, struct MHD_Response *response) {
    if (!response) return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    MHD_add_response_header(response, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    if (status == 429 || status == 503) MHD_add_response_header(response, MHD_HTTP_HEADER_RETRY_AFTER, "1");
    if (status == 401) MHD_add_response_header(response, MHD_HTTP_HEADER_WWW_AUTHENTICATE, "Bearer");
    if (call->shared->draining) MHD_add_response_header(response, MHD_HTTP_HEADER_CONNECTION, "close");
    const enum MHD_Result result = MHD_queue_response(call->connection, status, response);
    MHD_destroy_response(response);
    call->shared->counts.responses[status]++;
    call->responded = true;
    return result;
}

static enum MHD_Result respond_out_of_memory(exchange *call) {
    return respond_with(
        call, 500, "application/json",
        MHD_create_response_from_buffer(strlen(out_of_memory), (void *)out_of_memory, MHD_RESPMEM_PERSISTENT));
}

/* Sends `out`. */
static enum MHD_Result respond(exchange *call, unsigned status, const char *type) {
    if (memory_ran_out()) return respond_out_of_memory(call);
    return respond_with(call, status, type,
                        MHD_create_response_from_buffer(call->out.size, call->out.data, MHD_RESPMEM_PERSISTENT));
}

static enum MHD_Result respond_json(exchange *call, unsigned status, json_t *value) {
    buffer_append_json(&call->out, value);
    buffer_append(&call->out, "\n", 1);
    return respond(call, status, "application/json");
}

static enum MHD_Result respond_refusal(exchange *call, const refusal *why) {
    return memory_ran_out() ? respond_out_of_memory(call) : respond_json(call, why->status, refusal_json(why));
}

/* ---- Completions ---- */

static bool client_left(struct MHD_Connection *connection) {
    const int socket = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    return poll(&(struct pollfd){socket, POLLRDHUP}, 1, 0) > 0;
}

/* Refills `out`. False if the client has left. */
static bool await_events(exchange *call) {
    call->sent = call->out.size = 0;
    for (const double start = seconds_now(); !call->out.size && !answer_is_over(call->completion);) {
        answer_advance(call->completion, &call->out);
        if (call->out.size) break;
        if (client_left(call->connection)) return false;
        if (seconds_now() - start > KEEP_ALIVE_SECONDS) buffer_print(&call->out, ": waiting\n\n");
    }
    return true;
}

/* The stream's last event, in place of those that may lack a part. */
static ssize_t give_up(exchange *call, char *block, size_t room) {
    call->gave_up = true;
    const int size = snprintf(block, room, "data: %s\n\n", out_of_memory);
    return (size_t)size < room ? size : MHD_CONTENT_READER_END_WITH_ERROR;
}

static ssize_t read_events(void *user, uint64_t position, char *block, size_t room) {
    (void)position;
    exchange *call = user;
    if (call->gave_up) return MHD_CONTENT_READER_END_OF_STREAM;
    if (call->sent == call->out.size && !await_events(call)) return MHD_CONTENT_READER_END_WITH_ERROR;
    if (memory_ran_out()) return give_up(call, block, room);
    if (!call->out.size) return MHD_CONTENT_READER_END_OF_STREAM;
    const size_t size = MIN(room, call->out.size - call->sent);
    memcpy(block, call->out.data + call->sent, size);
    call->sent += size;
    return (ssize_t)size;
}

static enum MHD_Result complete(exchange *call, bool is_chat) {
    refusal why;
    reserve_for_json(call->body.size + MOST_CALL_BYTES);
    call->completion = answer_start(call->shared, is_chat, &call->body, &why);
    free(call->body.data);
    call->body = (buffer){0};
    if (!call->completion) return respond_refusal(call, &why);
    if (answer_is_streamed(call->completion))
        return respond_with(
            call, 200, "text/event-stream",
            MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK_BYTES, read_events, call, NULL));

    /* The time that the model takes is not the client's idleness. */
    MHD_set_connection_option(call->connection, MHD_CONNECTION_OPTION_TIMEOUT, 0u);
    unsigned status;
    while (!(status = answer_advance(call->completion, &call->out)))
        if (client_left(call->connection)) return MHD_NO;
    MHD_set_connection_option(call->connection, MHD_CONNECTION_OPTION_TIMEOUT, (unsigned)IDLE_SECONDS);
    return respond(call, status, "application/json");
}

/* ---- Routes ---- */

static enum MHD_Result complete_chat(exchange *call) { return complete(call, true); }
static enum MHD_Result complete_text(exchange *call) { return complete(call, false); }

static json_t *model_json(const server *shared) {
    return json_pack("{ss ss sI ss si}", "id", shared->model_name, "object", "model", "created",
                     (json_int_t)shared->started, "owned_by", "keepquant", "max_model_len", shared->info->context);
}

static enum MHD_Result list_models(exchange *call) {
    return respond_json(call, 200, json_pack("{ss s[o]}", "object", "list", "data", model_json(call->shared)));
}

static enum MHD_Result show_model(exchange *call) { return respond_json(call, 200, model_json(call->shared)); }
static enum MHD_Result show_health(exchange *call) {
    return respond_json(call, 200, json_pack("{ss}", "status", "ok"));
}

static enum MHD_Result show_metrics(exchange *call) {
    metrics_print(&call->shared->counts, &call->out);
    return respond(call, 200, "text/plain; version=0.0.4");
}

static const struct route {
    const char *method, *pattern;
    enum MHD_Result (*handle)(exchange *call);
    bool is_public;
} routes[] = {
    {"POST", "/v1/chat/completions", complete_chat},
    {"POST", "/v1/completions", complete_text},
    {"GET", "/v1/models", list_models},
    {"GET", "/v1/models/*", show_model},
    {"GET", "/metrics", show_metrics},
    {"GET", "/health", show_health, true},
};

static bool refuse_size(refusal *why) { return refuse(why, 413, NULL, "the body is larger than %d MiB", MAX_BODY_MIB); }

/* All that the headers can decide, before any of the body is read. */
static bool admit(exchange *call, const char *path, const char *method, refusal *why) {
    for (size_t i = 0; i < COUNT(routes); i++)
        if (!fnmatch(routes[i].pattern, path, 0)) call->route = &routes[i];
    if (!(call->route && call->route->is_public) && !may_use(call->shared, call->connection, why)) return false;
    if (!call->route)
        return refuse(why, 404, NULL, "there is no route %.100s; ask at %s or %s", path, routes[0].pattern,
                      routes[1].pattern);
    if (strcmp(strcmp(method, "HEAD") ? method : "GET", call->route->method) != 0)
        return refuse(why, 405, NULL, "%.100s takes %s", path, call->route->method);
    if (call->shared->draining) return refuse(why, 503, NULL, "the server is shutting down");
    const char *length = header_of(call->connection, MHD_HTTP_HEADER_CONTENT_LENGTH);
    return !length || strtoull(length, NULL, 10) <= MAX_BODY || refuse_size(why);
}

/* A response cannot begin inside a chunked body, so the rest of one that is too large is read and dropped, to a point.
 */
static enum MHD_Result receive_body(exchange *call, const char *bytes, size_t *size) {
    call->received += *size;
    if (call->received <= MAX_BODY) buffer_append(&call->body, bytes, *size);
    *size = 0;
    return call->received <= 4 * (size_t)MAX_BODY ? MHD_YES : MHD_NO;
}

/* Called for the headers, for each piece of the body, and at the body's end. */
static enum MHD_Result handle(void *user, struct MHD_Connection *connection, const char *path, const char *method,
                              const char *version, const char *bytes, size_t *size, void **state) {
    (void)version;
    exchange *call = *state;
    refusal why;
    if (!call) {
        survive_failed_allocations();
        *state = call = allocate(1, sizeof *call);
        if (!call) return MHD_NO;
        *call = (exchange){user, connection};
        call->shared->open_requests++;
        return admit(call, path, method, &why) ? MHD_YES : respond_refusal(call, &why);
    }
    if (call->responded) return MHD_NO;
    if (*size) return receive_body(call, bytes, size);
    return call->received <= MAX_BODY || refuse_size(&why) ? call->route->handle(call) : respond_refusal(call, &why);
}

static void finish(void *user, struct MHD_Connection *connection, void **state, enum MHD_RequestTerminationCode code) {
    (void)connection;
    (void)code;
    server *shared = user;
    exchange *call = *state;
    if (!call) return;
    *state = NULL;
    answer_free(call->completion);
    reserve_for_json(0);
    free(call->body.data);
    free(call->out.data);
    free(call);
    if (!--shared->open_requests && shared->draining) sem_post(&shared->queue.wake);
}

struct MHD_Daemon *http_start(server *shared, int listener) {
    const unsigned flags = MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC;
    struct MHD_Daemon *daemon = MHD_start_daemon(
        flags, 0, NULL, NULL, handle, shared, MHD_OPTION_LISTEN_SOCKET, listener, MHD_OPTION_NOTIFY_COMPLETED, finish,
        shared, MHD_OPTION_CONNECTION_LIMIT, (unsigned)shared->queue.places + SPARE_CONNECTIONS,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_SECONDS, MHD_OPTION_END);
    if (!daemon) fail("cannot start the HTTP server");
    return daemon;
}
