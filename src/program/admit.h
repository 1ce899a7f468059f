/* Admission: binding every op and weight of a program to a row of a device's kernel table, from shapes alone. */
#pragma once

#include "program/program.h"

/* Sets each constant's `kernel` and `refused`. If anything has no row, it fails with KQ_ERROR_UNSUPPORTED and a
 * message that names all of it and the ways out. */
kq_status kq_admit(kq_program *program, const kq_device *device);
/* The name of an op whose kernel does not give the reference's bits, or NULL. */
const char *kq_inexact_op(const kq_program *program, const kq_device *device);
