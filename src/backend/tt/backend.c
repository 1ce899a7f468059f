/* The Tenstorrent back end. A step is a list of commands in GDDR, which one doorbell starts. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "backend/tt/commands.h"
#include "backend/tt/device.h"
#include "backend/tt/upload.h"
#include "base/error.h"

#define SIMULATOR_VARIABLE "KEEPQUANT_TTSIM"
#define TILES_VARIABLE "KEEPQUANT_TT_TILES"

/* GDDR starts with the step, a command for copies, the schedules' commands and the batch. */
enum {
    COMMANDS_AT = KQ_TT_PAGE,
    ENTRIES_AT = COMMANDS_AT + (KQ_TT_MAX_COMMANDS + 1) * sizeof(kq_tt_command),
    HEAP_AT = KQ_ROUND_UP(ENTRIES_AT + KQ_TT_MAX_BATCH * sizeof(kq_tt_batch_entry), KQ_TT_PAGE),
};

enum { MAX_CARDS = 32, SIMULATOR = -1, PATH_BYTES = 32 };

static kq_tt_device *own(const kq_device *device) { return (kq_tt_device *)device; }

/* ---- Finding and opening ---- */

static const char *simulator_path(void) {
    const char *path = getenv(SIMULATOR_VARIABLE);
    return path && *path ? path : NULL;
}

static const char *card_path(int card, char path[PATH_BYTES]) {
    snprintf(path, PATH_BYTES, "/dev/tenstorrent/%d", card);
    return path;
}

static kq_status check_firmware(void) {
    if ((uintptr_t)kq_tt_firmware_end - (uintptr_t)kq_tt_firmware) return KQ_OK;
    return kq_fail(KQ_ERROR_DEVICE, "this build has no Tenstorrent firmware: it needs clang with RISC-V, and lld");
}

static kq_device_info describe(int card) {
    kq_device_info info = {"tt:sim", "Tenstorrent's simulator of a Blackhole P150", true, KQ_TT_MEMORY_BYTES,
                           KQ_TT_MEMORY_BYTES - HEAP_AT};
    if (card == SIMULATOR) return info;
    snprintf(info.name, sizeof info.name, "tt:%d", card);
    snprintf(info.description, sizeof info.description, "Tenstorrent Blackhole (untested on a card: run selftest)");
    return info;
}

static size_t list(kq_device_info *devices, size_t room) {
    const bool built = check_firmware() == KQ_OK;
    size_t count = 0;
    char path[PATH_BYTES];
    for (int card = SIMULATOR; built && card < MAX_CARDS; card++) {
        if (card == SIMULATOR ? !simulator_path() : kq_tt_probe_card(card_path(card, path)) != KQ_OK) continue;
        if (count < room) devices[count] = describe(card);
        count++;
    }
    if (count || !room) return KQ_MAX(count, 1);
    *devices = (kq_device_info){"tt"};
    snprintf(devices->description, sizeof devices->description, "%s",
             built ? "no Blackhole card was found, and " SIMULATOR_VARIABLE " names no simulator" : kq_last_error());
    return 1;
}

static void fill_table(kq_tt_device *self) {
    kq_kernel *row = self->kernels;
    const kq_format *format;
    for (size_t i = 0; (format = kq_format_at(i)); i++) *row++ = (kq_kernel){KQ_OP_EMBED, format, "scalar"};
    for (size_t i = 0; (format = kq_format_at(i)); i++) {
        const char *name = format->family == KQ_FAMILY_FLOAT         ? "slow-scalar"
                           : kq_tt_storage_of(format) == KQ_TT_SPLIT ? "slow-decode"
                                                                     : "matrix";
        *row++ = (kq_kernel){KQ_OP_MATMUL, format, name, .size_limit = KQ_TT_MAX_COLUMNS};
    }
    *row++ = (kq_kernel){KQ_OP_ATTENTION, NULL, "matrix", 2, KQ_MAX_HEAD_SIZE};
    *row++ = (kq_kernel){KQ_OP_DELTA, NULL, "inexact-vector", 0, KQ_MAX_DELTA_HEAD_SIZE, .inexact = true};
    *row++ = (kq_kernel){KQ_OP_PICK, NULL, "scalar"};
    self->device.kernels = self->kernels;
    self->device.kernel_count = row - self->kernels;
}

static void close_device(kq_device *device) {
    kq_tt_stop(&own(device)->chip);
    kq_tt_release_all(&own(device)->heap);
    munmap(device, sizeof(kq_tt_device));
}

