/* Small safetensors files. */
#pragma once

#include <stddef.h>

enum { SAFETENSORS_HEADER_BYTES = 8192 };

/* Writes the JSON for BF16 tensors that are listed as "NAME ROWS,COLUMNS NAME SIZE ...". Returns their bytes. */
size_t describe_tensors(const char *list, char header[SAFETENSORS_HEADER_BYTES]);

/* Every weight is zero. */
void save_safetensors(const char *path, const char *header, size_t header_bytes, size_t data_bytes);
