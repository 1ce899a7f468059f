#include "backend/tt/chip.h"

#include "base/error.h"

#define MAIL(field) (KQ_TT_MAILBOX + offsetof(kq_tt_mailbox, field))

/* The firmware runs on the core T0. */
#define ENTRY_REGISTER 0xffb12228u
#define ENTRY_ENABLE_REGISTER 0xffb12234u
#define CORE_IN_RESET 0x1000u

#define TELEMETRY_VALUES 0x80030430u
#define TELEMETRY_TABLE 0x80030434u
enum { MANAGER_X = 8, MAX_TAGS = 1024, TAG_COLUMNS = 34, TAG_BANKS = 36, TAG_PORTS = 72 };

static kq_status lose(kq_tt_chip *chip) {
    chip->lost = true;
    return kq_fail(KQ_ERROR_DEVICE, "the Tenstorrent device has stopped answering; reset it (tt-smi -r) and try again");
}

/* Writes are posted, and only those to one target stay in order. So the last is read back before the window moves. */
static void confirm_writes(kq_tt_chip *chip) {
    if (chip->unconfirmed) chip->transport->read(chip->transport, chip->last_write & ~3u, &(uint32_t){0}, 4);
    chip->unconfirmed = false;
}

static kq_status aim(kq_tt_chip *chip, uint32_t tile, uint64_t base) {
    if (chip->aimed && chip->tile == tile && chip->base == base) return KQ_OK;
    confirm_writes(chip);
    chip->tile = tile;
    chip->base = base;
    const kq_status status = chip->transport->aim(chip->transport, tile, base);
    chip->aimed = status == KQ_OK;
    return status;
}

static kq_status transfer(kq_tt_chip *chip, bool write, uint32_t tile, uint64_t address, uint8_t *host, size_t size) {
    if (chip->lost) return lose(chip);
    for (size_t done = 0, length; done < size; done += length) {
        const uint32_t offset = (address + done) % KQ_TT_WINDOW;
        length = KQ_MIN(size - done, KQ_TT_WINDOW - offset);
        KQ_TRY(aim(chip, tile, address + done - offset));
        if (write) {
            chip->transport->write(chip->transport, offset, host + done, length);
            chip->last_write = offset + length - 1;
            chip->unconfirmed = true;
        } else {
            chip->transport->read(chip->transport, offset, host + done, length);
        }
    }
    return KQ_OK;
}

kq_status kq_tt_read_tile(kq_tt_chip *chip, uint32_t tile, uint64_t address, void *host, size_t size) {
    return transfer(chip, false, tile, address, host, size);
}

kq_status kq_tt_write_tile(kq_tt_chip *chip, uint32_t tile, uint64_t address, const void *host, size_t size) {
    return transfer(chip, true, tile, address, (uint8_t *)host, size);
}

static kq_status write_word(kq_tt_chip *chip, uint32_t tile, uint32_t address, uint32_t word) {
    return kq_tt_write_tile(chip, tile, address, &word, sizeof word);
}

/* Bank by bank, so that the window seldom moves. */
static kq_status transfer_pages(kq_tt_chip *chip, bool write, kq_tt_address start, uint8_t *host, size_t size) {
    const kq_tt_address end = start + size;
    for (uint64_t bank = 0; bank < KQ_TT_BANKS; bank++)
        for (uint64_t page = start / KQ_TT_PAGE + bank; page * KQ_TT_PAGE < end; page += KQ_TT_BANKS) {
            const kq_tt_address from = KQ_MAX(start, page * KQ_TT_PAGE), to = KQ_MIN(end, (page + 1) * KQ_TT_PAGE);
            KQ_TRY(transfer(chip, write, chip->mailbox.banks[kq_tt_bank_of(from)], kq_tt_in_bank(from),
                            host + (from - start), to - from));
        }
    return KQ_OK;
}

kq_status kq_tt_read(kq_tt_chip *chip, void *host, kq_tt_address from, size_t size) {
    return transfer_pages(chip, false, from, host, size);
}

kq_status kq_tt_write(kq_tt_chip *chip, kq_tt_address to, const void *host, size_t size) {
    return transfer_pages(chip, true, to, (uint8_t *)host, size);
}

static kq_status sum_progress(kq_tt_chip *chip, uint32_t *sum) {
    *sum = 0;
    for (uint32_t rank = 0, progress; rank < chip->mailbox.tiles; rank++) {
        KQ_TRY(kq_tt_read_tile(chip, kq_tt_tile(rank), MAIL(progress), &progress, sizeof progress));
        *sum += progress;
    }
    return KQ_OK;
}

/* A step may take any time, as long as some tile gets on with it. */
static kq_status await_step(kq_tt_chip *chip) {
    uint32_t done, progress = 0;
    for (bool first = true;; first = false) {
        for (int i = 0; i < chip->transport->patience; i++) {
            KQ_TRY(kq_tt_read_tile(chip, kq_tt_tile(0), MAIL(done), &done, sizeof done));
            if (done == chip->steps) return KQ_OK;
            chip->transport->idle(chip->transport);
        }
        const uint32_t before = progress;
        KQ_TRY(sum_progress(chip, &progress));
        if (!first && progress == before) return lose(chip);
    }
}

