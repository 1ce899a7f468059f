/* The ops that choose: experts, their mixture, and the likeliest token. */
#include "backend/choose_math.h"
#include "backend/ref/ref.h"

static int32_t best_up_to(const float *logits, int count, uint64_t bound) {
    uint64_t best = 0;
    for (int i = 0; i < count; i++)
        if (kq_rank(logits[i], i) <= bound) best = KQ_MAX(best, kq_rank(logits[i], i));
    return kq_ranked_index(best);
}

void kq_ref_route(const kq_op *whole, const kq_batch *batch, void *workspace) {
    (void)workspace;
    const kq_route_op *op = &whole->route;
    for (size_t token = 0; token < (size_t)batch->tokens; token++) {
        const float *logits = kq_ref_row(op->logits, token);
        int32_t *ids = (int32_t *)op->expert_ids->data + token * op->expert_ids->stride;
        float *weights = kq_ref_row(op->weights, token), sum = 0;
        uint64_t bound = UINT64_MAX;
        for (int slot = 0; slot < op->slots; slot++) {
            ids[slot] = best_up_to(logits, op->logits->width, bound);
            bound = kq_rank(logits[ids[slot]], ids[slot]) - 1;
            weights[slot] = kq_route_weight(logits[ids[slot]], logits[ids[0]]);
            sum += weights[slot];
        }
        for (int slot = 0; slot < op->slots; slot++) weights[slot] /= sum;
    }
}

void kq_ref_combine(const kq_op *whole, const kq_batch *batch, void *workspace) {
    (void)workspace;
    const kq_combine_op *op = &whole->combine;
    for (size_t token = 0; token < (size_t)batch->tokens; token++) {
        const float *weights = kq_ref_row(op->weights, token);
        const float gate = op->shared ? kq_sigmoid(kq_ref_row(op->shared_gate, token)[0]) : 0;
        for (int c = 0; c < op->output->width; c++) {
            float sum = 0;
            for (int slot = 0; slot < op->slots; slot++)
                sum = kq_fma(weights[slot], kq_ref_row(op->experts, token * op->slots + slot)[c], sum);
            if (op->shared) sum = kq_fma(gate, kq_ref_row(op->shared, token)[c], sum);
            kq_ref_row(op->output, token)[c] += sum;
        }
    }
}

void kq_ref_pick(const kq_op *whole, const kq_batch *batch, void *workspace) {
    (void)workspace;
    const kq_pick_op *op = &whole->pick;
    for (size_t row = 0; row < (size_t)batch->outputs; row++) {
        const float *logits = kq_ref_row(op->logits, row);
        int32_t pick = best_up_to(logits, op->logits->width, UINT64_MAX);
        for (int i = 0; i < op->logits->width; i++)
            if (!kq_is_finite(logits[i])) pick = -1;
        ((int32_t *)op->output->data)[row * op->output->stride] = pick;
    }
}
