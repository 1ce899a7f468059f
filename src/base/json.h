/* Parsing JSON so that a failed allocation is told from a fault in the text. */
#pragma once

#include <jansson.h>

#include "keepquant.h"

/* As json_loadb: a faulty text gives KQ_OK, NULL and `error`. Only a failed allocation is a failure. */
kq_status kq_json_parse(const char *text, size_t size, size_t flags, json_t **json, json_error_t *error);
