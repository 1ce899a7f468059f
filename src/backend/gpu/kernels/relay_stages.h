/* The stages of the relay kernel, and the warps that fill them. */
#pragma once

#include "backend/gpu/kernels/pieces.h"
#include "backend/gpu/kernels/relay_step.h"

enum {
    KQ_MOST_CREDIT = 500,    /* nanoseconds that a block may catch up on */
    KQ_LONGEST_WAIT = 20000, /* for a turn, in case the clock is set back */
};

/* A step of the current piece, or of one to come, and its stage. */
typedef struct {
    int step, stage, parity;
} kq_relay_cursor;

KQ_INLINE void kq_advance_cursor(const kq_relay_args *args, kq_relay_cursor *at, int steps) {
    at->step += steps, at->stage += steps;
    if (at->stage >= args->stages) at->stage -= args->stages, at->parity ^= 1;
}

KQ_INLINE uint8_t *kq_relay_stage(const kq_relay_args *args, int stage) {
    return (uint8_t *)__builtin_assume_aligned(kq_shared() + (args->stages_at + stage * args->stage_bytes), 16);
}

/* The first piece is one last step without weights, records or results. It brings the code into the instruction cache
 * while the input is not ready: behind the weights, each miss would take a microsecond. */
KQ_INLINE bool kq_is_rehearsal(const kq_piece *piece) { return piece->first_step; }

/* Asking for weights faster than memory delivers only makes a queue, in which the kernels before this one wait too. */
KQ_INLINE void kq_keep_pace(const kq_relay_args *args, uint32_t *due) {
    uint32_t now = kq_nanoseconds();
    while (*due - now - 1 < KQ_LONGEST_WAIT) now = kq_nanoseconds();
    *due = (now - *due > KQ_MOST_CREDIT ? now - KQ_MOST_CREDIT : *due) + KQ_RELAY_PRODUCERS * args->step_nanoseconds;
}

KQ_INLINE void kq_fetch_weights(const kq_relay_args *args, const kq_piece *piece, kq_relay_cursor *at, uint32_t *due) {
    const kq_hopper_work *work = &args->work;
    const kq_hopper_product *product = &work->products[piece->product];
    const int bytes = kq_tile_bytes(&KQ_CODEC->format, KQ_STEP),
              tiles = kq_is_rehearsal(piece) ? 0 : kq_piece_tiles(work, piece);
    const size_t offset = kq_piece_offset(work, piece);
    for (; at->step < work->steps; kq_advance_cursor(args, at, KQ_RELAY_PRODUCERS)) {
        kq_barrier_wait(kq_stage_emptied(at->stage), !at->parity);
        if (tiles) kq_keep_pace(args, due);
        KQ_NO_UNROLL
        for (int side = args->gate_tiles > 0; side >= 0; side--)
            kq_copy_pieces_start(kq_stage_filled(at->stage),
                                 kq_relay_stage(args, at->stage) +
                                     (args->weights_at + (side ? 0 : args->gate_tiles * bytes)),
                                 product->data[side] + offset + (size_t)(at->step * bytes), bytes, tiles,
                                 work->steps * bytes, work->streams);
    }
}

KQ_INLINE void kq_fetch_records(const kq_relay_args *args, const kq_piece *piece, kq_relay_cursor *at) {
    const kq_hopper_work *work = &args->work;
    const int row = kq_lane_id() / 4, byte = kq_lane_id() % 4 * 16, bytes = kq_record_bytes(KQ_CODEC->format.family);
    const kq_gpu_job job = piece->job;
    const int rows = kq_is_rehearsal(piece) ? 0 : job.count;
    if (rows) kq_await_previous();
    uint32_t first[KQ_MAX_TOKEN_GROUPS];
    KQ_UNROLL
    for (int group = 0; group < KQ_MAX_TOKEN_GROUPS; group++)
        first[group] = (uint32_t)kq_input_row(&work->routing, job, group * KQ_TOKEN_GROUP + row) * work->steps;
    for (; at->step < work->steps; kq_advance_cursor(args, at, KQ_RELAY_PRODUCERS)) {
        kq_barrier_wait(kq_stage_emptied(at->stage), !at->parity);
        KQ_UNROLL
        for (int group = 0; group < KQ_MAX_TOKEN_GROUPS; group++) {
            if (group * KQ_TOKEN_GROUP + row >= rows) break;
            const uint8_t *record = work->input + (size_t)(first[group] + at->step) * bytes;
            KQ_UNROLL
            for (int line = 0; line < bytes / 64; line++)
                kq_copy_quad((void *)kq_staged_byte(kq_relay_stage(args, at->stage), group, row, line, byte),
                             record + kq_record_byte_at(false, row, line, byte));
        }
        kq_arrive_after_copies(kq_stage_filled(at->stage));
    }
}

/* Those of a kind take the steps by turns. */
KQ_INLINE void kq_fill_stages(const kq_relay_args *args, bool weights, int producer) {
    kq_relay_cursor at = {args->work.steps - 1 + producer, producer, 0};
    uint32_t due = kq_nanoseconds() + (producer ? 0 : args->step_nanoseconds) - KQ_MOST_CREDIT;
    for (const kq_piece *piece = kq_pieces(); piece->job.count; piece++, at.step -= args->work.steps) {
        if (at.step >= args->work.steps) continue;
        if (weights) kq_fetch_weights(args, piece, &at, &due);
        else kq_fetch_records(args, piece, &at);
    }
}

/* Memory has been idle since the block before this one took its last step. Lane i asks for the start of tile i. */
KQ_INLINE void kq_lead_off(const kq_relay_args *args, const kq_piece *piece) {
    const kq_hopper_work *work = &args->work;
    const int side = kq_lane_id() < args->gate_tiles, tile = kq_lane_id() - (side ? 0 : args->gate_tiles);
    if (args->lead_bytes && piece->job.count && tile < kq_piece_tiles(work, piece))
        kq_prefetch(work->products[piece->product].data[side] + kq_piece_offset(work, piece) +
                        (size_t)(tile * work->steps * kq_tile_bytes(&KQ_CODEC->format, KQ_STEP)),
                    args->lead_bytes);
}
