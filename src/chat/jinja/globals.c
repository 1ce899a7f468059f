/* The global functions: Jinja's own, and the two that transformers adds. */
#include <time.h>

#include "chat/jinja/builtin.h"
#include "chat/jinja/print.h"
#include "text/unicode.h"

static kq_object make_mapping(kq_sandbox *box, const kq_call *call) {
    const kq_object mapping = kq_collection(box, (kq_object_kind)call->variant, KQ_PLAIN), base = call->given[0];
    if (call->all->positional.count) {
        const kq_objects *pairs =
            kq_object_items(box, base.kind == KQ_DICT ? kq_object_pairs(box, base, KQ_PLAIN) : base);
        for (size_t i = 0; i < pairs->count; i++) {
            const kq_objects *pair = kq_object_items(box, pairs->items[i]);
            if (pair->count != 2) kq_object_refuse(box, pairs->items[i], "a key and a value");
            kq_objects_set(box, mapping.values, pair->items[0], pair->items[1]);
        }
    }
    const kq_objects *named = &call->all->named;
    for (size_t i = 0; i < named->count; i += 2)
        kq_objects_set(box, mapping.values, named->items[i], named->items[i + 1]);
    return mapping;
}

static kq_object make_range(kq_sandbox *box, const kq_call *call) {
    enum { SANDBOX_LIMIT = 100000 };
    const bool has_start = call->given[1].kind != KQ_ABSENT;
    const int64_t stop = kq_object_whole(box, call->given[has_start]);
    const int64_t step = call->given[2].kind == KQ_ABSENT ? 1 : kq_object_whole(box, call->given[2]);
    const kq_object range = kq_collection(box, KQ_LIST, KQ_VIEW);
    if (!step) kq_sandbox_raise(box, "a range's step is zero");
    for (int64_t i = has_start ? kq_object_whole(box, call->given[0]) : 0; step > 0 ? i < stop : i > stop;) {
        if (range.values->count == SANDBOX_LIMIT) kq_sandbox_raise(box, "a range is longer than %d", SANDBOX_LIMIT);
        kq_objects_push(box, range.values, kq_integer(i));
        if (__builtin_add_overflow(i, step, &i)) break;
    }
    return range;
}

static kq_object raise_exception(kq_sandbox *box, const kq_call *call) {
    const kq_marked message = kq_object_string(box, call->given[0]);
    kq_sandbox_raise(box, "%.*s", KQ_SHOWN(message));
}

static kq_object strftime_now(kq_sandbox *box, const kq_call *call) {
    const kq_marked given = kq_object_text(box, call->given[0]);
    char format[128] = "", date[256];
    if (given.size >= sizeof format) kq_sandbox_raise(box, "a date format is longer than %zu bytes", sizeof format - 1);
    memcpy(format, given.data, given.size);
    struct tm now;
    const size_t size = localtime_r(&(time_t){time(NULL)}, &now) ? strftime(date, sizeof date, format, &now) : 0;
    if (kq_utf8_check((kq_string){date, size}) != KQ_OK) kq_sandbox_raise(box, "this locale's dates are not UTF-8");
    kq_marked text = kq_marked_of("");
    kq_sandbox_spend(box, 100);
    kq_marked_append_bytes(box, &text, date, size, true);
    return kq_text(text);
}

const kq_builtin kq_globals[] = {
    {"namespace", make_mapping, KQ_NAMESPACE, {"*"}},    {"dict", make_mapping, KQ_DICT, {"*"}},
    {"range", make_range, 0, {"start", "stop", "step"}}, {"raise_exception", raise_exception, 0, {"message"}},
    {"strftime_now", strftime_now, 0, {"format"}},       {0},
};
