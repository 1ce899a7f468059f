/* A block finds the shortlist of a row of logits. The best ranks of the row's parts set a bar that enough logits reach
 * and few more do, so it reads only the parts that reach it. */
#include "backend/choose_math.h"
#include "backend/gpu/choose_args.h"
#include "backend/gpu/kernels/primitives.h"

enum { GROUPS = 2 * KQ_SHORTLIST, ROOM = KQ_PICK_PARTS, AT_ONCE = 8 };

typedef struct {
    uint64_t found[ROOM], best[GROUPS], bar;
    int32_t count;
} block_memory;

KQ_INLINE int count_above(const uint64_t *ranks, int count, uint64_t own) {
    int above = 0;
    KQ_UNROLL_BY(4)
    for (int i = 0; i < count; i++) above += ranks[i] > own;
    return above;
}

/* A part without logits has the rank 0. Where too many do, the bar is 0 too. */
KQ_INLINE void set_bar(const uint64_t *ranks, block_memory *shared) {
    const int group = kq_thread();
    uint64_t best = 0;
    for (int part = group; group < GROUPS && part < KQ_PICK_PARTS; part += GROUPS) best = KQ_MAX(best, ranks[part]);
    if (group < GROUPS) shared->best[group] = best;
    if (group == 0) shared->bar = 0, shared->count = 0;
    kq_sync_block();
    if (best && count_above(shared->best, GROUPS, best) == KQ_SHORTLIST - 1) shared->bar = best;
}

KQ_INLINE void search_part(const float *logits, int width, int part, block_memory *shared) {
    enum { APART = KQ_PICK_PARTS * KQ_WARP };
    for (int first = part * KQ_WARP + kq_lane_id(); first < width; first += AT_ONCE * APART) {
        float own[AT_ONCE];
        KQ_UNROLL
        for (int i = 0; i < AT_ONCE; i++) own[i] = logits[KQ_MIN(first + i * APART, width - 1)];
        KQ_UNROLL
        for (int i = 0; i < AT_ONCE; i++) {
            const uint64_t rank = kq_rank(own[i], first + i * APART);
            const int at = first + i * APART < width && rank >= shared->bar ? kq_atomic_add(&shared->count, 1) : ROOM;
            if (at < ROOM) shared->found[at] = rank;
        }
    }
}

KQ_KERNEL(kq_shortlist_rows, kq_pick_args, KQ_PICK_PARTS, 1) {
    KQ_SHARED block_memory shared;
    const uint64_t *ranks = args->ranks + (size_t)kq_block() * KQ_PICK_PARTS;
    const float *logits = kq_row(args->logits, (size_t)kq_block());
    kq_shortlist *list = args->shortlists + kq_block();
    /* Likely tokens tend to be neighbours, so neighbouring parts go to different warps. */
    const uint64_t part_best = ranks[kq_lane_id() * KQ_WARP + kq_warp_id()];
    set_bar(ranks, &shared);
    kq_sync_block();
    for (uint32_t lanes = kq_ballot(part_best >= shared.bar); lanes; lanes &= lanes - 1)
        search_part(logits, args->width, kq_lowest_bit(lanes) * KQ_WARP + kq_warp_id(), &shared);
    kq_sync_block();
    if (shared.count < KQ_SHORTLIST || shared.count > ROOM) {
        if (kq_thread() == 0) list->tokens[0] = -1;
        return;
    }
    /* Without its logit, a rank goes by the token alone. */
    const int place =
        kq_thread() < shared.count ? count_above(shared.found, shared.count, shared.found[kq_thread()]) : ROOM;
    if (place < KQ_SHORTLIST) shared.best[place] = (uint32_t)shared.found[kq_thread()];
    kq_sync_block();
    if (kq_thread() >= KQ_SHORTLIST) return;
    const int token = kq_ranked_index(shared.best[kq_thread()]),
              at = count_above(shared.best, KQ_SHORTLIST, shared.best[kq_thread()]);
    list->tokens[at] = token, list->logits[at] = logits[token];
}
