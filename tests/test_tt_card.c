/* The Tenstorrent back end's host side, against a mock of the tt-kmd driver. The "device node" is a temporary file,
 * this program's own ioctl() answers for it, and aiming the window maps another part of a sparse file behind it. The
 * mock reads requests at the byte offsets of the driver's published header, not through the library's structures. */
#include <errno.h>
#include <linux/ioctl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend/tt/device.h"
#include "support/test.h"

enum { WINDOW = 2 << 20, WINDOW_ID = 7, MOST_TARGETS = 512, PATIENCE = 5 };
#define RESET 0xffb121b0u
#define MAIL(field) (KQ_TT_MAILBOX + offsetof(kq_tt_mailbox, field))

typedef struct {
    uint64_t x, y, base;
} target;

static struct {
    char path[64];
    int contents;
    uint16_t device_id;
    unsigned long failing; /* a request that gets an error */
    bool allocated, silent;
    int busy_polls; /* for which the firmware works without finishing */
    void *views[2];
    target targets[MOST_TARGETS], closing_write;
    size_t target_count;
} mock;

static uint64_t field(const void *request, size_t offset, size_t size) {
    uint64_t value = 0;
    memcpy(&value, (const char *)request + offset, size);
    return value;
}

static off_t place_of(uint64_t x, uint64_t y, uint64_t address) {
    const target wanted = {x, y, address - address % WINDOW};
    size_t i = 0;
    while (i < mock.target_count && memcmp(&mock.targets[i], &wanted, sizeof wanted) != 0) i++;
    assert_true(i < MOST_TARGETS);
    if (i == mock.target_count) mock.targets[mock.target_count++] = wanted;
    return (off_t)(i * WINDOW + address % WINDOW);
}

static uint32_t peek(int x, int y, uint64_t address) {
    uint32_t word;
    assert_int_equal(pread(mock.contents, &word, sizeof word, place_of(x, y, address)), sizeof word);
    return word;
}

static void poke(int x, int y, uint64_t address, uint32_t word) {
    assert_int_equal(pwrite(mock.contents, &word, sizeof word, place_of(x, y, address)), sizeof word);
}

static void find_views(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512];
    while (fgets(line, sizeof line, maps)) {
        void *start, *end;
        if (!strstr(line, mock.path) || sscanf(line, "%p-%p", &start, &end) != 2) continue;
        for (char *view = start; view < (char *)end; view += WINDOW) mock.views[mock.views[0] != NULL] = view;
    }
    fclose(maps);
    assert_non_null(mock.views[1]);
}

static void aim_window(const void *request) {
    assert_true(mock.allocated);
    assert_int_equal(field(request, 0, 4), WINDOW_ID);
    assert_int_equal(field(request, 8, 8) % WINDOW, 0);
    assert_int_equal(field(request, 20, 6), 0); /* network 0, no multicast */
    assert_int_equal(field(request, 26, 1), 1); /* strict order */
    assert_int_equal(field(request, 27, 5) | field(request, 32, 8), 0);
    if (!mock.views[0]) find_views();
    const off_t place = place_of(field(request, 16, 2), field(request, 18, 2), field(request, 8, 8));
    for (int i = 0; i < 2; i++)
        assert_ptr_equal(
            mmap(mock.views[i], WINDOW, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, mock.contents, place),
            mock.views[i]);
}

int ioctl(int file, unsigned long number, ...) {
    va_list arguments;
    va_start(arguments, number);
    char *request = va_arg(arguments, char *);
    va_end(arguments);
    (void)file;
    if (number == mock.failing) return errno = EINVAL, -1;
    switch (number) {
    case _IO(0xfa, 0):
        assert_int_equal(field(request, 0, 4), 20);
        memcpy(request + 8, (uint16_t[]){0x1e52, mock.device_id}, 4);
        return 0;
    case _IO(0xfa, 11):
        assert_int_equal(field(request, 0, 8), WINDOW);
        memcpy(request + 16, (uint64_t[]){WINDOW_ID, 0, 2ull * WINDOW, 0}, 32);
        mock.allocated = true;
        mock.views[0] = mock.views[1] = NULL;
        return 0;
    case _IO(0xfa, 13): aim_window(request); return 0;
    case _IO(0xfa, 14):
        assert_int_equal(field(request, 0, 8), 32);
        assert_int_equal(field(request, 8, 1), 1);
        assert_int_equal(field(request, 24, 8), 1);
        mock.closing_write = (target){field(request, 9, 1), field(request, 10, 1), field(request, 16, 8)};
        return 0;
    default: return errno = ENOTTY, -1;
    }
}

