/* The files of the web page, which the build takes from web/. */
#pragma once

#include <stddef.h>

/* The page loads nothing from elsewhere, cannot be framed, and cannot turn a string into HTML. */
#define PAGE_POLICY                                                                                \
    "default-src 'self'; base-uri 'none'; frame-ancestors 'none'; "                                \
    "require-trusted-types-for 'script'; trusted-types 'none'"

typedef struct page_file {
    const char *name;
    size_t size;
    const unsigned char *data;
} page_file;

/* Ends with a zeroed row. */
extern const page_file page_files[];
