/* Merges the parts of split attention. A block takes 64 channels of one row. Each warp merges the parts of one group of
 * positions, and the first then merges the groups. */
#include "backend/gpu/kernels/cache.h"

enum { WARPS = KQ_MERGE_THREADS / KQ_WARP, GROUP_SPANS = KQ_SPAN_GROUP / KQ_SPAN };

typedef struct {
    kq_softmax softmax;
    kq_float_pair weighted;
} sums;

KQ_INLINE void add(sums *total, kq_softmax softmax, float unit, kq_float_pair weighted) {
    const kq_merge_factors factors = kq_softmax_merge(&total->softmax, softmax);
    KQ_UNROLL
    for (int i = 0; i < 2; i++)
        total->weighted.value[i] =
            kq_fma(weighted.value[i], unit * factors.part, total->weighted.value[i] * factors.old);
}

KQ_INLINE sums merge_group(const kq_attention_args *args, size_t first, int count, int channel) {
    kq_attention_part parts[GROUP_SPANS];
    kq_float_pair values[GROUP_SPANS];
    KQ_UNROLL
    for (int i = 0; i < GROUP_SPANS; i++) {
        const size_t at = first + KQ_MIN(i, count - 1);
        parts[i] = args->parts[at];
        values[i] = *(const kq_float_pair *)(args->part_values + at * args->head_size + channel);
    }
    sums group = {{KQ_NO_MAX, 0}, {{0, 0}}};
    KQ_UNROLL
    for (int i = 0; i < GROUP_SPANS; i++) {
        const kq_softmax softmax = {parts[i].max, parts[i].sum};
        if (i < count) add(&group, softmax, parts[i].unit, values[i]);
    }
    return group;
}

KQ_KERNEL(kq_attention_merge, kq_attention_args, KQ_MERGE_THREADS, 1) {
    KQ_SHARED sums merged[WARPS][KQ_WARP];
    kq_release_next();
    const int slices = args->head_size / KQ_MERGE_CHANNELS, row = kq_block() / slices, warp = kq_warp_id();
    const int channel = kq_block() % slices * KQ_MERGE_CHANNELS + 2 * kq_lane_id();
    const int token = row / args->sharing % args->tokens, kv_head = row / args->sharing / args->tokens;
    const int position = kq_step_entry(args->step, token)->position, groups = position / KQ_SPAN_GROUP + 1;
    const int parts = position / KQ_SPAN / args->part_spans + 1, group_parts = GROUP_SPANS / args->part_spans;
    const kq_row_ends ends = kq_ends_of(args, kv_head, token, row % args->sharing);
    kq_await_previous();

    const float logit_unit = args->logit_units[row];
    const float gates[2] = {kq_gate_at(ends, channel), kq_gate_at(ends, channel + 1)};
    sums total = {{KQ_NO_MAX, 0}, {{0, 0}}};
    for (int first = 0; first < groups; first += kq_warps()) {
        const int first_part = (first + warp) * group_parts;
        if (first) kq_sync_block();
        if (first_part < parts)
            merged[warp][kq_lane_id()] = merge_group(args, (size_t)row * args->row_parts + first_part,
                                                     KQ_MIN(group_parts, parts - first_part), channel);
        kq_sync_block();
        for (int i = 0; warp == 0 && i < KQ_MIN(kq_warps(), groups - first); i++)
            add(&total, merged[i][kq_lane_id()].softmax, 1, merged[i][kq_lane_id()].weighted);
    }
    KQ_UNROLL
    for (int i = 0; i < 2; i++)
        if (warp == 0)
            ends.output[channel + i] =
                kq_gated_output(args, gates[i], total.weighted.value[i], total.softmax.sum, logit_unit);
}
