/* How many threads this process can keep running. */
#pragma once

/* By the affinity mask and the cgroup's quota. */
int kq_usable_threads(void);
/* `cores`, or fewer if the cgroups that the file `memberships` lists, under `mount`, have a lower quota. */
int kq_cgroup_cores(const char *memberships, const char *mount, int cores);
