/* As much of <math.h> as the shared code uses. floats.c has the functions. */
#pragma once

#define fabsf __builtin_fabsf
float rintf(float x);
