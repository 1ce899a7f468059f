#include "support/gguf_checks.h"

#include <ftw.h>
#include <stdlib.h>

#include "support/gguf_image.h"

kq_file *opened(const char *path) {
    kq_file *file;
    assert_ok(kq_file_open(path, &file));
    return file;
}

void assert_path_refused(const char *path, kq_status status, const char *message) {
    kq_file *file;
    assert_fails(kq_file_open(path, &file), status, message);
    assert_null(file);
}

void assert_own_bytes(const kq_file *file, const char *names) {
    for (const char *letter = names; *letter; letter++) {
        const kq_gguf_tensor *tensor = kq_gguf_find_tensor(file, (char[]){*letter, 0});
        assert_ptr_equal(tensor, kq_gguf_tensor_at(file, (size_t)(letter - names)));
        assert_int_equal(tensor->size, TENSOR_BYTES);
        kq_gguf_release(tensor->data, tensor->size);
        for (size_t i = 0; i < TENSOR_BYTES; i++) assert_int_equal(tensor->data[i], *letter);
    }
    assert_null(kq_gguf_tensor_at(file, strlen(names)));
    assert_null(kq_gguf_find_tensor(file, "absent"));
}

int enter_folder(void **state) {
    *state = strdup(BUILD_FOLDER "/gguf-XXXXXX");
    return !mkdtemp(*state) || chdir(*state);
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *walk) {
    (void)facts, (void)kind, (void)walk;
    return remove(path);
}

int remove_folder(void **state) {
    const int failed = nftw(*state, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return failed;
}
