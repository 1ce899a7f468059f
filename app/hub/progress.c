#include "progress.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "support.h"
#include "text.h"

enum { BAR_WIDTH = 30 };

void progress_show(void *user, uint64_t done, uint64_t total) {
    progress_bar *bar = user;
    const double now = seconds_now();
    if (!bar->started) {
        fprintf(stderr, "%s %s (%.1f MB)\n", bar->verb, bar->subject, (double)total * 1e-6);
        *bar = (progress_bar){bar->verb, bar->subject, true, now, 0, done};
    }
    if (!total || (done < total && now - bar->drawn_time < 0.1) || !isatty(STDERR_FILENO)) return;
    bar->drawn_time = now;

    char cells[BAR_WIDTH + 1] = {0};
    for (uint64_t i = 0; i < BAR_WIDTH; i++) cells[i] = (i + 1) * total <= done * BAR_WIDTH ? '#' : '-';
    fprintf(stderr, "\r[%s] %3d%%", cells, (int)(100 * done / total));
    if (done > bar->start_bytes && now > bar->start_time) {
        const double rate = (double)(done - bar->start_bytes) / (now - bar->start_time);
        fprintf(stderr, "  %.1f MB/s  %.0f s left", rate * 1e-6, (double)(total - done) / rate);
    }
    fputs("\033[K", stderr);
}

void progress_end(progress_bar *bar) {
    if (bar->drawn_time > 0) fputc('\n', stderr);
    bar->drawn_time = 0;
}

kq_status convert_with_progress(const char *folder, const char *path, const char *mix) {
    const char *slash = strrchr(path, '/');
    progress_bar bar = {"converting to", slash ? slash + 1 : path};
    const kq_status status = kq_convert(folder, path, mix, progress_show, &bar);
    progress_end(&bar);
    if (status != KQ_OK) hub_fail("%s", kq_last_error());
    return status;
}
