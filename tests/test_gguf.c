/* The GGUF reader on files built byte by byte, whole and damaged. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/random.h"
#include "support/gguf_checks.h"
#include "support/gguf_image.h"

enum { F32 = 0, Q8_0 = 8 };

#define PATH "model.gguf"

static void assert_refused(image file, kq_status status, const char *message) {
    save(PATH, file.bytes, file.size);
    assert_path_refused(PATH, status, message);
    assert_non_null(strstr(kq_last_error(), PATH));
}

/* The tensors are listed in another order than they lie in. */
static image sample(uint32_t version, uint32_t alignment, size_t header_padding) {
    image file = start(version, 3, 3);
    add_array(&file, "padding", KQ_GGUF_U8, header_padding);
    file.size += header_padding;
    add_array(&file, "words", KQ_GGUF_STRING, 2);
    add_text(&file, "one");
    add_text(&file, "");
    add_count(&file, "general.alignment", alignment);
    const uint64_t step = KQ_ROUND_UP((uint64_t)TENSOR_BYTES, alignment);
    add_tensor(&file, "c", 2, 2, F32, 2 * step);
    add_tensor(&file, "a", 4, 1, F32, 0);
    add_tensor(&file, "b", 1, 4, F32, step);
    for (int i = 0; i < 3; i++) add_data(&file, alignment, "abc"[i]);
    return file;
}

static void any_alignment_and_header_length(void **state) {
    (void)state;
    static const uint32_t alignments[] = {1, 8, 16, 24, 32, 64, 512};
    for (size_t i = 0; i < KQ_COUNT(alignments); i++)
        for (size_t turn = 0; turn < 128; turn++) {
            const image bytes = sample(2 + i % 2, alignments[i], turn / 2);
            save(PATH, bytes.bytes, turn % 2 ? KQ_ROUND_UP(bytes.size, alignments[i]) : bytes.size);
            kq_file *file = opened(PATH);
            assert_own_bytes(file, "cab");
            kq_file_close(file);
        }
}

static void every_truncation(void **state) {
    (void)state;
    const image whole = sample(3, 32, 5);
    for (image cut = whole; --cut.size;) {
        char sizes[64];
        snprintf(sizes, sizeof sizes, "truncated: it has %zu bytes and needs ", cut.size);
        assert_refused(cut, KQ_ERROR_FORMAT, sizes);
        snprintf(sizes, sizeof sizes, "needs %zu;", whole.size);
        if (cut.size >= whole.size - 80) assert_non_null(strstr(kq_last_error(), sizes));
    }
}

static void assert_inside(const void *bytes, size_t size, const image *whole) {
    assert_non_null(memmem(whole->bytes, whole->size, bytes, size));
}

static void corruption_is_refused_or_stays_in_bounds(void **state) {
    (void)state;
    uint64_t random = 1;
    int accepted = 0;
    enum { TRIALS = 5000 };
    for (int trial = 0; trial < TRIALS; trial++) {
        image bytes = sample(3, 32, 5);
        for (int i = 0; i <= trial % 3; i++) {
            const uint64_t bits = kq_random(&random);
            const uint8_t choices[] = {0, 0xff, bits >> 8 & 15, bits >> 8 & 0xff};
            bytes.bytes[(bits >> 32) % bytes.size] = choices[bits & 3];
        }
        save(PATH, bytes.bytes, bytes.size);
        kq_file *file;
        if (kq_file_open(PATH, &file) != KQ_OK) continue;
        accepted++;
        const kq_gguf_tensor *tensor;
        for (size_t i = 0; (tensor = kq_gguf_tensor_at(file, i)); i++)
            assert_inside(tensor->data, tensor->size, &bytes);
        const kq_gguf_value *value;
        kq_string text;
        for (size_t i = 0; (value = kq_gguf_value_at(file, i)); i++)
            for (size_t j = 0; kq_gguf_string(value, j, &text) == KQ_OK; j++)
                assert_inside(text.data, text.size, &bytes);
        kq_file_close(file);
    }
    assert_in_range(accepted, TRIALS / 10, TRIALS * 9 / 10);
}

