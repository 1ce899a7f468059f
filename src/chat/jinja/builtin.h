/* Filters, tests, methods and global functions: rows of tables, called one way. */
#pragma once

#include "chat/jinja/value.h"

enum { KQ_MAX_PARAMETERS = 4 };

typedef struct {
    kq_values positional, named;
} kq_arguments;

typedef struct {
    kq_value self;
    kq_value given[KQ_MAX_PARAMETERS]; /* by the row's parameters; KQ_ABSENT where left out */
    const kq_arguments *all;
    int variant;
} kq_call;

/* A table ends with a row without a name. */
typedef struct kq_builtin {
    const char *name;
    kq_value (*function)(kq_run *run, const kq_call *call);
    int variant;                               /* tells apart rows that share a function */
    const char *parameters[KQ_MAX_PARAMETERS]; /* {"*"} takes anything, in `all` */
} kq_builtin;

extern const kq_builtin kq_string_methods[], kq_string_filters[], kq_dict_methods[], kq_filters[], kq_tests[],
    kq_globals[];

const kq_builtin *kq_builtin_find(const kq_builtin *table, kq_marked name);
kq_value kq_builtin_call(kq_run *run, const kq_builtin *builtin, kq_value self, const kq_arguments *arguments);
kq_value kq_apply_filter(kq_run *run, kq_marked name, kq_value subject, const kq_arguments *arguments);
kq_value kq_apply_test(kq_run *run, kq_marked name, kq_value subject, const kq_arguments *arguments);

kq_marked kq_join(kq_run *run, const kq_values *items, kq_marked separator);
