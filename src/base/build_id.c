#include "base/build_id.h"

#include <link.h>

static slice find_in_notes(const char *notes, size_t size, size_t alignment) {
    for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= size;) {
        const ElfW(Nhdr) *note = (const ElfW(Nhdr) *)(notes + at);
        at = ROUND_UP(at + sizeof *note + note->n_namesz, alignment);
        if (note->n_type == NT_GNU_BUILD_ID)
            return (slice){notes + at, note->n_descsz};
        at = ROUND_UP(at + note->n_descsz, alignment);
    }
    return (slice){0};
}

static int visit_object(struct dl_phdr_info *object, size_t size, void *result) {
    (void)size;
    slice found = {0};
    bool is_ours = false;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        const uintptr_t start = object->dlpi_addr + segment->p_vaddr;
        is_ours |= segment->p_type == PT_LOAD && (uintptr_t)visit_object - start < segment->p_memsz;
        if (segment->p_type == PT_NOTE && !found.size)
            found = find_in_notes((const char *)start, segment->p_memsz, MAX(segment->p_align, 4));
    }
    if (is_ours)
        *(slice *)result = found;
    return is_ours;
}

slice build_id(void) {
    slice found = {0};
    dl_iterate_phdr(visit_object, &found);
    return found;
}