static void what_is_not_a_model_is_named(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"", "is empty"},
        {"<!DOCTYPE html>\n", "/resolve/"},
        {"\xef\xbb\xbf\r\n <html>", "HTML"},
        {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
        {"Entry not found", "server's error"},
        {"PK\3\4", "archive"},
        {"tjgg....", "older than GGUF"},
        {"x", "not a GGUF file"},
    };
    for (size_t i = 0; i < KQ_COUNT(cases); i++) {
        save(PATH, cases[i][0], strlen(cases[i][0]));
        assert_path_refused(PATH, KQ_ERROR_FORMAT, cases[i][1]);
    }
    assert_refused((image){"<\0\0\0\0\0\0\0{\"a\":", 13}, KQ_ERROR_FORMAT, "safetensors");
    assert_path_refused("absent.gguf", KQ_ERROR_IO, "absent.gguf: No such file");
    assert_path_refused(".", KQ_ERROR_IO, "folder");
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_path_refused("pipe", KQ_ERROR_IO, "not a regular file");
    assert_refused(start(1, 0, 0), KQ_ERROR_UNSUPPORTED, "version 1");
    assert_refused(start(4, 0, 0), KQ_ERROR_UNSUPPORTED, "version 4");
    assert_refused(start(3 << 24, 0, 0), KQ_ERROR_UNSUPPORTED, "big-endian");
}

static image with_second_tensor(const char *name, uint64_t columns, uint64_t rows, uint32_t type, uint64_t offset) {
    image file = start(3, 2, 0);
    add_tensor(&file, "a", 16, 1, F32, 0);
    add_tensor(&file, name, columns, rows, type, offset);
    file.size += 256;
    return file;
}

static void limits_and_contradictions(void **state) {
    (void)state;
    assert_refused(start(3, KQ_GGUF_MAX_TENSORS + 1, 0), KQ_ERROR_FORMAT, "limit of 262144 tensors");
    assert_refused(start(3, 0, UINT64_MAX), KQ_ERROR_FORMAT, "limit of 65536 metadata");
    assert_refused(with_second_tensor("a", 4, 1, F32, 64), KQ_ERROR_FORMAT, "tensor a appears twice");
    assert_refused(with_second_tensor("b", 4, 1, F32, 32), KQ_ERROR_FORMAT, "a and b overlap");
    assert_refused(with_second_tensor("b", 4, 1, F32, 65), KQ_ERROR_FORMAT, "impossible offset");
    assert_refused(with_second_tensor("b", 8, 1, F32, UINT64_MAX - 31), KQ_ERROR_FORMAT, "impossible offset");
    assert_refused(with_second_tensor("b", 1ull << 32, 1ull << 32, F32, 64), KQ_ERROR_FORMAT, "impossible dimension");
    assert_refused(with_second_tensor("b", 4, 0, F32, 64), KQ_ERROR_FORMAT, "impossible dimension");
    assert_refused(with_second_tensor("b", 16, 2, Q8_0, 64), KQ_ERROR_FORMAT, "a Q8_0 block holds 32");
    assert_refused(with_second_tensor("\033[2J", 4, 1, F32, 64), KQ_ERROR_FORMAT, "not text");
    char long_name[KQ_GGUF_MAX_NAME + 2] = {0};
    memset(long_name, 'n', KQ_GGUF_MAX_NAME + 1);
    assert_refused(with_second_tensor(long_name, 4, 1, F32, 64), KQ_ERROR_FORMAT, "bytes in a name");

    image file = start(3, 0, 2);
    add_count(&file, "key", 1);
    image twice = file, huge = file, nested = file, unaligned = file;
    add_count(&twice, "key", 2);
    assert_refused(twice, KQ_ERROR_FORMAT, "metadata key appears twice");
    add_array(&huge, "words", KQ_GGUF_STRING, 1ull << 61);
    assert_refused(huge, KQ_ERROR_FORMAT, "bytes of header");
    add_array(&nested, "rows", KQ_GGUF_ARRAY, 1);
    assert_refused(nested, KQ_ERROR_UNSUPPORTED, "array of arrays");
    add_count(&unaligned, "general.alignment", 0);
    assert_refused(unaligned, KQ_ERROR_FORMAT, "alignment is 0");
}

