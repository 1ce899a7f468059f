/* A Blackhole as a device. */
#pragma once

#include "backend/tt/chip.h"
#include "backend/tt/heap.h"
#include "backend/tt/tensix/routines.h"

enum { KQ_TT_MAX_COMMANDS = 8192, KQ_TT_MAX_LISTS = 8, KQ_TT_MAX_BATCH = 1 << 16 };

/* A schedule's commands in GDDR. Several stay there, since a model that drafts takes turns with its schedules. */
typedef struct {
    const kq_op *ops;
    int first, count;
    bool uploaded;
} kq_tt_list;

typedef struct { /* NOLINT(clang-analyzer-optin.performance.Padding): the device must come first */
    kq_device device;
    kq_tt_chip chip;
    kq_tt_heap heap;
    kq_tt_routines routines;
    kq_kernel kernels[2 * KQ_TT_MAX_FORMATS + KQ_OP_KINDS];
    kq_tt_command commands[KQ_TT_MAX_COMMANDS];
    kq_tt_list lists[KQ_TT_MAX_LISTS];
    int list_count;
    kq_tt_batch_entry entries[KQ_TT_MAX_BATCH];
} kq_tt_device;

/* Empty in a build without the firmware. */
extern const uint8_t kq_tt_firmware[], kq_tt_firmware_end[];

/* The device owns the transport from here on, even if this fails. */
kq_status kq_tt_open(kq_tt_transport *transport, int tiles, const kq_device_info *info, kq_device **device);
