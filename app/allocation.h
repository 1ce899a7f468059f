/* The program's allocations. One that fails ends the program with a message, except on a thread that serves a request.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Makes Jansson's allocations fail in the same way, so that building JSON needs no checks. Call it first. */
void watch_json_allocations(void);

/* Zeroed. */
void *allocate(size_t count, size_t size);
void *reallocate(void *memory, size_t size);
/* For a failed allocation that was made elsewhere. */
void run_out_of_memory(void);

/* Starts a request. From here on a failure gives this thread NULL, and is remembered until its next request. What the
 * thread has built by then may lack any part, so it asks memory_ran_out before it acts on that. */
void survive_failed_allocations(void);
bool memory_ran_out(void);

/* Jansson's parser can crash if it fails to make room for a token's last byte. So this thread's first failure inside
 * Jansson is only remembered, and it gets this reserve, with room for tokens of `token_bytes`. 0 frees it. */
void reserve_for_json(size_t token_bytes);
