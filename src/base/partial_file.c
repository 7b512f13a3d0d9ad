#include "base/partial_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

struct partial_file {
    int descriptor, lock;
    uint64_t size;
    char path[];
};

static stoker_status fail_on(const char *path, stoker_error *error) {
    return FAIL(error, STOKER_IO, "%s: %s", path, strerror(errno));
}

stoker_status partial_file_open(const char *path, const char *lock_path, partial_file **file,
                                stoker_error *error) {
    *file = NULL;
    partial_file *self = calloc(1, sizeof *self + strlen(path) + 1);
    if (!self)
        return FAIL_MEMORY(error);
    memcpy(self->path, path, strlen(path) + 1);
    stoker_status status = STOKER_OK;
    self->descriptor = -1;
    self->lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (self->lock < 0 || flock(self->lock, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK)
            status = fail_on(lock_path, error);
    } else if ((self->descriptor = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) <
               0) {
        status = fail_on(path, error);
    } else {
        const off_t end = lseek(self->descriptor, 0, SEEK_END);
        self->size = end > 0 ? (uint64_t)end : 0;
        *file = self;
        return STOKER_OK;
    }
    partial_file_close(self);
    return status;
}

uint64_t partial_file_size(const partial_file *file) {
    return file->size;
}

stoker_status partial_file_append(partial_file *file, const void *data, size_t size,
                                  stoker_error *error) {
    for (size_t done = 0; done < size;) {
        const ssize_t written = write(file->descriptor, (const char *)data + done, size - done);
        if (written < 0)
            return fail_on(file->path, error);
        done += (size_t)written;
        file->size += (size_t)written;
    }
    return STOKER_OK;
}

stoker_status partial_file_clear(partial_file *file, stoker_error *error) {
    if (ftruncate(file->descriptor, 0) != 0)
        return fail_on(file->path, error);
    file->size = 0;
    return STOKER_OK;
}

stoker_status partial_file_publish(partial_file *file, const char *final_path,
                                   stoker_error *error) {
    if (fsync(file->descriptor) != 0 || rename(file->path, final_path) != 0)
        return fail_on(final_path, error);
    return STOKER_OK;
}

void partial_file_close(partial_file *file) {
    if (!file)
        return;
    if (file->descriptor >= 0) {
        if (file->size == 0)
            unlink(file->path);
        close(file->descriptor);
    }
    if (file->lock >= 0)
        close(file->lock);
    free(file);
}
