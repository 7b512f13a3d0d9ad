#include "base/file.h"

#include "base/machine.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static stoker_status fail_on(const char *path, int cause, stoker_error *error) {
    return FAIL(error, cause == ENOMEM ? STOKER_NO_MEMORY : STOKER_IO, "%s: %s", path,
                strerror(cause));
}

file_info file_stat(const char *path) {
    struct stat found;
    if (stat(path, &found) != 0)
        return (file_info){0};
    return (file_info){
        .exists = true,
        .is_folder = S_ISDIR(found.st_mode),
        .size = (uint64_t)found.st_size,
        .modified_ns = found.st_mtim.tv_sec * 1000000000 + found.st_mtim.tv_nsec,
    };
}

stoker_status file_read(const char *path, buffer *contents, stoker_error *error) {
    FILE *stream = path ? fopen(path, "rbe") : stdin;
    if (!stream)
        return fail_on(path, errno, error);
    char chunk[1 << 14];
    do
        buffer_append(contents, chunk, fread(chunk, 1, sizeof chunk, stream));
    while (!contents->failed && !feof(stream) && !ferror(stream));
    const int cause = contents->failed ? ENOMEM : ferror(stream) ? errno : 0;
    if (path)
        fclose(stream);
    return cause ? fail_on(path ? path : "standard input", cause, error) : STOKER_OK;
}

