/* The template language. A file of cases holds sets of variables and, for each template, what Python's Jinja2 makes
 * of each set, or null where it fails. test_jinja_oracle.py checks the stored file, and passes others as the argument.
 */
#include <stdio.h>
#include <stdlib.h>

#include "chat/jinja/json.h"
#include "chat/jinja/syntax.h"
#include "support/test.h"

static const char *cases_path = TEST_DATA "/chat/constructs.json";

typedef struct {
    const char *source, *variables;
    kq_marked text;
} rendering;

static void render(kq_sandbox *box, void *job) {
    rendering *work = job;
    const kq_object variables = kq_object_parse_json(box, kq_marked_of(work->variables), NULL);
    work->text = kq_jinja_render(box, kq_jinja_parse(box, kq_marked_of(work->source)), variables.values);
}

static bool agrees(const char *source, const json_t *variables, const json_t *expected) {
    kq_sandbox box = {0};
    char *json = json_dumps(variables, 0);
    rendering work = {source, json};
    const bool failed = kq_sandbox_protect(&box, render, &work) != KQ_OK;
    const kq_marked wanted = {json_string_value(expected), NULL, json_string_length(expected)};
    const bool same = failed || !wanted.data ? failed && !wanted.data : kq_marked_equal(work.text, wanted);
    if (!same) {
        const kq_marked got = failed ? kq_marked_of(kq_last_error()) : work.text;
        size_t at = 0;
        while (wanted.data && at < got.size && at < wanted.size && got.data[at] == wanted.data[at]) at++;
        at -= KQ_MIN(at, 20);
        printf("template: %.300s\n  Jinja2: %.300s\n    ours: %.*s\n", source,
               wanted.data ? wanted.data + at : "(fails)", KQ_SHOWN(kq_marked_part(got, at, got.size)));
    }
    free(json);
    kq_sandbox_free(&box);
    return same;
}

static void renders_as_jinja2_does(void **state) {
    (void)state;
    json_t *file = json_load_file(cases_path, JSON_ALLOW_NUL, NULL), *row, *variables;
    size_t i, set, wrong = 0, count = 0;
    json_array_foreach(json_object_get(file, "cases"), i, row) {
        json_array_foreach(json_object_get(file, "variables"), set, variables) {
            wrong += !agrees(json_string_value(json_array_get(row, 0)), variables, json_array_get(row, 1 + set));
            count++;
        }
    }
    json_decref(file);
    assert_true(count > 0);
    assert_int_equal(wrong, 0);
}

static kq_status status_of(const char *source) {
    kq_sandbox box = {0};
    const kq_status status = kq_sandbox_protect(&box, render, &(rendering){source, "{}"});
    kq_sandbox_free(&box);
    return status;
}

static void errors_name_the_line_and_the_cause(void **state) {
    (void)state;
    assert_fails(status_of("\n\n{% include 'a' %}"), KQ_ERROR_UNSUPPORTED,
                 "line 3: the tag 'include' is not supported");
    assert_fails(status_of("\n{{ 1 | round }}"), KQ_ERROR_UNSUPPORTED, "line 2: the filter 'round' is not supported");
    assert_fails(status_of("{{ 1 is upper }}"), KQ_ERROR_UNSUPPORTED, "the test 'upper'");
    assert_fails(status_of("{{ 'a'.zfill(3) }}"), KQ_ERROR_UNSUPPORTED, "'zfill'");
    assert_fails(status_of("{{ 'a'.find('a', 1) }}"), KQ_ERROR_UNSUPPORTED, "'find' with these arguments");
    assert_fails(status_of("{{ '%d' % 1 }}"), KQ_ERROR_UNSUPPORTED, "formatting with %");
    assert_fails(status_of("{{ '{:3}'.format(1) }}"), KQ_ERROR_UNSUPPORTED, "{:3}");
    assert_fails(status_of("{{ 2 ** 64 }}"), KQ_ERROR_UNSUPPORTED, "64 bits");
    assert_fails(status_of("{% for a in b %}\n{% endif %}"), KQ_ERROR_FORMAT,
                 "line 2: expected endfor, and found endif");
    assert_fails(status_of("{{ a.b }}"), KQ_ERROR_ARGUMENT, "'a' is undefined");
    assert_fails(status_of("{{ raise_exception('no ' ~ 'way') }}"), KQ_ERROR_ARGUMENT, "no way");
}

#define TIMES(count, body) "{% for i in range(" #count ") %}" body "{% endfor %}"
#define WITH(start, body) "{% set n = namespace(v=" start ") %}" body

static void limits_end_a_template_that_runs_away(void **state) {
    (void)state;
    assert_fails(status_of("{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}"),
                 KQ_ERROR_ARGUMENT, "steps");
    assert_fails(status_of("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"), KQ_ERROR_ARGUMENT, "deep");
    assert_fails(status_of(WITH("'a'", TIMES(99, "{% set n.v = n.v ~ n.v %}"))), KQ_ERROR_ARGUMENT, "16 MiB");
    assert_fails(status_of(WITH("[1]", TIMES(99, "{% set n.v = n.v + n.v %}"))), KQ_ERROR_ARGUMENT, "256 MiB");
    assert_fails(status_of(WITH("[]", TIMES(999, "{% set n.v = [n.v] %}") "{{ n.v }}")), KQ_ERROR_ARGUMENT, "deep");
    assert_fails(status_of(WITH("[]", TIMES(99, "{% set n.v = [n.v, n.v] %}") "{{ n.v == n.v }}")), KQ_ERROR_ARGUMENT,
                 "steps");
    assert_fails(status_of("{{ '' * 10 ** 18 }}"), KQ_ERROR_ARGUMENT, "steps");
    assert_ok(status_of("{{ 'a' * (-9223372036854775807 - 1) }}"));

    enum { LEVELS = 9000 };
    for (const char *pair = "()[]- "; *pair; pair += 2) {
        char nested[2 * LEVELS + 8] = "{{ ";
        memset(nested + 3, pair[0], LEVELS);
        memset(nested + 3 + LEVELS, pair[1], LEVELS);
        memcpy(nested + sizeof nested - 5, " }}", 4);
        assert_fails(status_of(nested), KQ_ERROR_ARGUMENT, "deep");
    }
}

/* Copying the text on each pass would take 50 GB. */
static void growing_a_text_takes_linear_memory(void **state) {
    (void)state;
    assert_ok(status_of(WITH("''", TIMES(100000, "{% set n.v = n.v + '0123456789' %}"))));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(renders_as_jinja2_does),
        cmocka_unit_test(errors_name_the_line_and_the_cause),
        cmocka_unit_test(limits_end_a_template_that_runs_away),
        cmocka_unit_test(growing_a_text_takes_linear_memory),
    };
    if (argc > 1) {
        cases_path = argv[1];
        cmocka_set_test_filter("renders_*");
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
