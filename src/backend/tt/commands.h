/* Ops as the firmware's commands, and the memory that they need. */
#pragma once

#include "backend/backend.h"
#include "backend/tt/tensix/routines.h"

/* Device pointers are addresses in GDDR, and never dereferenced. */
static inline kq_tt_address kq_tt_address_of(const void *pointer) { return (uintptr_t)pointer; }

/* Returns the bytes of `workspace` that the command uses. */
size_t kq_tt_translate(const kq_op *op, const kq_limits *limits, const kq_tt_routines *routines, void *workspace,
                       kq_tt_command *command);

size_t kq_tt_memory_bytes(const kq_device *device, const kq_op *op, int context);
