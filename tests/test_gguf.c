/* The GGUF reader on files built byte by byte, whole and damaged, and the writer. Each test has an empty folder. */
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/random.h"
#include "gguf/writer.h"
#include "support/gguf_image.h"

enum { F32 = 0, Q8_0 = 8 };

#define PATH "model.gguf"

static kq_file *opened(const char *path) {
    kq_file *file;
    assert_ok(kq_file_open(path, &file));
    return file;
}

static void assert_path_refused(const char *path, kq_status status, const char *message) {
    kq_file *file;
    assert_fails(kq_file_open(path, &file), status, message);
    assert_null(file);
}

static void assert_refused(image file, kq_status status, const char *message) {
    save(PATH, file.bytes, file.size);
    assert_path_refused(PATH, status, message);
    assert_non_null(strstr(kq_last_error(), PATH));
}

/* Each tensor is filled with its one-letter name. */
static void assert_own_bytes(const kq_file *file, const char *names) {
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

static kq_gguf_writer *writer_of_one_tensor(void) {
    kq_gguf_writer *writer;
    assert_ok(kq_gguf_writer_create(&writer));
    assert_int_equal(kq_gguf_add_tensor(writer, "a", F32, (int64_t[]){2, 2, 1, 1}), 0);
    return writer;
}

static void assert_integer(const kq_file *file, const char *key, size_t index, int64_t expected) {
    int64_t integer;
    double real;
    assert_ok(kq_gguf_integer(kq_gguf_find(file, key), index, &integer));
    assert_ok(kq_gguf_real(kq_gguf_find(file, key), index, &real));
    assert_true(integer == expected && real == (double)expected);
}

static void written_values_read_back(void **state) {
    (void)state;
    kq_gguf_writer *writer = writer_of_one_tensor();
    static const struct {
        const char *key;
        kq_gguf_type type;
        int64_t expected;
    } ones[] = {{"u8", KQ_GGUF_U8, 255},   {"i8", KQ_GGUF_I8, -1},           {"u16", KQ_GGUF_U16, 65535},
                {"i16", KQ_GGUF_I16, -1},  {"u32", KQ_GGUF_U32, UINT32_MAX}, {"i32", KQ_GGUF_I32, -1},
                {"bool", KQ_GGUF_BOOL, 1}, {"i64", KQ_GGUF_I64, -1}};
    const int64_t all_ones[] = {-1, -1};
    for (size_t i = 0; i < KQ_COUNT(ones); i++) kq_gguf_put_array(writer, ones[i].key, ones[i].type, all_ones, 2);
    kq_gguf_put(writer, "u64", KQ_GGUF_U64, all_ones);
    kq_gguf_put_f32(writer, "real", 0.25f);
    kq_gguf_put_text(writer, "text", "words");
    assert_ok(kq_gguf_begin(writer, PATH));
    assert_ok(kq_gguf_write(writer, 6, "aaaaaaaaaa", 10));
    assert_fails(kq_gguf_finish(writer, false), KQ_ERROR_ARGUMENT, "not all written");
    assert_ok(kq_gguf_write(writer, 0, "aaaaaa", 6));
    assert_int_not_equal(access(PATH, F_OK), 0);
    assert_path_refused(PATH ".partial", KQ_ERROR_FORMAT, "not a GGUF file");
    assert_ok(kq_gguf_finish(writer, true));
    kq_gguf_writer_free(writer);

    kq_file *file = opened(PATH);
    assert_own_bytes(file, "a");
    for (size_t i = 0; i < KQ_COUNT(ones); i++) assert_integer(file, ones[i].key, 1, ones[i].expected);
    int64_t integer;
    double real;
    kq_string text;
    assert_ok(kq_gguf_real(kq_gguf_find(file, "real"), 0, &real));
    assert_ok(kq_gguf_string(kq_gguf_find(file, "text"), 0, &text));
    assert_true(real == 0.25 && text.size == 5 && !memcmp(text.data, "words", 5));
    assert_fails(kq_gguf_integer(kq_gguf_find(file, "u64"), 0, &integer), KQ_ERROR_FORMAT, "u64 is too large");
    assert_fails(kq_gguf_integer(kq_gguf_find(file, "u8"), 2, &integer), KQ_ERROR_FORMAT, "u8 has 2 elements");
    assert_fails(kq_gguf_integer(kq_gguf_find(file, "real"), 0, &integer), KQ_ERROR_FORMAT, "real is not an integer");
    assert_fails(kq_gguf_real(kq_gguf_find(file, "text"), 0, &real), KQ_ERROR_FORMAT, "text is not a number");
    assert_fails(kq_gguf_string(kq_gguf_find(file, "u8"), 0, &text), KQ_ERROR_FORMAT, "u8 is not a string");
    kq_file_close(file);
}

/* A limit on the size of files stands in for a full disk. */
static void failed_write_keeps_the_old_file(void **state) {
    (void)state;
    const image old = sample(3, 32, 0);
    save(PATH, old.bytes, old.size);
    kq_gguf_writer *writer = writer_of_one_tensor(), *rival = writer_of_one_tensor();
    assert_ok(kq_gguf_begin(writer, PATH));
    assert_fails(kq_gguf_begin(rival, PATH), KQ_ERROR_IO, "another program");
    kq_gguf_writer_free(rival);
    assert_int_equal(access(PATH ".partial", F_OK), 0);

    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){72, usual.rlim_max});
    const kq_status status = kq_gguf_write(writer, 0, old.bytes, TENSOR_BYTES);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_fails(status, KQ_ERROR_IO, "cannot write " PATH);
    kq_gguf_writer_free(writer);
    assert_int_not_equal(access(PATH ".partial", F_OK), 0);
    kq_file *file = opened(PATH);
    assert_own_bytes(file, "cab");
    kq_file_close(file);

    assert_int_equal(mkfifo("pipe", 0600), 0);
    writer = writer_of_one_tensor();
    assert_fails(kq_gguf_begin(writer, "pipe"), KQ_ERROR_IO, "not a regular file");
    kq_gguf_writer_free(writer);
}

static int enter_folder(void **state) {
    *state = strdup(BUILD_FOLDER "/gguf-XXXXXX");
    return !mkdtemp(*state) || chdir(*state);
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *walk) {
    (void)facts, (void)kind, (void)walk;
    return remove(path);
}

static int remove_folder(void **state) {
    const int failed = nftw(*state, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return failed;
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, enter_folder, remove_folder)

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
        IN_FOLDER(written_values_read_back),
        IN_FOLDER(failed_write_keeps_the_old_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
