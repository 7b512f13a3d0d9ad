/* Linked into a copy of the program. Its device fails like a lost GPU for as long as there is a
 * file at $SIGN_OF_LOSS. */
#include "backend/backend.h"
#include "base/file.h"

#include <stdlib.h>

typedef stoker_status finder(const char *name, const backend_options *options, device *found,
                             stoker_error *error);
finder __real_device_find, __wrap_device_find;

static const backend *working;

static stoker_status check_device(stoker_error *error) {
    const char *sign = getenv("SIGN_OF_LOSS");
    return sign && file_stat(sign).exists ? FAIL(error, STOKER_DEVICE, "the device was lost")
                                          : STOKER_OK;
}

static stoker_status load(const device *target, const graph *model, const backend_options *options,
                          runner **loaded, stoker_error *error) {
    TRY(check_device(error));
    return working->load(target, model, options, loaded, error);
}

static stoker_status run(runner *self, const step *rows, step_result *result, stoker_error *error) {
    TRY(check_device(error));
    return working->run(self, rows, result, error);
}

stoker_status __wrap_device_find(const char *name, const backend_options *options, device *found,
                                 stoker_error *error) {
    static backend faulty;
    TRY(__real_device_find(name, options, found, error));
    working = found->backend;
    faulty = *working;
    faulty.load = load;
    faulty.run = run;
    found->backend = &faulty;
    return STOKER_OK;
}
