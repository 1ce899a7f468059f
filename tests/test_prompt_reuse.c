/* A request after others computes only what they did not, and its answer is the cold one's, bit for bit. */
#include <string.h>

#include "support/answers.h"
#include "support/models.h"
#include "support/test.h"

static void a_hybrid_model_computes_only_the_tail(void **state) {
    (void)state;
    workbench bench = open_workbench(HYBRID, NULL, (kq_model_options){.batch = 64, .checkpoints = 4});
    kq_token tokens[TEST_CONTEXT];
    assert_int_equal(ask(&bench, with_boundaries(test_tokens(), 140, 3)).last.cached, 0);
    assert_int_equal(ask(&bench, with_boundaries(test_tokens(), 140, 3)).last.cached, 139);
    /* The next turn, the last message edited, and another conversation with the same first message. */
    assert_int_equal(ask(&bench, with_boundaries(edited(tokens, 135), 200, 5)).last.cached, 131);
    tokens[170]++;
    assert_int_equal(ask(&bench, with_boundaries(tokens, 200, 5)).last.cached, 160);
    assert_int_equal(ask(&bench, with_boundaries(edited(tokens, 25), 80, 2)).last.cached, 20);
    close_workbench(&bench);
}

static void an_answer_that_is_sent_back_needs_no_checkpoint(void **state) {
    (void)state;
    workbench bench = open_workbench(HYBRID, NULL, (kq_model_options){0});
    kq_token tokens[TEST_CONTEXT];
    const answer first = ask(&bench, request_of(edited(tokens, 0), 50, 10));
    memcpy(tokens + 50, first.tokens, 10 * sizeof *tokens);
    assert_int_equal(ask(&bench, request_of(tokens, 70, 3)).last.cached, 59);
    assert_int_equal(ask(&bench, request_of(tokens, 70, 3)).last.cached, 0);
    close_workbench(&bench);
}

static void attention_is_cut_back_to_any_token(void **state) {
    (void)state;
    workbench bench = open_workbench(DENSE, NULL, (kq_model_options){.checkpoints = 4});
    assert_int_equal(kq_model_describe(bench.model)->checkpoints, 0);
    kq_token tokens[TEST_CONTEXT];
    ask(&bench, request_of(test_tokens(), 200, 2));
    assert_int_equal(ask(&bench, request_of(test_tokens(), 200, 2)).last.cached, 199);
    for (int same = 129; same > 126; same--)
        assert_int_equal(ask(&bench, request_of(edited(tokens, same), 200, 2)).last.cached, same);
    close_workbench(&bench);
}

static void conversations_share_a_start_and_keep_their_own_rest(void **state) {
    (void)state;
    workbench bench = open_workbench(HYBRID, NULL, (kq_model_options){.sequences = 2, .checkpoints = KQ_AUTOMATIC});
    kq_token other[TEST_CONTEXT];
    edited(other, 22);
    ask(&bench, with_boundaries(test_tokens(), 80, 2));
    assert_int_equal(ask(&bench, with_boundaries(other, 80, 2)).last.cached, 20);
    assert_int_equal(ask(&bench, with_boundaries(test_tokens(), 170, 4)).last.cached, 79);
    assert_int_equal(ask(&bench, with_boundaries(other, 170, 4)).last.cached, 79);
    close_workbench(&bench);
}

static void checkpoints_are_planned(void **state) {
    (void)state;
    workbench bench = open_workbench(HYBRID, NULL, (kq_model_options){.sequences = 2, .checkpoints = KQ_AUTOMATIC});
    const kq_model_info *info = kq_model_describe(bench.model);
    assert_int_equal(info->checkpoints, 8);
    assert_int_equal(info->checkpoint_bytes, 4 * info->state_bytes);
    assert_int_equal(info->total_bytes, info->weight_bytes + info->cache_bytes + info->state_bytes +
                                            info->checkpoint_bytes + info->scratch_bytes);
    kq_model *model;
    kq_model_options options = {TEST_CONTEXT, .sequences = 2, info->total_bytes - 1, .checkpoints = 8};
    assert_fails(kq_model_load(bench.file, bench.device, &options, &model), KQ_ERROR_MEMORY, "checkpoints");
    options.checkpoints = KQ_AUTOMATIC;
    assert_ok(kq_model_load(bench.file, bench.device, &options, &model));
    assert_in_range(kq_model_describe(model)->checkpoints, 1, 7);
    kq_model_free(model);
    close_workbench(&bench);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_hybrid_model_computes_only_the_tail),
        cmocka_unit_test(an_answer_that_is_sent_back_needs_no_checkpoint),
        cmocka_unit_test(attention_is_cut_back_to_any_token),
        cmocka_unit_test(conversations_share_a_start_and_keep_their_own_rest),
        cmocka_unit_test(checkpoints_are_planned),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
