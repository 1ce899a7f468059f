#include "progress.h"

#include <inttypes.h>
#include <stdarg.h>
#include <unistd.h>

#include "support.h"

enum { BAR_WIDTH = 20 };
static const double redraw_seconds = 0.1, settling_seconds = 1;

static struct {
    char label[64];
    bool in_bytes, started, visible;
    double start_time, drawn_time;
    uint64_t start_count; /* a resumed download or a cached prompt does not start at 0 */
} line;

void progress_begin(const char *format, ...) {
    progress_clear();
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line.label, sizeof line.label, format, arguments);
    va_end(arguments);
    line.in_bytes = line.started = false;
}

void progress_clear(void) {
    if (line.visible) fputs("\r\033[K", stderr);
    line.visible = false;
}

static void describe(FILE *out, uint64_t done, uint64_t total, double seconds) {
    if (!total) {
        fprintf(out, "%s: %" PRIu64, line.label, done);
        return;
    }
    fprintf(out, *line.label ? "%s [" : "%s[", line.label);
    for (uint64_t i = 0; i < BAR_WIDTH; i++) fputc((i + 1) * total <= done * BAR_WIDTH ? '#' : '-', out);
    fprintf(out, "] %2d%%", (int)(100 * done / total));
    if (done <= line.start_count || seconds < settling_seconds) return;
    const double rate = (double)(done - line.start_count) / seconds, left = (double)(total - done) / rate;
    if (line.in_bytes) fprintf(out, "  %.1f MB/s", rate * 1e-6);
    fprintf(out, left < 120 ? "  %.0f s left" : "  %.0f min left", left < 120 ? left : left / 60);
}

void progress_update(uint64_t done, uint64_t total) {
    if (total && done >= total) {
        progress_clear();
        return;
    }
    const double now = seconds_now();
    if (!line.started) {
        line.started = true;
        line.start_time = now;
        line.start_count = done;
    }
    if ((line.visible && now - line.drawn_time < redraw_seconds) || !isatty(STDERR_FILENO)) return;
    line.visible = true;
    line.drawn_time = now;

    /* In one write, and with wrapping off, since a carriage return cannot climb back up a narrow terminal. */
    char text[256] = "";
    FILE *out = fmemopen(text, sizeof text - 1, "w");
    if (!out) return;
    describe(out, done, total, now - line.start_time);
    fclose(out);
    fprintf(stderr, "\r\033[?7l%s\033[K\033[?7h", text);
}

void progress_callback(void *user, uint64_t done, uint64_t total) {
    (void)user;
    progress_update(done, total);
}

void progress_of_file(void *user, uint64_t done, uint64_t total) {
    file_progress *file = user;
    if (!file->announced) {
        progress_begin("%s", "");
        fprintf(stderr, "%s %s (%.1f MB)\n", file->verb, file->name, (double)total * 1e-6);
        file->announced = line.in_bytes = true;
    }
    progress_update(done, total);
}
