/* cmocka, with the headers it needs first, and checks of a kq_status. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "keepquant.h"

void check_status(kq_status got, kq_status expected, const char *message_part, const char *file, int line);

#define assert_ok(call) check_status(call, KQ_OK, NULL, __FILE__, __LINE__)
#define assert_fails(call, status, message_part) check_status(call, status, message_part, __FILE__, __LINE__)
