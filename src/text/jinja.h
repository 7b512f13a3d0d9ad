/* Chat templates: Jinja as Hugging Face transformers sets it up. A compiled template is only read,
 * by any thread. Steps, depth and output are bounded. */
#pragma once

#include "base/json.h"
#include "text/tokenizer.h"

typedef struct jinja_template jinja_template;

typedef struct jinja_output {
    buffer text;
    ARRAY(text_range) untrusted; /* the parts that came from untrusted variables, in order */
} jinja_output;

stoker_status jinja_compile(slice source, jinja_template **compiled, stoker_error *error);
void jinja_free(jinja_template *compiled);

/* `trusted` and `untrusted` are objects of variables; either may be NULL, and the first wins.
 * Appends to `output`, which starts zeroed. Every string inside
 * `untrusted`, keys included, is tracked through all operations, except the value of a member
 * named "role" that is a plain lower-case word, since templates build markers from those. `now` is
 * the Unix time for strftime_now. raise_exception gives STOKER_INVALID with its text. */
stoker_status jinja_render(const jinja_template *compiled, const json *trusted,
                           const json *untrusted, int64_t now, jinja_output *output,
                           stoker_error *error);
void jinja_output_free(jinja_output *output);
