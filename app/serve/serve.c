/* `serve`: opens the port, loads the model, and runs it on this thread until a signal and the last answer. */
#include <errno.h>
#include <netdb.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "chat_template.h"
#include "commands.h"
#include "serve/access.h"
#include "text.h"

enum { DEFAULT_SLOTS = 4 };

static server shared;

static const char *read_key(const options *flags) {
    const char *key = flags->api_key ? flags->api_key : environment("KEEPQUANT_API_KEY");
    if (key && (!*key || has_control(key) || strchr(key, ' ')))
        fail_usage("the API key must not be empty, or hold spaces or control characters");
    return key;
}

/* Bound and not yet listening: a wrong address costs no load, and a client is refused until there is a model. */
static int bind_port(const options *flags) {
    char port[16];
    PRINT(port, "%d", flags->port);
    struct addrinfo *found;
    const int error = getaddrinfo(flags->host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (error) fail("cannot resolve --host %s: %s", flags->host, gai_strerror(error));
    if (!shared.api_key && !is_loopback(found->ai_addr))
        fail_usage("other machines can reach %s, so it needs --api-key or KEEPQUANT_API_KEY", flags->host);
    const int listener = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (listener < 0 || setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        bind(listener, found->ai_addr, found->ai_addrlen))
        fail("cannot listen on %s, port %s: %s", flags->host, port, strerror(errno));
    freeaddrinfo(found);
    return listener;
}

static void announce(int listener, const arm *model) {
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    char host[NI_MAXHOST], port[NI_MAXSERV];
    if (getsockname(listener, (struct sockaddr *)&address, &size) ||
        getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV))
        fail("cannot read the server's address");
    const bool bracketed = address.ss_family == AF_INET6;
    fprintf(stderr, "serving %s on %s at http://%s%s%s:%s/v1, with %d slots of %d tokens\n", shared.model_name,
            kq_device_describe(model->device).name, bracketed ? "[" : "", host, bracketed ? "]" : "", port,
            model->info->sequences, model->info->context);
}

/* A model without a usable template still completes texts, but one that was named must work. */
static void open_template(arm *model) {
    if (open_chat_template(model, &shared.template) == KQ_OK) return;
    if (model->flags.template_path) fail("%s", kq_last_error());
    PRINT(shared.template_failure, "%s", kq_last_error());
    fprintf(stderr, "keepquant: chat requests will be refused: %s\n", shared.template_failure);
}

static void begin_draining(int number) {
    (void)number;
    shared.draining = true;
    sem_post(&shared.queue.wake);
}

static void prepare_process(void) {
    /* A second signal of the same kind finds no handler, and ends the program at once. */
    const struct sigaction drain = {.sa_handler = begin_draining, .sa_flags = (int)SA_RESETHAND | SA_RESTART};
    sigaction(SIGTERM, &drain, NULL);
    sigaction(SIGINT, &drain, NULL);
    signal(SIGPIPE, SIG_IGN);

    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files)) setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
}

static void run_until_drained(int listener, const arm *model) {
    if (listen(listener, SOMAXCONN)) fail("cannot listen on %s: %s", shared.host, strerror(errno));
    struct MHD_Daemon *daemon = http_start(&shared, listener);
    announce(listener, model);
    while (!shared.draining) queue_work(&shared.queue);

    MHD_quiesce_daemon(daemon);
    shutdown(listener, SHUT_RDWR); /* so that new clients are refused, and do not wait */
    fprintf(stderr, "finishing %d requests; the same signal again ends at once\n", shared.open_requests);
    while (shared.open_requests) queue_work(&shared.queue);
    MHD_stop_daemon(daemon);
    queue_close(&shared.queue);
    close(listener);
}

int serve_command(const options *flags) {
    if (!flags->new_tokens) fail_usage("-n takes 1 or more here, or -1");
    shared.host = flags->host;
    shared.api_key = read_key(flags);
    shared.template_variables = template_variables(flags);
    const int listener = bind_port(flags);

    arm model = arm_open(flags);
    open_template(&model);
    if (!flags->load.sequences) model.flags.load.sequences = DEFAULT_SLOTS;
    arm_load_generator(&model, 1, INT64_MAX);
    json_t *name = json_text(flags->alias ? flags->alias : flags->hub_spec ? flags->hub_spec : basename(model.path));

    shared.tokenizer = model.tokenizer;
    shared.info = model.info;
    shared.model_name = json_string_value(name);
    shared.started = time(NULL);
    shared.defaults = (kq_request){
        .sampling = options_sampling(flags, model.file), .limit = MAX(flags->new_tokens, 0), .drafts = flags->drafts};
    shared.queue = (job_queue){model.generator, model.info->sequences, model.info->sequences + flags->queue_length,
                               model.info->context, &shared.counts};
    queue_open(&shared.queue);
    prepare_process();
    run_until_drained(listener, &model);

    json_decref(name);
    json_decref(shared.template_variables);
    kq_chat_free(shared.template);
    arm_close(&model);
    return EXIT_SUCCESS;
}
