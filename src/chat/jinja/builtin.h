/* Filters, tests, methods and global functions: rows of tables, called one way. */
#pragma once

#include "chat/jinja/object.h"

enum { KQ_MAX_PARAMETERS = 4 };

typedef struct {
    kq_objects positional, named;
} kq_arguments;

typedef struct {
    kq_object self;
    kq_object given[KQ_MAX_PARAMETERS]; /* by the row's parameters; KQ_ABSENT where left out */
    const kq_arguments *all;
    int variant;
} kq_call;

/* A table ends with a row without a name. */
typedef struct kq_builtin {
    const char *name;
    kq_object (*function)(kq_sandbox *box, const kq_call *call);
    int variant;                               /* tells apart rows that share a function */
    const char *parameters[KQ_MAX_PARAMETERS]; /* {"*"} takes anything, in `all` */
} kq_builtin;

extern const kq_builtin kq_string_methods[], kq_string_filters[], kq_dict_methods[], kq_filters[], kq_tests[],
    kq_globals[];

const kq_builtin *kq_builtin_find(const kq_builtin *table, kq_marked name);
kq_object kq_builtin_call(kq_sandbox *box, const kq_builtin *builtin, kq_object self, const kq_arguments *arguments);
kq_object kq_apply_filter(kq_sandbox *box, kq_marked name, kq_object subject, const kq_arguments *arguments);
kq_object kq_apply_test(kq_sandbox *box, kq_marked name, kq_object subject, const kq_arguments *arguments);

kq_marked kq_join(kq_sandbox *box, const kq_objects *items, kq_marked separator);
