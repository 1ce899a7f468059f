#include "arm.h"

#include <string.h>
#include <unistd.h>

#include "hub/hub.h"
#include "progress.h"
#include "text.h"

static bool looks_like_a_repository(const char *path) {
    const char *slash = strchr(path, '/');
    return strstr(path, "://") || (slash && slash > path && !strchr(slash + 1, '/') && !ends_with(path, ".gguf"));
}

arm arm_open(const options *flags) {
    if (!flags->model_path == !flags->hub_spec) fail_usage("name one model, with -m FILE or -hf ORG/REPO");
    if (flags->model_path && access(flags->model_path, F_OK) && looks_like_a_repository(flags->model_path))
        fail("there is no file %s; a model on Hugging Face follows -hf, as ORG/REPO", flags->model_path);
    if (flags->hub_spec && ends_with(flags->hub_spec, ".gguf") && !access(flags->hub_spec, F_OK))
        fail_usage("%s is a file, so it follows -m", flags->hub_spec);
    if (flags->against && ends_with(flags->against, ".gguf"))
        fail_usage("another file follows --against-model; --against takes a device, expand or cache16");
    arm opened = {*flags};
    if (flags->hub_spec) {
        arm_open_device(&opened); /* so that a wrong device costs no download */
        if (!hub_resolve(flags->hub_spec, &opened.fetched_path)) exit(EXIT_FAILURE);
    }
    opened.path = flags->hub_spec ? opened.fetched_path : flags->model_path;
    check(kq_file_open(opened.path, &opened.file));
    return opened;
}

arm arm_open_other(const arm *first) {
    options flags = first->flags;
    if (!flags.against && !flags.against_model) return (arm){0};
    flags.model_path = flags.against_model ? flags.against_model : first->path;
    flags.hub_spec = NULL;
    flags.load.expand = flags.against && !strcmp(flags.against, "expand");
    if (flags.against && !strcmp(flags.against, "cache16")) {
        flags.load = first->flags.load;
        flags.load.cache_bits = 16;
    } else if (flags.against && !flags.load.expand) flags.device = flags.against;
    arm other = arm_open(&flags);
    arm_open_device(&other);
    return other;
}

/* Not getrusage, whose peak includes that of the process which started this one. */
static uint64_t peak_resident_bytes(void) {
    static const char key[] = "VmHWM:";
    FILE *status = fopen("/proc/self/status", "r");
    if (!status) fail("cannot read /proc/self/status");
    uint64_t kibibytes = 0;
    for (char line[256]; fgets(line, sizeof line, status);)
        if (!strncmp(line, key, strlen(key))) kibibytes = strtoull(line + strlen(key), NULL, 10);
    fclose(status);
    return kibibytes << 10;
}

static void report_memory(const arm *opened) {
    const kq_model_info *info = opened->info;
    fprintf(stderr, "memory: forecast %.1f MiB", mebibytes(info->total_bytes));
    if (info->measured_bytes) fprintf(stderr, ", measured on the device %.1f MiB", mebibytes(info->measured_bytes));
    fprintf(stderr, ", peak host RSS %.1f MiB\n", mebibytes(peak_resident_bytes()));
}

void arm_close(arm *opened) {
    if (opened->model && opened->flags.verbose) report_memory(opened);
    kq_generator_free(opened->generator);
    kq_model_free(opened->model);
    kq_device_close(opened->device);
    kq_tokenizer_free(opened->tokenizer);
    kq_file_close(opened->file);
    free(opened->fetched_path);
}

void arm_open_device(arm *opened) {
    if (!opened->device) check(kq_device_open(opened->flags.device, opened->flags.threads, &opened->device));
}

