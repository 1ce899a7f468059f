/* `bench --timeline`: where a step's time goes, and how much of it the device's ceilings do not account for. */
#pragma once

#include "ceiling.h"

typedef struct {
    const char *test;
    ceiling limit;
    kq_op_time *ops;
    int count;
} timeline;

/* Prints a table, or appends to `results` unless that is NULL: a row for each shape of op, the worst gap first. */
void report_timeline(timeline step, json_t *results);
