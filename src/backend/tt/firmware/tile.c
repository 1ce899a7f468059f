/* The core's dealings with the network, the coprocessor and the other tiles. The simulator would pass without any of
 * these waits; they follow MemoryOrdering.md and ManualTTSync.md of Tenstorrent's tt-isa-documentation. */
#include "backend/tt/firmware/firmware.h"

#define REGISTER(address) (*(volatile uint32_t *)at_address(address))
#define NETWORK(offset) REGISTER(0xffb20000u + (offset))
#define COPROCESSOR_DONE REGISTER(0xffe80004u)

enum { TARGET = 0, RETURN = 0xc, TAG = 0x18, CONTROL = 0x1c, LENGTH = 0x20, OPERAND = 0x28, SEND = 0x40 };
enum { ADDS_ANSWERED = 0x200, STORES_ANSWERED = 0x204, LOADS_ANSWERED = 0x208 };
enum { LOAD = 0x2090, ADD = 0x2091, STORE = 0x2092, ADD_TO_WORD = 0x107c }; /* all acknowledged, on one channel */

enum { CHILDREN = 11 }; /* tiles meet in a tree */

static uint32_t own_tile, adds, stores, loads, arrivals, releases, jobs_dealt;

/* Empties the store queue and the data cache, which is not coherent. */
static inline void fence(void) { __asm__ volatile("fence" ::: "memory"); }

/* A load holds up later instructions only once its result is used. */
static inline void store_and_read_back(volatile uint32_t *word, uint32_t value) {
    __asm__ volatile("sw %0, 0(%1)\n lw %0, 0(%1)\n andi %0, %0, 0" : "+&r"(value) : "r"(word) : "memory");
}

/* A fence only sends the stores on their way. They land in order, so all have when one more can be read back. */
static void publish(void) {
    fence();
    store_and_read_back(&MAILBOX->progress.count, MAILBOX->progress.count + 1);
}

static inline void await_count(const volatile uint32_t *counter, uint32_t count) {
    do fence();
    while (*counter != count);
    fence();
}

static inline void request(uint32_t control, uint32_t target_tile, uint32_t target, uint32_t return_tile,
                           uint32_t return_address, uint32_t length) {
    while (NETWORK(SEND)) continue;
    NETWORK(TARGET) = target;
    NETWORK(TARGET + 8) = target_tile;
    NETWORK(RETURN) = return_address;
    NETWORK(RETURN + 8) = return_tile;
    NETWORK(CONTROL) = control;
    NETWORK(LENGTH) = length;
    NETWORK(SEND) = 1;
}

/* The counters keep whatever an earlier program left in them. */
void start_network(void) {
    while (NETWORK(SEND)) continue;
    NETWORK(TARGET + 4) = NETWORK(RETURN + 4) = NETWORK(TAG) = 0;
    NETWORK(OPERAND) = 1;
    own_tile = kq_tt_tile(MAILBOX->rank);
    adds = NETWORK(ADDS_ANSWERED);
    stores = NETWORK(STORES_ANSWERED);
    loads = NETWORK(LOADS_ANSWERED);
}

static inline void begin_transfer(bool storing, uint32_t near, kq_tt_address far, size_t size) {
    publish();
    for (uint32_t length; size; size -= length, near += length, far += length) {
        const uint32_t bank = MAILBOX->banks[kq_tt_bank_of(far)];
        length = KQ_MIN(size, KQ_TT_PAGE - (uint32_t)far % KQ_TT_PAGE);
        if (storing) request(STORE, own_tile, near, bank, kq_tt_in_bank(far), length), stores++;
        else request(LOAD, bank, kq_tt_in_bank(far), own_tile, near, length), loads++;
    }
}

void begin_load(void *to, kq_tt_address from, size_t size) { begin_transfer(false, (uintptr_t)to, from, size); }
void begin_store(kq_tt_address to, const void *from, size_t size) { begin_transfer(true, (uintptr_t)from, to, size); }

void finish_transfers(void) {
    await_count(&NETWORK(LOADS_ANSWERED), loads);
    await_count(&NETWORK(STORES_ANSWERED), stores);
}

BUFFER uint8_t bounce[KQ_TT_PAGE + 64];

/* Whether a transfer can go straight to or from this memory. The stack is out of the network's reach. */
static bool is_direct(const void *near, kq_tt_address far, uint32_t alignment) {
    return (intptr_t)near >= 0 && ((uintptr_t)near - far) % alignment == 0;
}

void load(void *to, kq_tt_address from, size_t size) {
    const bool direct = is_direct(to, from, 64);
    for (size_t done = 0, length; done < size; done += length) {
        length = direct ? size : KQ_MIN(size - done, KQ_TT_PAGE);
        begin_load(direct ? to : bounce + from % 64, from + done, length);
        finish_transfers();
        if (!direct) memcpy((uint8_t *)to + done, bounce + from % 64, length);
    }
}

void store(kq_tt_address to, const void *from, size_t size) {
    const bool direct = is_direct(from, to, 16);
    for (size_t done = 0, length; done < size; done += length) {
        length = direct ? size : KQ_MIN(size - done, KQ_TT_PAGE);
        if (!direct) memcpy(bounce + to % 16, (const uint8_t *)from + done, length);
        begin_store(to + done, direct ? from : bounce + to % 16, length);
        finish_transfers();
    }
}

void call(kq_tt_routine routine, const void *values, const void *first, uintptr_t second) {
    publish();
    ((void (*)(const void *, const void *, uintptr_t))at_address(routine))(values, first, second);
    store_and_read_back(&COPROCESSOR_DONE, 0);
    fence();
}

static void signal(uint32_t rank, kq_tt_counter *counter) {
    request(ADD, kq_tt_tile(rank), (uintptr_t)counter, own_tile, (uintptr_t)&MAILBOX->scratch, ADD_TO_WORD);
    adds++;
}

static int child_count(void) {
    const int later = (int)MAILBOX->tiles - (int)(MAILBOX->rank * CHILDREN + 1);
    return KQ_MAX(KQ_MIN(later, CHILDREN), 0);
}

static void signal_children(kq_tt_counter *counter) {
    for (int i = 0, count = child_count(); i < count; i++) signal(MAILBOX->rank * CHILDREN + 1 + i, counter);
    await_count(&NETWORK(ADDS_ANSWERED), adds);
}

/* Waits for a counter to move on from `seen`, unless the tile is told to stop. */
static void await_change(const kq_tt_counter *counter, uint32_t seen) {
    for (fence(); counter->count == seen; fence()) {
        if (!MAILBOX->stop.count) continue;
        signal_children(&MAILBOX->stop);
        for (;;) REGISTER(KQ_TT_RESET_REGISTER) = KQ_TT_ALL_IN_RESET;
    }
    fence();
}

void barrier(void) {
    finish_transfers();
    await_count(&MAILBOX->arrived.count, arrivals += child_count());
    if (MAILBOX->rank) {
        signal((MAILBOX->rank - 1) / CHILDREN, &MAILBOX->arrived);
        await_change(&MAILBOX->released, releases++);
    }
    signal_children(&MAILBOX->released);
    jobs_dealt = 0;
}

uint32_t await_doorbell(void) {
    if (!MAILBOX->rank) await_change(&MAILBOX->doorbell, MAILBOX->done.count);
    barrier();
    return MAILBOX->doorbell.count;
}

int first_job(int count) {
    const uint32_t tiles = MAILBOX->tiles, first = (MAILBOX->rank + tiles - jobs_dealt) % tiles;
    jobs_dealt = (jobs_dealt + count) % tiles;
    return (int)first;
}
