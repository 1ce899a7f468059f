/* A program as text, one op a line. */
#pragma once

#include "program/program.h"

/* The caller frees *text. */
kq_status kq_program_print(const kq_program *program, char **text);
