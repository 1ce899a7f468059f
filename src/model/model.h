/* Turning a file's header into a program. It reads no weights. */
#pragma once

#include "program/program.h"

/* Fills `program`, and the fields of `info` that describe the architecture. */
kq_status kq_model_build(const kq_file *file, kq_program *program, kq_model_info *info);