/* All that the firmware does here is answer the doorbell. */
static void play_firmware(kq_tt_transport *transport) {
    (void)transport;
    if (mock.silent) return;
    if (mock.busy_polls-- > 0) poke(14, 11, MAIL(progress), mock.busy_polls);
    else poke(1, 2, MAIL(done), peek(1, 2, MAIL(doorbell)));
}

static void publish_telemetry(uint32_t tag, uint32_t value) {
    enum { TABLE = 0x10000100, VALUES = 0x10000400 };
    const uint32_t count = peek(8, 0, TABLE + 4);
    poke(8, 0, 0x80030434, TABLE);
    poke(8, 0, 0x80030430, VALUES);
    poke(8, 0, TABLE + 4, count + 1);
    poke(8, 0, TABLE + 8 + 4 * count, (9 - count) << 16 | tag);
    poke(8, 0, VALUES + 4 * (9 - count), value);
}

static int plug_in(void **state) {
    (void)state;
    memset(&mock, 0, sizeof mock);
    strcpy(mock.path, "/tmp/keepquant-card-XXXXXX"); /* NOLINT(clang-analyzer-security.insecureAPI.strcpy) */
    mock.device_id = 0xb140;
    mock.contents = memfd_create("card", 0);
    if (close(mkstemp(mock.path)) || ftruncate(mock.contents, (off_t)MOST_TARGETS * WINDOW)) return -1;
    publish_telemetry(1, 0x1234);
    return 0;
}

static int unplug(void **state) {
    (void)state;
    return close(mock.contents) | unlink(mock.path);
}

static kq_status open_mock(kq_device **device) {
    if ((uintptr_t)kq_tt_firmware == (uintptr_t)kq_tt_firmware_end) skip();
    kq_tt_transport *transport;
    assert_ok(kq_tt_open_card(mock.path, &transport));
    transport->idle = play_firmware;
    transport->patience = PATIENCE;
    return kq_tt_open(transport, KQ_TT_TILES, &(kq_device_info){"tt:mock"}, device);
}

static int tiles_with_reset(uint32_t value) {
    int count = 0;
    for (int y = 2; y <= 11; y++)
        for (int x = 1; x <= 14; x += x == 7 ? 3 : 1) count += peek(x, y, RESET) == value;
    return count;
}

static void a_card_runs_120_tiles_and_is_left_in_reset(void **state) {
    (void)state;
    poke(14, 11, MAIL(arrived), 0xdeadbeef);
    kq_device *device;
    assert_ok(open_mock(&device));
    assert_int_equal(tiles_with_reset(0x46800), 120);
    assert_int_equal(peek(14, 11, 0), kq_load32(kq_tt_firmware));
    assert_int_equal(peek(14, 11, MAIL(rank)), 119);
    assert_int_equal(peek(14, 11, MAIL(arrived)), 0);
    for (size_t i = 0; i < mock.target_count; i++) assert_true(mock.targets[i].x < 15);
    assert_memory_equal(&mock.closing_write, (&(target){1, 2, MAIL(stop)}), sizeof(target));

    kq_tt_transport *second;
    assert_fails(kq_tt_open_card(mock.path, &second), KQ_ERROR_DEVICE, "is in use");
    kq_device_close(device);
    assert_int_equal(tiles_with_reset(0x47800), 120);
}

