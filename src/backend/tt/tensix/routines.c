/* The routines that belong to no format, and the set of all. */
#include "backend/tt/tensix/routines.h"

#include "base/error.h"

static const kq_tt_place first = {KQ_TT_FIRST}, second = {KQ_TT_SECOND};

static void write_clear(kq_tt_assembler *as) {
    for (int parity = 0; parity < 2; parity++) kq_tt_store_indexed(as, KQ_TT_ZERO, KQ_TT_SUMS_AT, parity);
}

static void write_collect(kq_tt_assembler *as) { kq_tt_pack(as, first, KQ_TT_SUMS_AT, KQ_TT_TOKENS); }

/* ---- The delta rule: each lane is a value ---- */

enum { KEY, QUERY, STATE, STEP = STATE + 2, SUM = STEP + 2 }; /* registers; the last three for each parity */
enum { STEPS_AT = KQ_TT_WORK + KQ_TT_CHUNK };

static void write_chunk(kq_tt_assembler *as, bool updating) {
    kq_tt_unpack(as, KQ_TT_WORK, first, KQ_TT_CHUNK);
    if (updating) kq_tt_unpack(as, STEPS_AT, second, 1);
    for (int parity = 0; parity < 2; parity++) {
        kq_tt_load(as, SUM + parity, KQ_TT_SUMS_AT, parity);
        if (updating) kq_tt_load(as, STEP + parity, STEPS_AT, parity);
    }
    for (int channel = 0; channel < KQ_TT_CHUNK; channel++) {
        kq_tt_broadcast(as, KEY, channel * sizeof(float));
        if (updating) kq_tt_broadcast(as, QUERY, (KQ_MAX_DELTA_HEAD_SIZE + channel) * sizeof(float));
        for (int parity = 0; parity < 2; parity++) kq_tt_load(as, STATE + parity, KQ_TT_WORK + channel, parity);
        for (int parity = 0; updating && parity < 2; parity++)
            kq_tt_multiply_add(as, STATE + parity, STEP + parity, KEY, STATE + parity);
        for (int parity = 0; parity < 2; parity++) {
            kq_tt_multiply_add(as, SUM + parity, STATE + parity, updating ? QUERY : KEY, SUM + parity);
            if (updating) kq_tt_store(as, STATE + parity, KQ_TT_WORK + channel, parity);
        }
    }
    for (int parity = 0; parity < 2; parity++) kq_tt_store(as, SUM + parity, KQ_TT_SUMS_AT, parity);
    if (updating) kq_tt_pack(as, first, KQ_TT_WORK, KQ_TT_CHUNK);
}

static void write_recall(kq_tt_assembler *as) { write_chunk(as, false); }
static void write_update(kq_tt_assembler *as) { write_chunk(as, true); }

static void write_fold(kq_tt_assembler *as) {
    enum { ROUNDER = QUERY };
    kq_tt_unpack(as, KQ_TT_WORK, first, KQ_TT_CHUNK);
    kq_tt_broadcast(as, KEY, 0);
    kq_tt_constant(as, ROUNDER, kq_bits_of(0x1p-60f));
    for (int i = 0; i < 2 * KQ_TT_CHUNK; i++) {
        kq_tt_load(as, STATE, KQ_TT_WORK + i / 2, i % 2);
        kq_tt_multiply_add(as, STATE, STATE, KEY, ROUNDER);
        kq_tt_subtract(as, STATE, STATE, ROUNDER);
        kq_tt_store(as, STATE, KQ_TT_WORK + i / 2, i % 2);
    }
    kq_tt_pack(as, first, KQ_TT_WORK, KQ_TT_CHUNK);
}

/* ---- The set ---- */

static void write_format(kq_tt_assembler *as, const kq_format *format, kq_tt_format_routines *routines) {
    routines->expand = kq_tt_begin(as);
    kq_tt_write_expand(as, format);
    routines->expand_instructions = kq_tt_end(as);
    routines->multiply = kq_tt_begin(as);
    kq_tt_write_multiply(as, format);
    routines->multiply_instructions = kq_tt_end(as);
}

kq_status kq_tt_write_routines(kq_tt_routines *routines) {
    kq_tt_assembler as = {routines->words};
    routines->common.start = kq_tt_write_routine(&as, kq_tt_set_up);
    routines->common.clear = kq_tt_write_routine(&as, write_clear);
    routines->common.collect = kq_tt_write_routine(&as, write_collect);
    routines->common.attention = kq_tt_write_attention(&as);
    routines->common.recall = kq_tt_write_routine(&as, write_recall);
    routines->common.update = kq_tt_write_routine(&as, write_update);
    routines->common.fold = kq_tt_write_routine(&as, write_fold);
    as.failed |= kq_format_at(KQ_TT_MAX_FORMATS) != NULL;
    for (size_t i = 0; kq_format_at(i) && !as.failed; i++)
        if (kq_format_at(i)->family != KQ_FAMILY_FLOAT) write_format(&as, kq_format_at(i), &routines->formats[i]);
    routines->bytes = as.count * sizeof *as.words;
    return as.failed ? kq_fail(KQ_ERROR_DEVICE, "this build's formats exceed the limits of the Tensix routines")
                     : KQ_OK;
}
