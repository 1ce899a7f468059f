#include "backend/cores.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"

/* Up to two numbers from the start of a file; 0 for any that is not there, such as a quota of "max". */
static void read_numbers(const char *folder, const char *name, long *first, long *second) {
    char path[2 * PATH_MAX], line[64] = "", *rest;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (file) {
        if (!fgets(line, sizeof line, file)) line[0] = 0;
        fclose(file);
    }
    *first = strtol(line, &rest, 10);
    if (second) *second = strtol(rest, NULL, 10);
}

/* The least quota, in cores, of a cgroup and those above it. A container sees only the top of its path. */
static long tightest_quota(const char *root, const char *group, long cores) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%s", root, group);
    for (;;) {
        long quota, period;
        read_numbers(folder, "cpu.max", &quota, &period);
        if (!period) {
            read_numbers(folder, "cpu.cfs_quota_us", &quota, NULL);
            read_numbers(folder, "cpu.cfs_period_us", &period, NULL);
        }
        if (quota > 0 && period > 0) cores = KQ_MIN(cores, KQ_DIVIDE_UP(quota, period));
        char *slash = strrchr(folder + strlen(root), '/');
        if (!slash) return cores;
        *slash = 0;
    }
}

int kq_cgroup_cores(const char *memberships, const char *mount, int cores) {
    FILE *file = fopen(memberships, "re");
    if (!file) return cores;
    /* A line is "number:controllers:path". Version 2 names no controllers, and version 1 mounts each set apart. */
    for (char line[PATH_MAX], root[PATH_MAX]; fgets(line, sizeof line, file);) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (!group) continue;
        snprintf(root, sizeof root, "%s/%s", mount, controllers);
        cores = (int)tightest_quota(root, group, cores);
    }
    fclose(file);
    return cores;
}

int kq_usable_threads(void) {
    cpu_set_t allowed;
    const bool known = !sched_getaffinity(0, sizeof allowed, &allowed);
    return kq_cgroup_cores("/proc/self/cgroup", "/sys/fs/cgroup", known ? CPU_COUNT(&allowed) : CPU_SETSIZE);
}