stoker_status file_map_open(const char *path, file_map *map, stoker_error *error) {
    *map = (file_map){0};
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return fail_on(path, errno, error);
    stoker_status status = STOKER_OK;
    struct stat found;
    if (fstat(descriptor, &found) != 0) {
        status = fail_on(path, errno, error);
    } else if (!S_ISREG(found.st_mode)) {
        status = FAIL(error, STOKER_IO, "%s: is not a regular file", path);
    } else if (found.st_size > 0) {
        const void *data = mmap(NULL, (size_t)found.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
        if (data == MAP_FAILED)
            status = fail_on(path, errno, error);
        else
            *map = (file_map){data, (size_t)found.st_size};
    }
    close(descriptor);
    return status;
}

void file_map_close(file_map *map) {
    if (map->data)
        munmap((void *)map->data, map->size);
    *map = (file_map){0};
}

void file_map_release(const void *data, size_t size) {
    const size_t before = (uintptr_t)data % (uintptr_t)sysconf(_SC_PAGESIZE);
    madvise((char *)data - before, size + before, MADV_DONTNEED);
}

struct file_writer {
    FILE *stream;
    unsigned flags;
    int failure;       /* the first errno */
    char nameless[32]; /* if set, the only way to reach the file until it is whole */
    char path[PATH_MAX], partial_path[PATH_MAX + 32];
};

/* A nameless file vanishes with an interrupted process, but not every file system has them. */
static int open_partial(file_writer *self) {
    const mode_t mode = self->flags & FILE_PRIVATE ? 0600 : 0666;
    char folder[PATH_MAX];
    memcpy(folder, self->path, sizeof folder);
    const int descriptor = file_stat("/proc/self/fd").exists
                               ? open(dirname(folder), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode)
                               : -1;
    if (descriptor < 0)
        return open(self->partial_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    snprintf(self->nameless, sizeof self->nameless, "/proc/self/fd/%d", descriptor);
    return descriptor;
}

stoker_status file_writer_open(const char *path, unsigned flags, file_writer **writer,
                               stoker_error *error) {
    if (strlen(path) >= PATH_MAX)
        return fail_on(path, ENAMETOOLONG, error);
    if (!(flags & FILE_REPLACE) && file_stat(path).exists)
        return fail_on(path, EEXIST, error);
    file_writer *self = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->flags = flags;
    snprintf(self->path, sizeof self->path, "%s", path);
    snprintf(self->partial_path, sizeof self->partial_path, "%s.%08" PRIx32 ".part", path,
             (uint32_t)machine_entropy());
    const int descriptor = open_partial(self);
    self->stream = descriptor < 0 ? NULL : fdopen(descriptor, "wb");
    if (!self->stream) {
        const int cause = errno;
        if (descriptor >= 0) {
            close(descriptor);
            unlink(self->partial_path);
        }
        free(self);
        return fail_on(path, cause, error);
    }
    *writer = self;
    return STOKER_OK;
}

bool file_writer_append(file_writer *writer, const void *data, size_t size) {
    if (!writer->failure && size && fwrite(data, 1, size, writer->stream) != size)
        writer->failure = errno;
    return !writer->failure;
}

static int publish(const file_writer *writer) {
    if (writer->nameless[0] &&
        linkat(AT_FDCWD, writer->nameless, AT_FDCWD, writer->partial_path, AT_SYMLINK_FOLLOW) != 0)
        return -1;
    if (writer->flags & FILE_REPLACE)
        return rename(writer->partial_path, writer->path);
    const int result =
        renameat2(AT_FDCWD, writer->partial_path, AT_FDCWD, writer->path, RENAME_NOREPLACE);
    /* Network file systems lack that flag; a link refuses an existing name too. */
    return result != 0 && errno == EINVAL ? link(writer->partial_path, writer->path) : result;
}

stoker_status file_writer_commit(file_writer *writer, stoker_error *error) {
    const bool syncs = !(writer->flags & FILE_UNSYNCED);
    if (!writer->failure && (fflush(writer->stream) != 0 ||
                             (syncs && fsync(fileno(writer->stream)) != 0) || publish(writer) != 0))
        writer->failure = errno;
    const stoker_status status =
        writer->failure ? fail_on(writer->path, writer->failure, error) : STOKER_OK;
    file_writer_discard(writer);
    return status;
}

void file_writer_discard(file_writer *writer) {
    if (!writer)
        return;
    fclose(writer->stream);
    unlink(writer->partial_path);
    free(writer);
}

stoker_status file_write(const char *path, unsigned flags, slice contents, stoker_error *error) {
    file_writer *writer = NULL;
    TRY(file_writer_open(path, flags, &writer, error));
    file_writer_append(writer, contents.data, contents.size);
    return file_writer_commit(writer, error);
}

stoker_status file_link(const char *path, const char *target, stoker_error *error) {
    char partial_path[PATH_MAX + 32];
    snprintf(partial_path, sizeof partial_path, "%s.%08" PRIx32 ".part", path,
             (uint32_t)machine_entropy());
    if (symlink(target, partial_path) == 0 && rename(partial_path, path) == 0)
        return STOKER_OK;
    const int cause = errno;
    unlink(partial_path);
    return fail_on(path, cause, error);
}

void file_remove(const char *path) {
    unlink(path);
}

stoker_status folder_create(const char *path, unsigned flags, stoker_error *error) {
    char prefix[PATH_MAX];
    const size_t size = strlen(path);
    if (size >= sizeof prefix)
        return fail_on(path, ENAMETOOLONG, error);
    for (size_t end = 1; end <= size; end++) {
        if (end < size && path[end] != '/')
            continue;
        snprintf(prefix, sizeof prefix, "%.*s", (int)end, path);
        const int cause = mkdir(prefix, flags & FILE_PRIVATE ? 0700 : 0777) == 0 ? 0 : errno;
        if (cause && !file_stat(prefix).is_folder)
            return fail_on(prefix, cause == EEXIST ? ENOTDIR : cause, error);
    }
    return STOKER_OK;
}

static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

stoker_status folder_list(arena *owner, const char *path, const char ***names, size_t *count,
                          stoker_error *error) {
    struct dirent **entries = NULL;
    const int found = scandir(path, &entries, is_visible, alphasort);
    if (found < 0)
        return fail_on(path, errno, error);
    *names = ARENA_NEW(owner, const char *, (size_t)found);
    *count = (size_t)found;
    for (int i = 0; i < found; i++) {
        if (*names)
            (*names)[i] = arena_string(owner, entries[i]->d_name);
        free(entries[i]);
    }
    free((void *)entries);
    return owner->failed ? FAIL_MEMORY(error) : STOKER_OK;
}

const char *user_cache_folder(arena *owner) {
    const char *cache = getenv("XDG_CACHE_HOME");
    if (cache && cache[0] == '/')
        return arena_string(owner, cache);
    const char *home = getenv("HOME");
    return home && *home ? arena_printf(owner, "%s/.cache", home) : NULL;
}

stoker_status cache_folder_create(arena *owner, const char *name, const char **path,
                                  stoker_error *error) {
    const char *cache = user_cache_folder(owner);
    *path = cache ? arena_printf(owner, "%s/stoker/%s", cache, name) : NULL;
    if (owner->failed)
        return FAIL_MEMORY(error);
    if (!*path)
        return FAIL(error, STOKER_IO, "no cache folder: neither XDG_CACHE_HOME nor HOME is set");
    return folder_create(*path, FILE_PRIVATE, error);
}