kq_status kq_tt_run(kq_tt_chip *chip, const kq_tt_step *step) {
    KQ_TRY(kq_tt_write(chip, 0, step, sizeof *step));
    KQ_TRY(write_word(chip, kq_tt_tile(0), MAIL(doorbell), ++chip->steps));
    return await_step(chip);
}

static kq_status read_manager(kq_tt_chip *chip, uint32_t address, uint32_t *word) {
    return kq_tt_read_tile(chip, kq_tt_at(MANAGER_X, 0), address, word, sizeof *word);
}

/* Leaves *value alone if the card's firmware does not publish the tag. */
static kq_status read_telemetry(kq_tt_chip *chip, uint32_t tag, uint32_t *value) {
    uint32_t table, values, count, entry;
    KQ_TRY(read_manager(chip, TELEMETRY_TABLE, &table));
    KQ_TRY(read_manager(chip, TELEMETRY_VALUES, &values));
    if (!table || table == UINT32_MAX) return lose(chip);
    KQ_TRY(read_manager(chip, table + 4, &count));
    for (uint32_t i = 0; i < KQ_MIN(count, MAX_TAGS); i++) {
        KQ_TRY(read_manager(chip, table + 8 + 4 * i, &entry));
        if ((entry & 0xffff) == tag) return read_manager(chip, values + 4 * (entry >> 16), value);
    }
    return KQ_OK;
}

/* Each bank has three ports. Only network 0 is used here, and it takes the port on which the card's firmware talks to
 * that bank, as the vendor's runtime does against erratum SYS-1419. The firmware numbers the ports of the second column
 * from the other end. */
static kq_status survey(kq_tt_chip *chip) {
    uint32_t columns = 0xfff, banks = 0xff, ports = 0x00000002; /* what firmware without these tags has */
    KQ_TRY(read_telemetry(chip, TAG_COLUMNS, &columns));
    KQ_TRY(read_telemetry(chip, TAG_BANKS, &banks));
    KQ_TRY(read_telemetry(chip, TAG_PORTS, &ports));
    const int tiles = 10 * __builtin_popcount(columns), bank_count = __builtin_popcount(banks & 0xff);
    if (tiles < KQ_TT_TILES || bank_count < KQ_TT_BANKS)
        return kq_fail(KQ_ERROR_DEVICE, "the card has %d tiles and %d memory banks, but a P150's %d and %d are needed",
                       tiles, bank_count, KQ_TT_TILES, KQ_TT_BANKS);
    for (uint32_t bank = 0; bank < KQ_TT_BANKS; bank++) {
        const uint32_t port = ports >> 4 * bank & 15;
        if (port > 2) return kq_fail(KQ_ERROR_DEVICE, "the card names no port for memory bank %u", bank);
        chip->mailbox.banks[bank] = kq_tt_at(17 + bank / 4, 12 + bank % 4 * 3 + (bank < 4 ? port : 2 - port));
    }
    return KQ_OK;
}

static kq_status reset_tiles(kq_tt_chip *chip) {
    for (uint32_t rank = 0; rank < KQ_TT_TILES; rank++)
        KQ_TRY(write_word(chip, kq_tt_tile(rank), KQ_TT_RESET_REGISTER, KQ_TT_ALL_IN_RESET));
    confirm_writes(chip);
    return KQ_OK;
}

static kq_status load_tile(kq_tt_chip *chip, uint32_t rank, const kq_tt_image *image) {
    const uint32_t tile = kq_tt_tile(rank);
    chip->mailbox.rank = rank;
    KQ_TRY(kq_tt_write_tile(chip, tile, 0, image->firmware, image->firmware_bytes));
    KQ_TRY(kq_tt_write_tile(chip, tile, KQ_TT_ROUTINES, image->routines, image->routine_bytes));
    KQ_TRY(kq_tt_write_tile(chip, tile, KQ_TT_MAILBOX, &chip->mailbox, sizeof chip->mailbox));
    KQ_TRY(write_word(chip, tile, ENTRY_REGISTER, 0));
    return write_word(chip, tile, ENTRY_ENABLE_REGISTER, 1);
}

kq_status kq_tt_start(kq_tt_chip *chip, kq_tt_transport *transport, int tiles, const kq_tt_image *image) {
    *chip = (kq_tt_chip){transport, {.doorbell = {1}, .tiles = tiles, .routines = image->common}, .steps = 1};
    KQ_TRY(survey(chip));
    if (transport->write_on_exit) KQ_TRY(transport->write_on_exit(transport, kq_tt_tile(0), MAIL(stop), 1));
    chip->started = true;
    KQ_TRY(reset_tiles(chip));
    /* No tile starts before all are loaded, since they write to each other's mailboxes. */
    for (int rank = 0; rank < tiles; rank++) KQ_TRY(load_tile(chip, rank, image));
    for (int rank = 0; rank < tiles; rank++)
        KQ_TRY(write_word(chip, kq_tt_tile(rank), KQ_TT_RESET_REGISTER, KQ_TT_ALL_IN_RESET & ~CORE_IN_RESET));
    return await_step(chip);
}

void kq_tt_stop(kq_tt_chip *chip) {
    chip->lost = false; /* cores that hang are worth stopping too */
    if (chip->started) (void)reset_tiles(chip);
    chip->transport->close(chip->transport);
}
