/* Errors in the shape of OpenAI's. */
#include <stdarg.h>

#include "serve/server.h"

bool refuse(refusal *why, unsigned status, const char *parameter, const char *format, ...) {
    *why = (refusal){status};
    snprintf(why->parameter, sizeof why->parameter, "%s", parameter ? parameter : "");
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(why->message, sizeof why->message, format, arguments);
    va_end(arguments);
    return false;
}

bool refuse_as_library(refusal *why, kq_status status, const char *parameter) {
    return refuse(why, status == KQ_ERROR_MEMORY ? 500 : 400, parameter, "%s", kq_last_error());
}

json_t *refusal_json(const refusal *why) {
    const char *type = why->status >= 500   ? "server_error"
                       : why->status == 429 ? "rate_limit_error"
                       : why->status == 401 ? "authentication_error"
                                            : "invalid_request_error";
    return json_pack("{s{so ss so? ss?}}", "error", "message", json_text(why->message), "type", type, "param",
                     why->parameter[0] ? json_text(why->parameter) : NULL, "code", why->code);
}