static void unknown_type_is_left_to_admission(void **state) {
    (void)state;
    const image bytes = with_second_tensor("b", 4, 1, 999, 64);
    save(PATH, bytes.bytes, bytes.size);
    kq_file *file = opened(PATH);
    assert_int_equal(kq_gguf_find_tensor(file, "b")->type, 999);
    assert_int_equal(kq_gguf_find_tensor(file, "b")->size, 0);
    kq_file_close(file);
}

static void offsets_past_32_bits(void **state) {
    (void)state;
    const uint64_t far = 5ull << 30;
    image bytes = start(3, 2, 0);
    add_tensor(&bytes, "wide", 1 << 20, far >> 22, F32, 0);
    add_tensor(&bytes, "z", 1, 1, F32, far);
    save(PATH, bytes.bytes, bytes.size);
    const int descriptor = open(PATH, O_WRONLY);
    assert_int_equal(pwrite(descriptor, "last", 4, (off_t)(KQ_ROUND_UP(bytes.size, 32) + far)), 4);
    close(descriptor);
    kq_file *file = opened(PATH);
    assert_int_equal(kq_gguf_find_tensor(file, "wide")->size, far);
    assert_memory_equal(kq_gguf_find_tensor(file, "z")->data, "last", 4);
    kq_file_close(file);
}

/* The first shard has the model's metadata and no tensors. */
static void save_shard(const char *path, uint32_t number, const char *tensor, uint32_t total) {
    image file = start(3, number > 0, number ? 3 : 4);
    if (!number) add_count(&file, "answer", 42);
    add_count(&file, "split.no", number);
    add_count(&file, "split.count", 3);
    add_count(&file, "split.tensors.count", total);
    if (number) add_tensor(&file, tensor, 4, 1, F32, 0);
    if (number) add_data(&file, 32, *tensor);
    save(path, file.bytes, file.size);
}

static void shards_through_links(void **state) {
    (void)state;
    static const char *const paths[] = {"set/m-00001-of-00003.gguf", "set/m-00002-of-00003.gguf",
                                        "set/m-00003-of-00003.gguf", "short.gguf", "m-00002-of-00003.gguf"};
    const char *const targets[] = {"../blob0", "../blob1", "../blob2", paths[2], paths[1]};
    assert_int_equal(mkdir("set", 0700), 0);
    save_shard("blob0", 0, NULL, 2);
    save_shard("blob1", 1, "a", 2);
    save_shard("blob2", 2, "b", 2);
    for (size_t i = 0; i < KQ_COUNT(paths); i++) assert_int_equal(symlink(targets[i], paths[i]), 0);
    for (size_t i = 0; i < KQ_COUNT(paths); i++) {
        kq_file *file = opened(paths[i]);
        assert_own_bytes(file, "ab");
        assert_non_null(kq_gguf_find(file, "answer"));
        assert_string_equal(kq_gguf_path(file), paths[i]);
        kq_file_close(file);
    }

    assert_path_refused("blob1", KQ_ERROR_IO, "ends in -00002-of-00003.gguf");
    save_shard("blob2", 2, "a", 2);
    assert_path_refused(paths[0], KQ_ERROR_FORMAT, "tensor a appears twice");
    save_shard("blob2", 2, "b", 5);
    assert_path_refused(paths[0], KQ_ERROR_FORMAT, "is not shard 3 of the same model");
    save_shard("blob2", 1, "b", 2);
    assert_path_refused(paths[0], KQ_ERROR_FORMAT, "is not shard 3 of the same model");
    unlink("blob2");
    assert_path_refused(paths[1], KQ_ERROR_IO, "set/m-00003-of-00003.gguf is missing");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_FOLDER(any_alignment_and_header_length),
        IN_FOLDER(every_truncation),
        IN_FOLDER(corruption_is_refused_or_stays_in_bounds),
        IN_FOLDER(what_is_not_a_model_is_named),
        IN_FOLDER(limits_and_contradictions),
        IN_FOLDER(unknown_type_is_left_to_admission),
        IN_FOLDER(offsets_past_32_bits),
        IN_FOLDER(shards_through_links),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
