/* Everything that the program shows. Text from a model or a file cannot steer the terminal. */
#include "base/console.h"
#include "base/thread.h"
#include "cli/cli.h"

#include <stdlib.h>

static const double progress_delay = 0.5, progress_interval = 0.1;

/* Under the lock of standard error. */
static struct {
    char task[40];
    double started_at, shown_at;
    uint64_t first_done;
    bool visible;
} progress;

/* Replaces C0 and C1 controls, other than those in `kept`, and bytes that are not UTF-8. */
static void write_harmless(FILE *stream, slice text, const char *kept) {
    while (text.size) {
        int32_t codepoint;
        const size_t size = utf8_decode(text, &codepoint);
        const bool control = codepoint < ' ' || (codepoint >= 0x7f && codepoint < 0xa0);
        if (!control || (codepoint > 0 && codepoint < ' ' && strchr(kept, codepoint)))
            fwrite(text.data, 1, size, stream);
        else if (codepoint != '\r')
            fputs(codepoint == '\n' || codepoint == '\t' ? " " : "\xef\xbf\xbd", stream);
        text = slice_range(text, size, text.size);
    }
}

static void erase_progress(void) {
    if (progress.visible)
        fputs("\r\033[K", stderr);
    progress.visible = false;
}

void progress_clear(void) {
    flockfile(stderr);
    erase_progress();
    fflush(stderr);
    progress.task[0] = '\0';
    funlockfile(stderr);
}

static void draw_progress(uint64_t done, uint64_t total, double now) {
    enum { BAR = 20 };
    fputs("\r\033[K", stderr);
    write_harmless(stderr, slice_of(progress.task), "");
    if (total) {
        const double share = (double)done / (double)total;
        fprintf(stderr, " [%-*.*s] %.0f%%", BAR, (int)(share * BAR), "####################",
                100 * share);
    }
    if (total && done > progress.first_done)
        fprintf(stderr, ", %.0f s left",
                (now - progress.started_at) * (double)(total - done) /
                    (double)(done - progress.first_done));
    progress.visible = true;
    progress.shown_at = now;
}

void progress_show(const char *task, uint64_t done, uint64_t total) {
    if (!console_is_terminal(stderr))
        return;
    if (total && done >= total) {
        progress_clear();
        return;
    }
    const double now = clock_seconds();
    flockfile(stderr);
    if (strncmp(progress.task, task, sizeof progress.task - 1) != 0) {
        snprintf(progress.task, sizeof progress.task, "%s", task);
        progress.started_at = now;
        progress.first_done = done;
    }
    if (now >= progress.started_at + progress_delay && now >= progress.shown_at + progress_interval)
        draw_progress(done, total, now);
    fflush(stderr);
    funlockfile(stderr);
}

void print_line(const char *format, ...) {
    buffer line = {0};
    va_list values;
    va_start(values, format);
    buffer_vprintf(&line, format, values);
    va_end(values);
    flockfile(stderr);
    erase_progress();
    write_harmless(stderr, line.failed ? SLICE("out of memory") : buffer_slice(&line), "");
    fputc('\n', stderr);
    fflush(stderr);
    funlockfile(stderr);
    buffer_free(&line);
}

int print_failure(const stoker_error *error) {
    print_line("stoker: %s", error->message);
    return EXIT_FAILURE;
}

int print_usage_error(const invocation *call, const char *format, ...) {
    buffer message = {0};
    va_list values;
    va_start(values, format);
    buffer_vprintf(&message, format, values);
    va_end(values);
    print_line("stoker: %s; see `stoker %s --help`", buffer_slice(&message).data,
               call->command->name);
    buffer_free(&message);
    return EXIT_USAGE;
}

bool print_text(slice text) {
    if (console_is_terminal(stdout))
        write_harmless(stdout, text, "\n\t");
    else if (text.size)
        fwrite(text.data, 1, text.size, stdout);
    return fflush(stdout) == 0 && !ferror(stdout);
}

int print_whole(buffer *text) {
    const bool whole = !text->failed;
    if (whole)
        print_text(buffer_slice(text));
    else
        print_line("stoker: out of memory");
    buffer_free(text);
    return whole ? EXIT_SUCCESS : EXIT_FAILURE;
}

void print_aside(slice text) {
    const bool dim = console_is_terminal(stderr) && slice_trim(text).size;
    flockfile(stderr);
    erase_progress();
    fputs(dim ? "\033[2m" : "", stderr);
    write_harmless(stderr, text, "\n\t");
    fputs(dim ? "\033[0m" : "", stderr);
    fflush(stderr);
    funlockfile(stderr);
}

static void observe_line(void *user, stoker_log_level level, const char *line) {
    if (level >= *(const stoker_log_level *)user)
        print_line("%s%s", level == STOKER_LOG_WARNING ? "warning: " : "", line);
}

static bool observe_progress(void *user, const char *task, uint64_t done, uint64_t total) {
    if (*(const stoker_log_level *)user < STOKER_LOG_WARNING)
        progress_show(task, done, total);
    return !console_take_interrupt();
}

stoker_observer terminal_observer(stoker_log_level level) {
    static stoker_log_level levels[] = {STOKER_LOG_DEBUG, STOKER_LOG_INFO, STOKER_LOG_WARNING};
    return (stoker_observer){observe_line, observe_progress, &levels[level]};
}
