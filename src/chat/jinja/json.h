/* Reads JSON into a template's values. */
#pragma once

#include <jansson.h>

#include "chat/jinja/object.h"

/* Its strings and keys are all foreign. KQ_ABSENT unless the text is one JSON value; `error`, if it is not NULL, then
 * says why. */
kq_object kq_object_parse_json(kq_sandbox *box, kq_marked text, json_error_t *error);
