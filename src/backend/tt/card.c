/* The transport to a card, through the tt-kmd driver. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "backend/tt/abi.h"
#include "backend/tt/driver.h"
#include "backend/tt/transport.h"
#include "base/error.h"

enum { IDLE_NANOSECONDS = 20000, PATIENCE = 100000 };

typedef struct {
    kq_tt_transport transport;
    int file;
    uint32_t window;
    uint8_t *uncached, *combining; /* two views of the window: for single words, and for bulk */
} card;

static kq_status ask(int file, unsigned long request, void *argument, const char *purpose) {
    if (!ioctl(file, request, argument)) return KQ_OK;
    return kq_fail(KQ_ERROR_DEVICE, "the tt-kmd driver could not %s: %s", purpose, strerror(errno));
}

static kq_status aim(kq_tt_transport *transport, uint32_t tile, uint64_t base) {
    const card *self = (card *)transport;
    kq_tt_window_target target = {self->window, .base = base, kq_tt_x(tile), kq_tt_y(tile),
                                  .ordering = KQ_TT_STRICT_ORDER};
    return ask(self->file, KQ_TT_AIM_WINDOW, &target, "aim a window");
}

static bool is_word(uint32_t offset, uint32_t size) { return size == sizeof(uint32_t) && offset % size == 0; }

static void read_window(kq_tt_transport *transport, uint32_t offset, void *host, uint32_t size) {
    const card *self = (card *)transport;
    if (is_word(offset, size)) memcpy(host, &(uint32_t){*(volatile uint32_t *)(self->uncached + offset)}, size);
    else memcpy(host, self->combining + offset, size);
    __sync_synchronize();
}

static void write_window(kq_tt_transport *transport, uint32_t offset, const void *host, uint32_t size) {
    const card *self = (card *)transport;
    if (is_word(offset, size)) *(volatile uint32_t *)(self->uncached + offset) = kq_load32(host);
    else memcpy(self->combining + offset, host, size);
    __sync_synchronize(); /* empties the write-combining buffers */
}

static kq_status write_on_exit(kq_tt_transport *transport, uint32_t tile, uint32_t address, uint32_t word) {
    kq_tt_closing_write write = {sizeof write, .enabled = 1, kq_tt_x(tile), kq_tt_y(tile), .address = address, word};
    return ask(((card *)transport)->file, KQ_TT_WRITE_ON_CLOSE, &write, "register a write for the program's exit");
}

static void idle(kq_tt_transport *transport) {
    (void)transport;
    nanosleep(&(struct timespec){0, IDLE_NANOSECONDS}, NULL);
}

/* Closing the file frees its window. */
static void close_card(kq_tt_transport *transport) {
    card *self = (card *)transport;
    if (self->uncached) munmap(self->uncached, KQ_TT_WINDOW);
    if (self->combining) munmap(self->combining, KQ_TT_WINDOW);
    close(self->file);
    free(self);
}

static kq_status open_blackhole(const char *path, int flags, int *file) {
    *file = open(path, O_RDWR | O_CLOEXEC | flags);
    if (*file < 0) return kq_fail(KQ_ERROR_DEVICE, "cannot open %s: %s", path, strerror(errno));
    kq_tt_device_info info = {sizeof info - sizeof info.room};
    kq_status status = ask(*file, KQ_TT_DEVICE_INFO, &info, "describe the card");
    if (!status && (info.vendor != KQ_TT_VENDOR || info.device != KQ_TT_BLACKHOLE))
        status = kq_fail(KQ_ERROR_DEVICE, "%s is %04x:%04x, not a Blackhole", path, info.vendor, info.device);
    if (status) close(*file);
    return status;
}

kq_status kq_tt_probe_card(const char *path) {
    int file;
    KQ_TRY(open_blackhole(path, O_APPEND, &file)); /* without O_APPEND, opening asks for full power */
    close(file);
    return KQ_OK;
}

static kq_status map_view(const card *self, uint64_t offset, uint8_t **view) {
    void *mapped = mmap(NULL, KQ_TT_WINDOW, PROT_READ | PROT_WRITE, MAP_SHARED, self->file, (off_t)offset);
    if (mapped == MAP_FAILED) return kq_fail(KQ_ERROR_DEVICE, "cannot map the card's window: %s", strerror(errno));
    *view = mapped;
    return KQ_OK;
}

static kq_status claim(card *self, const char *path) {
    if (flock(self->file, LOCK_EX | LOCK_NB)) return kq_fail(KQ_ERROR_DEVICE, "%s is in use", path);
    kq_tt_window_request request = {KQ_TT_WINDOW};
    KQ_TRY(ask(self->file, KQ_TT_ALLOCATE_WINDOW, &request, "allocate a window"));
    self->window = request.id;
    KQ_TRY(map_view(self, request.uncached_offset, &self->uncached));
    return map_view(self, request.combining_offset, &self->combining);
}

kq_status kq_tt_open_card(const char *path, kq_tt_transport **transport) {
    int file;
    KQ_TRY(open_blackhole(path, 0, &file));
    card *self = malloc(sizeof *self);
    if (!self) {
        close(file);
        return kq_out_of_memory();
    }
    *self = (card){{aim, read_window, write_window, write_on_exit, idle, PATIENCE, close_card}, file};
    const kq_status status = claim(self, path);
    if (status) close_card(&self->transport);
    else *transport = &self->transport;
    return status;
}
