/* The GGUF writer: what it wrote reads back, and a failure leaves the old file. */
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "gguf/writer.h"
#include "support/gguf_checks.h"
#include "support/gguf_image.h"

enum { F32 = 0 };

#define PATH "model.gguf"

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
    image old = start(3, 1, 0);
    add_tensor(&old, "z", 4, 1, F32, 0);
    add_data(&old, 32, 'z');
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
    assert_own_bytes(file, "z");
    kq_file_close(file);

    assert_int_equal(mkfifo("pipe", 0600), 0);
    writer = writer_of_one_tensor();
    assert_fails(kq_gguf_begin(writer, "pipe"), KQ_ERROR_IO, "not a regular file");
    kq_gguf_writer_free(writer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_FOLDER(written_values_read_back),
        IN_FOLDER(failed_write_keeps_the_old_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
