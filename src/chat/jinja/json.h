/* Reads JSON into a template's values. */
#pragma once

#include <jansson.h>

#include "chat/jinja/value.h"

/* Its strings and keys are all foreign. KQ_ABSENT unless the text is one JSON value; `error`, if it is not NULL, then
 * says why. */
kq_value kq_value_parse_json(kq_run *run, kq_marked text, json_error_t *error);
