/* Metadata values, read as integers, reals and strings. */
#include <string.h>

#include "base/error.h"
#include "gguf/shard.h"

size_t kq_gguf_element_size(kq_gguf_type type) {
    static const uint8_t sizes[] = {
        [KQ_GGUF_U8] = 1,  [KQ_GGUF_I8] = 1,  [KQ_GGUF_BOOL] = 1, [KQ_GGUF_U16] = 2,
        [KQ_GGUF_I16] = 2, [KQ_GGUF_U32] = 4, [KQ_GGUF_I32] = 4,  [KQ_GGUF_F32] = 4,
        [KQ_GGUF_U64] = 8, [KQ_GGUF_I64] = 8, [KQ_GGUF_F64] = 8,
    };
    return sizes[type];
}

typedef union {
    uint64_t u64;
    int64_t i64;
    int32_t i32;
    int16_t i16;
    int8_t i8;
    float f32;
    double f64;
} number;

static kq_status check_element(const kq_gguf_value *value, size_t index, bool right_kind, const char *kind) {
    if (!right_kind) return kq_fail(KQ_ERROR_FORMAT, "metadata %s is not %s", value->key, kind);
    if (index >= value->count)
        return kq_fail(KQ_ERROR_FORMAT, "metadata %s has %zu elements, but needs %zu", value->key, value->count,
                       index + 1);
    return KQ_OK;
}

static number number_at(const kq_gguf_value *value, size_t index) {
    const size_t size = kq_gguf_element_size(value->type);
    number element = {0};
    memcpy(&element, (const uint8_t *)value->elements + index * size, size);
    return element;
}

static bool is_real(const kq_gguf_value *value) { return value->type == KQ_GGUF_F32 || value->type == KQ_GGUF_F64; }

kq_status kq_gguf_integer(const kq_gguf_value *value, size_t index, int64_t *integer) {
    KQ_TRY(check_element(value, index, value->type != KQ_GGUF_STRING && !is_real(value), "an integer"));
    const number element = number_at(value, index);
    if (value->type == KQ_GGUF_U64 && element.u64 > INT64_MAX)
        return kq_fail(KQ_ERROR_FORMAT, "metadata %s is too large", value->key);
    switch (value->type) {
    case KQ_GGUF_I8: *integer = (int64_t)element.i8; break;
    case KQ_GGUF_I16: *integer = element.i16; break;
    case KQ_GGUF_I32: *integer = element.i32; break;
    case KQ_GGUF_BOOL: *integer = element.u64 != 0; break;
    default: *integer = element.i64;
    }
    return KQ_OK;
}

kq_status kq_gguf_real(const kq_gguf_value *value, size_t index, double *real) {
    KQ_TRY(check_element(value, index, value->type != KQ_GGUF_STRING, "a number"));
    if (is_real(value)) {
        const number element = number_at(value, index);
        *real = value->type == KQ_GGUF_F32 ? element.f32 : element.f64;
        return KQ_OK;
    }
    int64_t integer;
    KQ_TRY(kq_gguf_integer(value, index, &integer));
    *real = (double)integer;
    return KQ_OK;
}

kq_status kq_gguf_string(const kq_gguf_value *value, size_t index, kq_string *string) {
    KQ_TRY(check_element(value, index, value->type == KQ_GGUF_STRING, "a string"));
    *string = ((const kq_string *)value->elements)[index];
    return KQ_OK;
}
