#include "convert/convert.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

/* The folder's name. In Hugging Face's cache that is a commit, and the repository's name stands two levels up. */
static void put_name(const char *folder, kq_gguf_writer *writer) {
    char path[PATH_MAX];
    if (!realpath(folder, path)) return;
    char *repository = strstr(path, "/models--"), *snapshots = repository ? strstr(repository, "/snapshots/") : NULL;
    if (snapshots) *snapshots = 0;
    const char *name = strrchr(path, '/') + 1;
    while (snapshots && strstr(name, "--")) name = strstr(name, "--") + 2;
    kq_gguf_put_text(writer, "general.name", name);
}

static kq_status convert(kq_checkpoint *checkpoint, const kq_mix *mix, kq_output *output,
                         const kq_emit_options *options) {
    KQ_TRY(kq_config_read(checkpoint->folder, &checkpoint->model));
    if (!output->path) return KQ_OK;
    KQ_TRY(kq_folder_read_rest(checkpoint->folder));
    KQ_TRY(kq_checkpoint_survey(checkpoint, mix));
    output->parts = checkpoint->parts;
    output->count = checkpoint->count;

    KQ_TRY(kq_gguf_writer_create(&output->writer));
    kq_blueprint_describe(&checkpoint->model, mix, output->writer);
    put_name(checkpoint->folder->path, output->writer);
    kq_config_describe(checkpoint->folder, &checkpoint->model, output->writer);
    KQ_TRY(kq_convert_tokenizer(checkpoint->folder, checkpoint->model.vocabulary, output->writer));
    KQ_TRY(kq_emit(output, 1, options));
    return kq_gguf_finish(output->writer, true);
}

kq_status kq_convert(const char *folder, const char *path, const char *mix, kq_progress *progress, void *user) {
    if (!folder) return kq_fail(KQ_ERROR_ARGUMENT, "kq_convert needs a folder");
    kq_mix formats;
    KQ_TRY(kq_mix_for_quantizing(mix, &formats));

    kq_folder input;
    kq_checkpoint checkpoint = {&input};
    kq_output output = {.path = path};
    kq_status status = kq_folder_open(folder, &input);
    if (status == KQ_OK)
        status = convert(&checkpoint, &formats, &output,
                         &(kq_emit_options){kq_checkpoint_rows, &checkpoint, 0, progress, user});
    kq_gguf_writer_free(output.writer);
    kq_checkpoint_free(&checkpoint);
    kq_folder_close(&input);
    return status;
}
