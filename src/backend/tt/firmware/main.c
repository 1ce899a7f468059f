/* Starting, the loop over steps and commands, and the two commands too small for a file. */
#include "backend/choose_math.h"
#include "backend/tt/firmware/firmware.h"

__asm__(".section .start, \"ax\"\n"
        ".global start\n"
        "start: li sp, 0xffb01000\n"
        "       j serve\n"
        ".text\n");

kq_tt_step step;
_Alignas(64) uint8_t arena[ARENA_BYTES];

void *memcpy(void *to, const void *from, size_t size) {
    const size_t words = ((uintptr_t)to | (uintptr_t)from) % 4 ? 0 : size / 4;
    for (size_t i = 0; i < words; i++) ((uint32_t *)to)[i] = ((const uint32_t *)from)[i];
    for (size_t i = 4 * words; i < size; i++) ((uint8_t *)to)[i] = ((const uint8_t *)from)[i];
    return to;
}

void *memset(void *to, int byte, size_t size) {
    const size_t words = (uintptr_t)to % 4 ? 0 : size / 4;
    KQ_UNROLL_BY(8)
    for (size_t i = 0; i < words; i++) ((uint32_t *)to)[i] = KQ_EACH_BYTE((uint8_t)byte);
    for (size_t i = 4 * words; i < size; i++) ((uint8_t *)to)[i] = (uint8_t)byte;
    return to;
}

kq_tt_batch_entry batch_entry(int index) {
    kq_tt_batch_entry entry;
    load(&entry, step.entries + (uint64_t)index * sizeof entry, sizeof entry);
    return entry;
}

/* The rank of a chunk with a logit that is not finite. It wins, and its index is -1. */
#define NOT_FINITE (UINT64_MAX << 32)

static void run_pick(const kq_tt_pick *op) {
    const int chunks = KQ_DIVIDE_UP(op->width, KQ_TT_PICK_CHUNK);
    FOR_JOBS(job, step.outputs * chunks) {
        const int first = job % chunks * KQ_TT_PICK_CHUNK, count = KQ_MIN(KQ_TT_PICK_CHUNK, op->width - first);
        float *logits = (float *)arena;
        load(logits, element_at(op->logits, job / chunks, first), count * sizeof *logits);
        uint64_t best = 0;
        for (int i = 0; i < count; i++)
            best = kq_is_finite(logits[i]) ? KQ_MAX(best, kq_rank(logits[i], first + i)) : NOT_FINITE;
        store(op->ranks + (uint64_t)job * sizeof best, &best, sizeof best);
    }
    barrier();
    FOR_JOBS(output, step.outputs) {
        uint64_t best = 0, *ranks = (uint64_t *)arena;
        load(ranks, op->ranks + (uint64_t)output * chunks * sizeof best, chunks * sizeof best);
        for (int i = 0; i < chunks; i++) best = KQ_MAX(best, ranks[i]);
        store(element_at(op->output, output, 0), &(int32_t){kq_ranked_index(best)}, sizeof(int32_t));
    }
}

static void run_copy(const kq_tt_copy *op) {
    enum { PIECE = 1 << 16 };
    FOR_JOBS(job, (int)KQ_DIVIDE_UP(op->size, PIECE)) {
        const uint64_t first = (uint64_t)job * PIECE;
        const size_t size = (size_t)KQ_MIN(PIECE, op->size - first);
        load(arena, op->from + first, size);
        store(op->to + first, arena, size);
    }
}

static void run_step(void) {
    static kq_tt_command command;
    load(&step, 0, sizeof step);
    for (int i = 0; i < step.command_count; i++) {
        load(&command, step.commands + (uint64_t)i * sizeof command, sizeof command);
        switch (command.kind) {
        case KQ_OP_EMBED: run_embed(&command.embed); break;
        case KQ_OP_MATMUL: run_matmul(&command.matmul); break;
        case KQ_OP_ATTENTION: run_attention(&command.attention); break;
        case KQ_OP_DELTA: run_delta(&command.delta); break;
        case KQ_OP_PICK: run_pick(&command.pick); break;
        case KQ_TT_COPY: run_copy(&command.copy); break;
        }
        barrier();
    }
}

void serve(void) {
    extern uint8_t zeroed_start[], zeroed_end[];
    memset(zeroed_start, 0, zeroed_end - zeroed_start);
    MAILBOX->codebooks = (uintptr_t)&kq_host_codebooks;
    start_network();
    call(MAILBOX->routines.start, NULL, NULL, 0);
    for (bool booting = true;; booting = false) {
        const uint32_t number = await_doorbell();
        if (!booting) run_step();
        MAILBOX->done.count = number;
    }
}
