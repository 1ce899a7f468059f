/* A template's values, which behave as Python's objects do. */
#pragma once

#include "chat/jinja/marked.h"

typedef struct kq_object kq_object;

/* A list's items, or a mapping's keys and values in turn. */
typedef struct {
    kq_object *items;
    size_t count, room;
} kq_objects;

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
} kq_object_kind;

typedef enum {
    KQ_PLAIN,
    KQ_TUPLE,     /* a list */
    KQ_VIEW,      /* a list that cannot be printed: a range, or a dict's keys */
    KQ_GENERATOR, /* likewise, and true even when empty */
    KQ_MARKUP,    /* a string that escapes what `+` joins to it */
} kq_flavour;

struct kq_object {
    kq_object_kind kind;
    kq_flavour flavour;
    union {
        int64_t integer; /* a boolean too */
        double real;
        kq_marked text; /* for an undefined value, its name */
        struct {
            kq_objects *values; /* of a list, dict, namespace or loop */
            size_t index;       /* of a loop */
        };
        struct {
            const struct kq_node *macro;
            struct kq_scope *scope;
        };
        struct {
            const struct kq_builtin *builtin;
            const kq_object *self; /* of a method */
        };
    };
};

static inline kq_object kq_undefined(kq_marked name) { return (kq_object){KQ_UNDEFINED, .text = name}; }
static inline kq_object kq_boolean(bool truth) { return (kq_object){KQ_BOOLEAN, .integer = truth}; }
static inline kq_object kq_integer(int64_t integer) { return (kq_object){KQ_INTEGER, .integer = integer}; }
static inline kq_object kq_real(double real) { return (kq_object){KQ_REAL, .real = real}; }
static inline kq_object kq_text(kq_marked text) { return (kq_object){KQ_STRING, .text = text}; }
static inline kq_object kq_word(const char *word) { return kq_text(kq_marked_of(word)); }

static inline kq_object kq_collection(kq_sandbox *box, kq_object_kind kind, kq_flavour flavour) {
    return (kq_object){kind, flavour, .values = kq_sandbox_allocate(box, sizeof(kq_objects))};
}

static inline bool kq_is_whole(kq_object value) { return value.kind == KQ_BOOLEAN || value.kind == KQ_INTEGER; }
static inline bool kq_is_number(kq_object value) { return kq_is_whole(value) || value.kind == KQ_REAL; }
static inline double kq_number(kq_object value) { return value.kind == KQ_REAL ? value.real : (double)value.integer; }
/* Whether an optional argument was given, and is not none. */
static inline bool kq_is_given(kq_object value) { return value.kind != KQ_ABSENT && value.kind != KQ_NONE; }

void kq_objects_push(kq_sandbox *box, kq_objects *values, kq_object value);
/* For mappings. The value of a missing key is KQ_ABSENT. */
kq_object kq_objects_get(kq_sandbox *box, const kq_objects *mapping, kq_object key);
void kq_objects_set(kq_sandbox *box, kq_objects *mapping, kq_object key, kq_object value);

/* KQ_ABSENT too if `dict` is not one. */
static inline kq_object kq_field(kq_sandbox *box, kq_object dict, const char *name) {
    return dict.kind == KQ_DICT ? kq_objects_get(box, dict.values, kq_word(name)) : (kq_object){KQ_ABSENT};
}

/* Fails for a value of the wrong kind. `wanted` is a noun with its article. */
__attribute__((noreturn)) void kq_object_refuse(kq_sandbox *box, kq_object value, const char *wanted);
kq_marked kq_object_text(kq_sandbox *box, kq_object value);
int64_t kq_object_whole(kq_sandbox *box, kq_object value);

bool kq_object_true(kq_object value);
bool kq_object_equal(kq_sandbox *box, kq_object a, kq_object b);
int kq_object_compare(kq_sandbox *box, kq_object a, kq_object b);
bool kq_object_contains(kq_sandbox *box, kq_object whole, kq_object part);
size_t kq_object_length(kq_sandbox *box, kq_object value);
/* What a loop over it sees. */
kq_objects *kq_object_items(kq_sandbox *box, kq_object value);
/* A dict's (key, value) tuples. */
kq_object kq_object_pairs(kq_sandbox *box, kq_object dict, kq_flavour flavour);
/* Sorts stably by `keys`, which holds one for each item. */
void kq_objects_sort(kq_sandbox *box, kq_objects *items, const kq_objects *keys, bool reverse);
