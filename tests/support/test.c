#include "support/test.h"

#include <string.h>

void check_status(kq_status got, kq_status expected, const char *message_part, const char *file, int line) {
    if (got == expected && (!message_part || strstr(kq_last_error(), message_part))) return;
    print_error("status %d, expected %d; message: %s\n", got, expected, kq_last_error());
    _fail(file, line);
}