static kq_status start(kq_tt_device *self, kq_tt_transport *transport, int tiles) {
    KQ_TRY(check_firmware());
    KQ_TRY(kq_tt_write_routines(&self->routines));
    fill_table(self);
    const kq_tt_image image = {kq_tt_firmware, self->routines.words, kq_tt_firmware_end - kq_tt_firmware,
                               self->routines.bytes, self->routines.common};
    return kq_tt_start(&self->chip, transport, tiles, &image);
}

kq_status kq_tt_open(kq_tt_transport *transport, int tiles, const kq_device_info *info, kq_device **device) {
    /* Mapped, since it is aligned, and most of it is never touched. */
    kq_tt_device *self = mmap(NULL, sizeof *self, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (self == MAP_FAILED) {
        transport->close(transport);
        return kq_out_of_memory();
    }
    self->device = (kq_device){&kq_tt_backend, *info};
    self->heap = (kq_tt_heap){HEAP_AT, KQ_TT_MEMORY_BYTES};
    self->chip.transport = transport;
    const kq_status status = start(self, transport, tiles);
    if (status) close_device(&self->device);
    else *device = &self->device;
    return status;
}

static bool parse_number(const char *text, int least, int most, int *number) {
    char *end;
    const long parsed = strtol(text, &end, 10);
    *number = (int)parsed;
    return end != text && !*end && parsed >= least && parsed <= most;
}

static kq_status open_device(const char *variant, int threads, kq_device **device) {
    (void)threads;
    int card = 0, tiles = KQ_TT_TILES;
    if (variant ? !strcmp(variant, "sim") : simulator_path() != NULL) card = SIMULATOR;
    else if (variant && !parse_number(variant, 0, MAX_CARDS - 1, &card))
        return kq_fail(KQ_ERROR_DEVICE, "there is no device tt:%s", variant);
    if (card == SIMULATOR && !simulator_path())
        return kq_fail(KQ_ERROR_DEVICE, "device tt:sim needs the path of libttsim.so in " SIMULATOR_VARIABLE);
    const char *fewer = getenv(TILES_VARIABLE);
    if (fewer && *fewer && !parse_number(fewer, 1, KQ_TT_TILES, &tiles))
        return kq_fail(KQ_ERROR_ARGUMENT, TILES_VARIABLE " is '%s', but must be from 1 to %d", fewer, KQ_TT_TILES);

    kq_tt_transport *transport;
    char path[PATH_BYTES];
    KQ_TRY(card == SIMULATOR ? kq_tt_open_simulator(simulator_path(), &transport)
                             : kq_tt_open_card(card_path(card, path), &transport));
    const kq_device_info info = describe(card);
    return kq_tt_open(transport, tiles, &info, device);
}

/* ---- Memory ---- */

static uint64_t free_bytes(const kq_device *device) {
    const kq_tt_heap *heap = &own(device)->heap;
    return heap->end - heap->start - heap->taken;
}

static size_t workspace_bytes(const kq_device *device, const kq_op *op, const kq_limits *limits) {
    kq_tt_command unused;
    return kq_tt_translate(op, limits, &own(device)->routines, NULL, &unused);
}

/* GDDR has no protection to guard a block with. */
static kq_status allocate(kq_device *device, size_t size, bool guarded, void **data) {
    (void)guarded;
    uint64_t address;
    KQ_TRY(kq_tt_allocate(&own(device)->heap, size, &address));
    *data = (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
    return KQ_OK;
}

static void release(kq_device *device, void *data, size_t size, bool guarded) {
    (void)size, (void)guarded;
    kq_tt_release(&own(device)->heap, kq_tt_address_of(data));
}

static kq_tt_chip *transferring(kq_device *device) {
    device->transfers++;
    return &own(device)->chip;
}

static kq_status upload(kq_device *device, const kq_weight *weight, const kq_weight_part *part) {
    return kq_tt_upload(transferring(device), weight, part);
}

static kq_status write_memory(kq_device *device, void *to, const void *host, size_t size) {
    return kq_tt_write(transferring(device), kq_tt_address_of(to), host, size);
}

static kq_status read_memory(kq_device *device, void *host, const void *from, size_t size) {
    return kq_tt_read(transferring(device), host, kq_tt_address_of(from), size);
}

static kq_status copy(kq_device *device, void *to, const void *from, size_t size) {
    const kq_tt_command command = {KQ_TT_COPY, .copy = {kq_tt_address_of(to), kq_tt_address_of(from), size}};
    KQ_TRY(kq_tt_write(transferring(device), COMMANDS_AT, &command, sizeof command));
    return kq_tt_run(&own(device)->chip, &(kq_tt_step){COMMANDS_AT, .command_count = 1});
}

static kq_status read_codebooks(kq_device *device, kq_codebooks *host) {
    kq_tt_mailbox mailbox;
    KQ_TRY(kq_tt_read_tile(transferring(device), kq_tt_tile(0), KQ_TT_MAILBOX, &mailbox, sizeof mailbox));
    return kq_tt_read_tile(&own(device)->chip, kq_tt_tile(0), mailbox.codebooks, host, sizeof *host);
}

/* ---- Steps ---- */

/* When there is no room for one more, all lists are forgotten. */
static kq_tt_list *list_for(kq_tt_device *self, const kq_schedule *schedule) {
    int used = 0;
    for (kq_tt_list *each = self->lists; each < self->lists + self->list_count; used += each++->count)
        if (each->ops == schedule->ops && each->count == schedule->op_count) return each;
    if (self->list_count == KQ_TT_MAX_LISTS || used + schedule->op_count > KQ_TT_MAX_COMMANDS)
        self->list_count = used = 0;
    self->lists[self->list_count] = (kq_tt_list){schedule->ops, used, schedule->op_count};
    return &self->lists[self->list_count++];
}

/* Puts the schedule's commands into GDDR, where they usually are already. A lone matrix's op changes with each call. */
static kq_status place_commands(kq_device *device, const kq_schedule *schedule, kq_tt_address *address) {
    kq_tt_device *self = own(device);
    if (schedule->op_count > KQ_TT_MAX_COMMANDS || schedule->limits.tokens > KQ_TT_MAX_BATCH)
        return kq_fail(KQ_ERROR_UNSUPPORTED, "device tt takes at most %d ops and %d tokens in a step",
                       KQ_TT_MAX_COMMANDS, KQ_TT_MAX_BATCH);
    kq_tt_list *placed = list_for(self, schedule);
    kq_tt_command *commands = self->commands + placed->first, command;
    for (int i = 0; i < placed->count; i++) {
        kq_tt_translate(&schedule->ops[i], &schedule->limits, &self->routines, schedule->workspace, &command);
        placed->uploaded &= !memcmp((uint8_t *)&commands[i], (uint8_t *)&command, sizeof command);
        memcpy(&commands[i], &command, sizeof command);
    }
    *address = COMMANDS_AT + (1 + placed->first) * sizeof command;
    if (!placed->uploaded)
        KQ_TRY(kq_tt_write(transferring(device), *address, commands, placed->count * sizeof command));
    placed->uploaded = true;
    return KQ_OK;
}

static kq_status prepare(kq_device *device, kq_schedule *schedule) {
    return place_commands(device, schedule, &(kq_tt_address){0});
}

/* Returns the most positions that a token sees. */
static int fill_entries(const kq_batch *batch, kq_tt_batch_entry *entries) {
    int depth = 0;
    for (int i = 0; i < batch->run_count; i++) {
        const kq_run run = entries[i].run = batch->runs[i];
        for (int t = 0; t < run.count; t++) {
            entries[run.first + t].slot = run.slot;
            entries[run.first + t].position = run.position + t;
        }
        depth = KQ_MAX(depth, run.position + run.count);
    }
    for (int i = 0; batch->ids && i < batch->tokens; i++) entries[i].id = batch->ids[i];
    for (int i = 0; i < batch->outputs; i++) entries[i].output_token = batch->output_tokens[i];
    return depth;
}

static kq_status run(kq_device *device, const kq_schedule *schedule, int first, const kq_batch *batch) {
    kq_tt_device *self = own(device);
    kq_tt_address commands;
    KQ_TRY(place_commands(device, schedule, &commands));
    const kq_tt_step step = {.commands = commands + first * sizeof(kq_tt_command),
                             .entries = ENTRIES_AT,
                             .command_count = (batch->outputs ? schedule->op_count : schedule->head) - first,
                             .tokens = batch->tokens,
                             .run_count = batch->run_count,
                             .outputs = batch->outputs,
                             .depth = fill_entries(batch, self->entries)};
    if (step.command_count <= 0) return KQ_OK;
    const size_t entries = KQ_MAX(batch->tokens, batch->outputs);
    KQ_TRY(kq_tt_write(transferring(device), ENTRIES_AT, self->entries, entries * sizeof *self->entries));
    return kq_tt_run(&self->chip, &step);
}

const kq_backend kq_tt_backend = {
    .name = "tt",
    .list = list,
    .open = open_device,
    .close = close_device,
    .free_bytes = free_bytes,
    .weight_bytes = kq_tt_weight_bytes,
    .memory_bytes = kq_tt_memory_bytes,
    .workspace_bytes = workspace_bytes,
    .allocate = allocate,
    .release = release,
    .upload = upload,
    .write = write_memory,
    .read = read_memory,
    .copy = copy,
    .read_codebooks = read_codebooks,
    .prepare = prepare,
    .run = run,
};
