/* `chat`: a conversation through the model's template. Answers go to standard output, and reasoning to standard error.
 */
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "chat_input.h"
#include "chat_template.h"
#include "commands.h"
#include "progress.h"

typedef struct {
    arm model;
    kq_chat *template;
    json_t *variables, *messages;
    kq_sampling sampling;
    buffer content, reasoning; /* of the answer under way */
} conversation;

static volatile sig_atomic_t interrupted;

static void interrupt(int number) { interrupted = number; }

/* A model's text must not drive the terminal. */
static void write_text(FILE *out, const kq_reply_part *part, bool dimmed) {
    const bool terminal = isatty(fileno(out));
    if (terminal && dimmed) fputs("\033[2m", out);
    for (size_t i = 0; i < part->size; i++) {
        const unsigned char byte = (unsigned char)part->text[i];
        if (!terminal || byte >= ' ' || byte == '\n' || byte == '\t') fputc(byte, out);
    }
    if (terminal && dimmed) fputs("\033[0m", out);
    fflush(out);
}

static void show(void *user, const kq_reply_part *part) {
    conversation *talk = user;
    const bool reasons = part->kind == KQ_REPLY_REASONING;
    if (!reasons && talk->reasoning.size && !talk->content.size) fputs("\n\n", stderr);
    write_text(reasons ? stderr : stdout, part, reasons);
    buffer_append(reasons ? &talk->reasoning : &talk->content, part->text, part->size);
}

static json_t *add_message(conversation *talk, const char *role, json_t *content) {
    json_t *message = json_pack("{ssso}", "role", role, "content", content);
    if (json_array_append_new(talk->messages, message)) fail("the %s message is not UTF-8", role);
    return message;
}

typedef struct {
    kq_event last;
    int tokens, first_tokens;
    double start, first, end;
} turn;

static turn generate(conversation *talk, const kq_prompt *prompt, uint64_t id) {
    kq_reply *reply;
    check(kq_reply_create(talk->model.tokenizer, &(kq_reply_options){prompt, .receive = show, .user = talk}, &reply));
    turn made = {.start = seconds_now()};
    progress_begin("reading the prompt");
    for (interrupted = 0; !made.last.end && !interrupted;) {
        const kq_event *event = arm_step(&talk->model, prompt->count);
        if (!event) continue;
        made.end = seconds_now();
        if (!made.tokens) {
            made.first = made.end;
            made.first_tokens = event->count;
        }
        made.last = *event;
        made.tokens += event->count;
        for (int i = 0; i < event->count; i++) check(kq_reply_push(reply, event->tokens[i]));
    }
    progress_clear();
    kq_generator_cancel(talk->model.generator, id);
    check(kq_reply_finish(reply));
    kq_reply_free(reply);
    return made;
}

static void report(const turn *made, const kq_prompt *prompt) {
    fprintf(stderr, "[%d prompt tokens", prompt->count);
    if (made->tokens)
        fprintf(stderr, ", %d cached, the rest at %.1f/s; %d generated", made->last.cached,
                (prompt->count - made->last.cached) / (made->first - made->start), made->tokens);
    if (made->tokens > made->first_tokens)
        fprintf(stderr, " at %.1f/s", (made->tokens - made->first_tokens) / (made->end - made->first));
    static const char *const endings[] = {
        [KQ_END_NONE] = "; interrupted",
        [KQ_END_TOKEN] = "",
        [KQ_END_LIMIT] = "; stopped by -n",
        [KQ_END_CONTEXT] = "; the context is full",
    };
    fprintf(stderr, "%s]\n", endings[made->last.end]);
}

/* On a failure the conversation stays as it was. */
static bool take_turn(conversation *talk, json_t *question) {
    add_message(talk, "user", question);
    kq_prompt *prompt;
    uint64_t id = 0;
    kq_status status = render_conversation(talk->template, talk->variables, &prompt);
    if (status == KQ_OK) {
        if (!talk->model.model) arm_load_generator(&talk->model, prompt->count, INT64_MAX);
        const kq_request request = {prompt->tokens,
                                    prompt->count,
                                    prompt->boundaries,
                                    prompt->boundary_count,
                                    talk->sampling,
                                    MAX(talk->model.flags.new_tokens, 0),
                                    .drafts = talk->model.flags.drafts};
        status = kq_generator_submit(talk->model.generator, &request, &id);
    }
    if (status == KQ_OK) {
        const turn made = generate(talk, prompt, id);
        if (putchar('\n') == EOF || fflush(stdout)) fail("cannot write to standard output");
        report(&made, prompt);
        json_t *answer = add_message(talk, "assistant", buffer_take_string(&talk->content));
        if (talk->reasoning.size)
            json_object_set_new(answer, "reasoning_content", buffer_take_string(&talk->reasoning));
    } else {
        fprintf(stderr, "keepquant: %s%s\n", kq_last_error(),
                status == KQ_ERROR_CONTEXT ? "; /clear starts again, and -c sets a longer context" : "");
        json_array_remove(talk->messages, json_array_size(talk->messages) - 1);
    }
    kq_prompt_free(prompt);
    return status == KQ_OK;
}

static void start_afresh(conversation *talk) {
    const char *system = talk->model.flags.system_prompt;
    json_object_set_new(talk->variables, "messages", talk->messages = json_array());
    if (system) add_message(talk, "system", json_string(system));
}

/* A failed turn ends a script, and leaves a person at the prompt. */
static bool converse(conversation *talk) {
    static const char help[] =
        "Ctrl-C stops an answer, \\ continues a line, /clear starts again, and Ctrl-D or /exit leaves.\n";
    arm_load_generator(&talk->model, 1, INT64_MAX);
    chat_input input = {0};
    chat_input_open(&input);
    if (input.editor) {
        sigaction(SIGINT, &(struct sigaction){.sa_handler = interrupt}, NULL);
        fputs(help, stderr);
    }
    buffer message = {0};
    bool ok = true;
    while (ok && chat_input_read(&input, &message)) {
        if (!message.size) continue;
        if (!strcmp(message.data, "/exit") || !strcmp(message.data, "/quit")) break;
        if (!strcmp(message.data, "/clear")) start_afresh(talk);
        else if (!strcmp(message.data, "/help")) fputs(help, stderr);
        else ok = take_turn(talk, buffer_take_string(&message)) || input.editor;
    }
    free(message.data);
    chat_input_close(&input);
    return ok;
}

int chat_command(const options *flags) {
    if (!flags->new_tokens) fail_usage("-n takes 1 or more here, or -1");
    conversation talk = {.variables = template_variables(flags), .model = arm_open(flags)};
    check(open_chat_template(&talk.model, &talk.template));
    talk.sampling = options_sampling(flags, talk.model.file);
    start_afresh(&talk);

    bool ok;
    if (flags->prompt || flags->text_path) {
        const text question = read_input(flags);
        ok = take_turn(&talk, json_stringn(question.data, question.size));
        free(question.data);
    } else {
        ok = converse(&talk);
    }
    free(talk.content.data);
    free(talk.reasoning.data);
    json_decref(talk.variables);
    kq_chat_free(talk.template);
    arm_close(&talk.model);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