/* If not even `needed` fits, the loader will say why. */
static int choose_context(const arm *opened, int needed, int64_t wanted) {
    kq_inspection *inspection;
    check(kq_inspect(opened->file, opened->device, &opened->flags.load, &inspection));
    const int usual = inspection->model.context, longest = inspection->model.max_context;
    const int trained = inspection->model.trained_context;
    kq_inspection_free(inspection);
    if (needed > trained)
        fail("the prompt has %d tokens, more than the context of %d that the model was trained for; -c sets a longer "
             "one",
             needed, trained);
    if (wanted <= longest) return (int)wanted;
    return needed > longest ? needed : MIN(longest, MAX(usual, 2 * needed));
}

void arm_load(arm *opened, int needed, int64_t wanted) {
    const double start = seconds_now();
    kq_model_options load = opened->flags.load;
    if (load.context && needed > load.context)
        fail("the prompt has %d tokens, more than the context of %d; -c sets a longer one", needed, load.context);
    arm_open_device(opened);
    if (!load.context) load.context = choose_context(opened, needed, wanted);
    load.progress = progress_callback;
    progress_begin("loading");
    check(kq_model_load(opened->file, opened->device, &load, &opened->model));
    opened->sequence = kq_model_sequence(opened->model, 0);

    const kq_model_info *info = opened->info = kq_model_describe(opened->model);
    if (info->vision_present) fputs("note: the file's vision tensors are skipped; only text is supported\n", stderr);
    if (!opened->flags.verbose) return;
    fprintf(stderr, "loaded %s, %.2f billion parameters, on %s in %.2f s, with a context of %d\n", info->architecture,
            (double)info->parameters / 1e9, kq_device_describe(opened->device).name, seconds_now() - start,
            info->context);
}

kq_model_options generator_options(const options *flags) {
    kq_model_options load = flags->load;
    load.speculation = !flags->no_speculation;
    load.checkpoints = flags->checkpoints;
    return load;
}

void arm_load_generator(arm *opened, int needed, int64_t wanted) {
    opened->flags.load = generator_options(&opened->flags);
    arm_load(opened, needed, wanted);
    check(kq_generator_create(opened->model, opened->tokenizer, &opened->generator));
}

tokens arm_tokenize(arm *opened, const char *data, size_t size) {
    if (!opened->tokenizer) check(kq_tokenizer_create(opened->file, &opened->tokenizer));
    const unsigned flags = KQ_TOKENIZE_ADD_SPECIAL | (opened->flags.plain_text ? 0 : KQ_TOKENIZE_PARSE_CONTROL);
    kq_token *ids;
    size_t count;
    check(kq_tokenize(opened->tokenizer, data, size, flags, &ids, &count));
    return (tokens){ids, (int)count};
}

tokens arm_read_tokens(arm *opened) {
    const text input = read_input(&opened->flags);
    const tokens read = arm_tokenize(opened, input.data, input.size);
    free(input.data);
    return read;
}

const kq_event *arm_step(const arm *opened, int prompt_length) {
    const kq_event *event;
    if (!kq_generator_step(opened->generator, &event)) {
        progress_update((uint64_t)kq_sequence_length(opened->sequence), (uint64_t)prompt_length);
        return NULL;
    }
    progress_clear();
    if (event->end == KQ_END_FAILURE) fail("%s", kq_last_error());
    return event;
}

void arm_check_tokens(const arm *opened, tokens input) {
    for (int i = 0; i < input.count; i++)
        if (input.ids[i] < 0 || input.ids[i] >= opened->info->vocabulary)
            fail("token id %d is outside the vocabulary of %d", input.ids[i], opened->info->vocabulary);
}

void arm_check_vocabulary(const arm *opened, int other_size) {
    if (opened->info->vocabulary != other_size)
        fail("the arms are not the same model: their vocabularies have %d and %d tokens", opened->info->vocabulary,
             other_size);
}

void arm_feed(arm *opened, const kq_token *ids, int count, int outputs, float *logits, kq_token *picks) {
    check(kq_model_step(opened->model, &(kq_feed){opened->sequence, ids, count, outputs, logits, picks}, 1));
}
