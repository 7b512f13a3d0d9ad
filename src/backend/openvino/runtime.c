/* Finding and opening the runtime where its installers put it. */
#include "backend/openvino/runtime.h"

#include "base/file.h"
#include "base/machine.h"
#include "base/paths.h"
#include "base/thread.h"

#include <stdio.h>
#include <stdlib.h>

enum { OLDEST_YEAR = 2026, OLDEST_RELEASE = 4 };

#define LIBRARY "/libopenvino_c.so*"
#define IN_WHEEL "/python3*/*-packages/openvino/libs" LIBRARY
#define IN_ARCHIVE "/runtime/lib/*" LIBRARY

openvino_runtime ov;
static stoker_error open_error;

/* What the user has activated comes first. A variable may list several folders. */
static const struct {
    const char *variable, *pattern;
} places[] = {
    {"INTEL_OPENVINO_DIR", IN_ARCHIVE},
    {"LD_LIBRARY_PATH", LIBRARY},
    {"VIRTUAL_ENV", "/lib*" IN_WHEEL},
    {"CONDA_PREFIX", "/lib" LIBRARY},
    {"PATH", "/../lib*" IN_WHEEL},
    {"PATH", "/../lib*" LIBRARY},
    {"HOME", "/.local/share/openvino/lib*" IN_WHEEL}, /* where the doctor advises to put it */
    {"HOME", "/.local/lib" IN_WHEEL},
    {"HOME", "/intel/openvino*" IN_ARCHIVE},
    {"HOME", "/*conda*/lib" LIBRARY},
    {"HOME", "/miniforge*/lib" LIBRARY},
    {"HOME", "/micromamba/lib" LIBRARY},
    {NULL, "/opt/intel/openvino*" IN_ARCHIVE},
    {NULL, "/usr/local/lib*" IN_WHEEL},
    {NULL, "/usr/local/lib*" LIBRARY},
    {NULL, "/usr/lib*" LIBRARY},
    {NULL, "/usr/lib/*-linux-gnu" LIBRARY},
};

static bool list_candidates(arena *owner, path_list *paths) {
    bool fits = true;
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        if (!places[i].variable) {
            fits &= paths_matching(owner, SLICE(""), places[i].pattern, paths);
            continue;
        }
        for (const char *rest = getenv(places[i].variable); rest && *rest;) {
            const slice folder = {rest, strcspn(rest, ":")};
            if (*rest == '/') /* never code from wherever the user happens to stand */
                fits &= paths_matching(owner, folder, places[i].pattern, paths);
            rest += folder.size + (rest[folder.size] == ':');
        }
    }
    /* Where ./check installs it, seen from a build folder. */
    const slice program = program_folder(owner);
    return fits && (program.size == 0 ||
                    paths_matching(owner, program, "/../build-tools/venv/lib" IN_WHEEL, paths));
}

/* The libraries of Intel's archive do not say where their neighbours are, but the loader takes one
 * that is open already. */
static void open_neighbours(arena *owner, const char *path) {
    static const char *const patterns[] = {"/../../3rdparty/tbb/lib/libtbb.so.12",
                                           "/libopenvino.so.*"};
    const slice folder = {path, (size_t)(strrchr(path, '/') - path)};
    for (size_t i = 0; i < COUNT_OF(patterns); i++) {
        path_list found = {0};
        if (paths_matching(owner, folder, patterns[i], &found) && found.count > 0)
            library_open(found.items[0], NULL);
        free(found.items);
    }
}

static stoker_status check_version(void *library, const char *path, stoker_error *error) {
    typedef struct {
        const char *build, *description;
    } ov_version;
    int (*get)(ov_version *) =
        (int (*)(ov_version *))library_function(library, "ov_get_openvino_version");
    void (*release)(ov_version *) =
        (void (*)(ov_version *))library_function(library, "ov_version_free");
    ov_version version;
    if (!get || !release || get(&version) != 0)
        return FAIL(error, STOKER_DEVICE, "%s does not tell its version", path);
    snprintf(ov.version, sizeof ov.version, "%s", version.build);
    release(&version);
    char *rest;
    const long year = strtol(ov.version, &rest, 10);
    const long number = *rest == '.' ? strtol(rest + 1, NULL, 10) : 0;
    if (year < OLDEST_YEAR || (year == OLDEST_YEAR && number < OLDEST_RELEASE))
        return FAIL(error, STOKER_DEVICE, "%s is OpenVINO %s, which is too old", path, ov.version);
    return STOKER_OK;
}

static stoker_status open_candidate(arena *owner, const char *path, stoker_error *error) {
    const char *reason;
    void *library = library_open(path, &reason);
    if (!library) {
        open_neighbours(owner, path);
        library = library_open(path, &reason);
    }
    if (!library)
        return FAIL(error, STOKER_DEVICE, "%s does not load (%s)", path, reason);
    TRY(check_version(library, path, error));
#define LOOK_UP(result, name, parameters)                                                          \
    ov.name = (result(*) parameters)library_function(library, "ov_" #name);                        \
    if (!ov.name)                                                                                  \
        return FAIL(error, STOKER_DEVICE, "%s lacks ov_" #name, path);
    OPENVINO_FUNCTIONS(LOOK_UP)
#undef LOOK_UP
    snprintf(ov.path, sizeof ov.path, "%s", path);
    return runtime_check(ov.core_create(&ov.core), "start", error);
}

static void open_first_candidate(void) {
    arena memory = {0};
    path_list paths = {0};
    stoker_error first = {.message = "OpenVINO is not installed"}, later;
    stoker_status status = STOKER_DEVICE;
    const bool listed = list_candidates(&memory, &paths);
    for (size_t i = 0, tried = 0; i < paths.count && status != STOKER_OK; i++)
        if (!file_stat(paths.items[i]).is_folder)
            status = open_candidate(&memory, paths.items[i], tried++ == 0 ? &first : &later);
    if (status != STOKER_OK)
        error_set(&open_error, STOKER_DEVICE,
                  "%s: install OpenVINO %d.%d or later, for example with `pip install openvino`",
                  listed ? first.message : "out of memory", OLDEST_YEAR, OLDEST_RELEASE);
    free(paths.items);
    arena_free(&memory);
}

stoker_status runtime_open(stoker_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_first_candidate);
    if (open_error.status != STOKER_OK)
        return FAIL(error, open_error.status, "%s", open_error.message);
    return STOKER_OK;
}

stoker_status runtime_check(int result, const char *action, stoker_error *error) {
    if (result == 0)
        return STOKER_OK;
    /* The cause comes after a line for each layer that passed it on. */
    const char *message = ov.get_last_err_msg();
    buffer cause = {0};
    for (const char *rest = message; rest && *rest;) {
        const size_t size = strcspn(rest, "\n");
        const slice line = slice_trim((slice){rest, size});
        if (line.size > 0 && !slice_starts_with(line, SLICE("Exception from ")))
            buffer_printf(&cause, " %.*s", SLICE_ARGS(line));
        rest += size + (rest[size] == '\n');
    }
    error_set(error, STOKER_DEVICE, "OpenVINO could not %s:%s", action,
              cause.size > 0 ? cause.data : " it gave no reason");
    buffer_free(&cause);
    ov.free(message);
    return STOKER_DEVICE;
}

void runtime_property(const char *device_name, const char *key, char *text, size_t size) {
    char *found = NULL;
    const bool known = ov.core_get_property(ov.core, device_name, key, &found) == 0;
    snprintf(text, size, "%.*s", SLICE_ARGS(slice_trim(slice_of(known ? found : ""))));
    if (known)
        ov.free(found);
}
