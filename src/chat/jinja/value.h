/* A template's values, which behave as Python's do. */
#pragma once

#include "chat/jinja/marked.h"

typedef struct kq_value kq_value;

/* A list's items, or a mapping's keys and values in turn. */
typedef struct {
    kq_value *items;
    size_t count, room;
} kq_values;

typedef enum {
    KQ_ABSENT, /* an argument that was not given; templates never see one */
    KQ_UNDEFINED,
    KQ_NONE,
    KQ_BOOLEAN,
    KQ_INTEGER,
    KQ_REAL,
    KQ_STRING,
    KQ_LIST,
    KQ_DICT,
    KQ_NAMESPACE,
    KQ_LOOP,
    KQ_MACRO,
    KQ_BUILTIN,
} kq_value_kind;

typedef enum {
    KQ_PLAIN,
    KQ_TUPLE,     /* a list */
    KQ_VIEW,      /* a list that cannot be printed: a range, or a dict's keys */
    KQ_GENERATOR, /* likewise, and true even when empty */
    KQ_MARKUP,    /* a string that escapes what `+` joins to it */
} kq_flavour;

struct kq_value {
    kq_value_kind kind;
    kq_flavour flavour;
    union {
        int64_t integer; /* a boolean too */
        double real;
        kq_marked text; /* for an undefined value, its name */
        struct {
            kq_values *values; /* of a list, dict, namespace or loop */
            size_t index;      /* of a loop */
        };
        struct {
            const struct kq_node *macro;
            struct kq_scope *scope;
        };
        struct {
            const struct kq_builtin *builtin;
            const kq_value *self; /* of a method */
        };
    };
};

static inline kq_value kq_undefined(kq_marked name) { return (kq_value){KQ_UNDEFINED, .text = name}; }
static inline kq_value kq_boolean(bool truth) { return (kq_value){KQ_BOOLEAN, .integer = truth}; }
static inline kq_value kq_integer(int64_t integer) { return (kq_value){KQ_INTEGER, .integer = integer}; }
static inline kq_value kq_real(double real) { return (kq_value){KQ_REAL, .real = real}; }
static inline kq_value kq_text(kq_marked text) { return (kq_value){KQ_STRING, .text = text}; }
static inline kq_value kq_word(const char *word) { return kq_text(kq_marked_of(word)); }

static inline kq_value kq_collection(kq_run *run, kq_value_kind kind, kq_flavour flavour) {
    return (kq_value){kind, flavour, .values = kq_run_allocate(run, sizeof(kq_values))};
}

static inline bool kq_is_whole(kq_value value) { return value.kind == KQ_BOOLEAN || value.kind == KQ_INTEGER; }
static inline bool kq_is_number(kq_value value) { return kq_is_whole(value) || value.kind == KQ_REAL; }
static inline double kq_number(kq_value value) { return value.kind == KQ_REAL ? value.real : (double)value.integer; }
/* Whether an optional argument was given, and is not none. */
static inline bool kq_is_given(kq_value value) { return value.kind != KQ_ABSENT && value.kind != KQ_NONE; }

void kq_values_push(kq_run *run, kq_values *values, kq_value value);
/* For mappings. The value of a missing key is KQ_ABSENT. */
kq_value kq_values_get(kq_run *run, const kq_values *mapping, kq_value key);
void kq_values_set(kq_run *run, kq_values *mapping, kq_value key, kq_value value);

/* KQ_ABSENT too if `dict` is not one. */
static inline kq_value kq_field(kq_run *run, kq_value dict, const char *name) {
    return dict.kind == KQ_DICT ? kq_values_get(run, dict.values, kq_word(name)) : (kq_value){KQ_ABSENT};
}

/* Fails for a value of the wrong kind. `wanted` is a noun with its article. */
__attribute__((noreturn)) void kq_value_refuse(kq_run *run, kq_value value, const char *wanted);
kq_marked kq_value_text(kq_run *run, kq_value value);
int64_t kq_value_whole(kq_run *run, kq_value value);

bool kq_value_true(kq_value value);
bool kq_value_equal(kq_run *run, kq_value a, kq_value b);
int kq_value_compare(kq_run *run, kq_value a, kq_value b);
bool kq_value_contains(kq_run *run, kq_value whole, kq_value part);
size_t kq_value_length(kq_run *run, kq_value value);
/* What a loop over it sees. */
kq_values *kq_value_items(kq_run *run, kq_value value);
/* A dict's (key, value) tuples. */
kq_value kq_value_pairs(kq_run *run, kq_value dict, kq_flavour flavour);
/* Sorts stably by `keys`, which holds one for each item. */
void kq_values_sort(kq_run *run, kq_values *items, const kq_values *keys, bool reverse);
