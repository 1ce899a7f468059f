/* Questions about sampling settings. */
#pragma once

#include "keepquant.h"

/* Fails, naming the setting, if one is out of range. */
kq_status kq_sampling_check(const kq_sampling *sampling);
bool kq_sampling_has_penalties(const kq_sampling *sampling);
/* Whether only the best token, after any penalties, can be picked. */
bool kq_sampling_keeps_one(const kq_sampling *sampling);
