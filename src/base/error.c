#include "base/error.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* Messages live on the heap because a refusal may name a thousand tensors. */
static pthread_key_t message_key;
static pthread_once_t message_once = PTHREAD_ONCE_INIT;
static _Thread_local bool message_lost;

static void create_key(void) { pthread_key_create(&message_key, free); }

static char *current_message(void) {
    pthread_once(&message_once, create_key);
    return pthread_getspecific(message_key);
}

void kq_set_error(const char *format, ...) {
    char *message = NULL;
    va_list arguments;
    va_start(arguments, format);
    message_lost = vasprintf(&message, format, arguments) < 0;
    va_end(arguments);
    free(current_message());
    pthread_setspecific(message_key, message_lost ? NULL : message);
}

const char *kq_last_error(void) {
    const char *message = current_message();
    return message ? message : message_lost ? "out of host memory" : "";
}
