#include "allocation.h"

#include "support.h"

static _Thread_local bool survives, ran_out;
static _Thread_local void *reserve;
static _Thread_local size_t reserve_size;

void run_out_of_memory(void) {
    if (!survives) fail("out of host memory");
    ran_out = true;
}

static void *checked(void *memory) {
    if (!memory) run_out_of_memory();
    return memory;
}

void *allocate(size_t count, size_t size) { return checked(calloc(MAX(count, 1), size)); }
void *reallocate(void *memory, size_t size) { return checked(realloc(memory, size)); }

void reserve_for_json(size_t token_bytes) {
    free(reserve);
    reserve_size = 2 * token_bytes; /* its buffer doubles */
    reserve = token_bytes ? checked(malloc(reserve_size)) : NULL;
}

static void *allocate_for_json(size_t size) {
    void *memory = checked(malloc(size));
    if (memory || size > reserve_size) return memory;
    memory = reserve;
    reserve = NULL;
    return memory;
}

void watch_json_allocations(void) { json_set_alloc_funcs(allocate_for_json, free); }

void survive_failed_allocations(void) {
    survives = true;
    ran_out = false;
}

bool memory_ran_out(void) { return ran_out; }