/* The expected rows are those of the vendor's blackhole_140_arch.yaml, for network 0. */
static void check_ports(const int rows[KQ_TT_BANKS]) {
    enum { STRIPE = KQ_TT_BANKS * KQ_TT_PAGE, WORDS = 2 * STRIPE / 4 };
    kq_device *device;
    assert_ok(open_mock(&device));
    kq_tt_chip *chip = &((kq_tt_device *)device)->chip;
    static uint32_t words[WORDS], again[WORDS];
    for (int i = 0; i < WORDS; i++) words[i] = i + 1;
    const uint64_t in_bank = 0xfee00000 - KQ_TT_PAGE; /* near the top, and across the window's edge */
    assert_ok(kq_tt_write(chip, in_bank * KQ_TT_BANKS, words, sizeof words));
    for (int page = 0; page < 2 * KQ_TT_BANKS; page++)
        assert_int_equal(peek(17 + page % 8 / 4, rows[page % 8], in_bank + (uint64_t)(page / 8) * KQ_TT_PAGE),
                         page * KQ_TT_PAGE / 4 + 1);
    assert_ok(kq_tt_read(chip, again, in_bank * KQ_TT_BANKS + 3, sizeof again - 5));
    assert_memory_equal(again, (char *)words + 3, sizeof again - 5);
    kq_device_close(device);
}

static void memory_is_reached_through_the_card_firmwares_ports(void **state) {
    (void)state;
    check_ports((int[]){14, 15, 18, 21, 14, 17, 20, 23});
    publish_telemetry(72, 0x1110);
    check_ports((int[]){12, 16, 19, 22, 14, 17, 20, 23});
}

static void other_cards_and_old_drivers_are_refused(void **state) {
    (void)state;
    kq_tt_transport *transport;
    kq_device *device;
    mock.failing = _IO(0xfa, 11);
    assert_fails(kq_tt_open_card(mock.path, &transport), KQ_ERROR_DEVICE, "could not allocate a window");
    mock.failing = _IO(0xfa, 14);
    assert_fails(open_mock(&device), KQ_ERROR_DEVICE, "could not register a write");
    mock.failing = 0;
    publish_telemetry(36, 0x7f);
    assert_fails(open_mock(&device), KQ_ERROR_DEVICE, "7 memory banks");
    assert_int_equal(tiles_with_reset(0), 120);
    mock.device_id = 0x401e;
    assert_fails(kq_tt_probe_card(mock.path), KQ_ERROR_DEVICE, "not a Blackhole");
}

static void a_slow_step_is_awaited_and_a_silent_card_is_an_error(void **state) {
    (void)state;
    kq_device *device;
    void *data;
    assert_ok(open_mock(&device));
    assert_ok(device->backend->allocate(device, 512, false, &data));
    mock.busy_polls = 10 * PATIENCE;
    assert_ok(device->backend->copy(device, data, (char *)data + 256, 256));
    mock.silent = true;
    assert_fails(device->backend->copy(device, data, (char *)data + 256, 256), KQ_ERROR_DEVICE, "stopped answering");
    assert_fails(device->backend->read(device, &(char){0}, data, 1), KQ_ERROR_DEVICE, "stopped answering");
    kq_device_close(device);
    assert_int_equal(tiles_with_reset(0x47800), 120);
    assert_fails(open_mock(&device), KQ_ERROR_DEVICE, "stopped answering");
}

static void freed_memory_is_used_again_and_too_much_is_refused(void **state) {
    (void)state;
    kq_device *device;
    assert_ok(open_mock(&device));
    const kq_backend *backend = device->backend;
    const uint64_t all = backend->free_bytes(device);
    assert_in_range(all, 34200000000, 32ull << 30);
    void *first, *rest, *again;
    assert_ok(backend->allocate(device, 1000, false, &first));
    assert_ok(backend->allocate(device, all - 1024, false, &rest));
    assert_ptr_equal(rest, (char *)first + 1024);
    assert_fails(backend->allocate(device, 1, false, &again), KQ_ERROR_MEMORY, "free in one piece");
    backend->release(device, first, 1000, false);
    assert_fails(backend->allocate(device, SIZE_MAX, false, &again), KQ_ERROR_MEMORY, "free in one piece");
    assert_ok(backend->allocate(device, 1024, false, &again));
    assert_ptr_equal(again, first);
    kq_device_close(device);
}

int main(void) {
#define WITH_CARD(test) cmocka_unit_test_setup_teardown(test, plug_in, unplug)
    const struct CMUnitTest tests[] = {
        WITH_CARD(a_card_runs_120_tiles_and_is_left_in_reset),
        WITH_CARD(memory_is_reached_through_the_card_firmwares_ports),
        WITH_CARD(other_cards_and_old_drivers_are_refused),
        WITH_CARD(a_slow_step_is_awaited_and_a_silent_card_is_an_error),
        WITH_CARD(freed_memory_is_used_again_and_too_much_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
