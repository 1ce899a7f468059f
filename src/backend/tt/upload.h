/* Weights, from the file's blocks into the layout of layout.h. Float formats stay as they are. */
#pragma once

#include "backend/backend.h"
#include "backend/tt/chip.h"

size_t kq_tt_weight_bytes(const kq_device *device, const kq_weight *weight);
kq_status kq_tt_upload(kq_tt_chip *chip, const kq_weight *weight, const kq_weight_part *part);
