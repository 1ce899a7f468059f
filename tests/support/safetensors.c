#include "support/safetensors.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "support/test.h"

size_t describe_tensors(const char *list, char header[SAFETENSORS_HEADER_BYTES]) {
    FILE *out = fmemopen(header, SAFETENSORS_HEADER_BYTES, "w");
    assert_non_null(out);
    char name[96], shape[32];
    size_t offset = 0;
    for (int used; sscanf(list, "%95s %31s%n", name, shape, &used) == 2; list += used) {
        size_t bytes = sizeof(uint16_t);
        for (char *size = shape; *size; size += *size == ',') bytes *= strtoul(size, &size, 10);
        fprintf(out, "%c\"%s\":{\"dtype\":\"BF16\",\"shape\":[%s],\"data_offsets\":[%zu,%zu]}", offset ? ',' : '{',
                name, shape, offset, offset + bytes);
        offset += bytes;
    }
    fputc('}', out);
    assert_int_equal(fclose(out), 0);
    return offset;
}

void save_safetensors(const char *path, const char *header, size_t header_bytes, size_t data_bytes) {
    const uint64_t size = header_bytes;
    FILE *out = fopen(path, "w");
    assert_true(out && fwrite(&size, sizeof size, 1, out) && fwrite(header, 1, size, out) == size);
    assert_int_equal(fclose(out), 0);
    assert_int_equal(truncate(path, (off_t)(sizeof size + size + data_bytes)), 0);
}
