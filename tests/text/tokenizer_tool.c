/* Drives the tokenizer: {"open": path}, {"import": folder, "size": n}, then {"text": bytes}. */
#include "tool.h"

#include "base/thread.h"
#include "text/tokenizer.h"

typedef struct session {
    model_file *file;
    tokenizer *vocabulary;
} session;

static void close_session(session *self) {
    tokenizer_free(self->vocabulary);
    model_file_free(self->file);
    *self = (session){0};
}

static stoker_status open_vocabulary(session *self, const json *request, buffer *answer,
                                     stoker_error *error) {
    close_session(self);
    const char *folder = json_string(json_get(request, "import"), NULL);
    if (folder) {
        TRY(model_file_create(folder, "folder", &self->file, error));
        TRY(tokenizer_import(folder, json_integer(json_get(request, "size"), 0), self->file,
                             error));
    } else {
        TRY(gguf_open(json_string(json_get(request, "open"), ""), &self->file, error));
    }
    JSON_EACH (entry, json_get(request, "set"))
        meta_set_string(self->file, entry->key.data, entry->string);
    const double start = clock_seconds();
    TRY(tokenizer_create(self->file, &self->vocabulary, error));
    const tokenizer_info *info = tokenizer_get_info(self->vocabulary);
    json_format(answer, "{'seconds':%f,'size':%d,'bos':%d,'eos':%d,'adds_bos':%b,'fim':[%d,%d,%d],",
                clock_seconds() - start, info->size, info->bos, info->eos, info->adds_bos,
                info->fim_prefix, info->fim_suffix, info->fim_middle);
    json_format(answer, "'model':%s,'pre':%s,'template':%s,'ends':",
                meta_string(self->file, "tokenizer.ggml.model", NULL),
                meta_string(self->file, "tokenizer.ggml.pre", NULL),
                meta_string(self->file, "tokenizer.chat_template", NULL));
    write_tokens(answer, info->end_tokens, info->end_token_count);
    buffer_append_char(answer, '}');
    return STOKER_OK;
}

static stoker_status handle(void *state, const json *request, buffer *answer, stoker_error *error) {
    session *self = state;
    if (!json_get(request, "text"))
        return open_vocabulary(self, request, answer, error);
    buffer text = {0};
    read_latin1(&text, json_get(request, "text"));
    const json *range = json_get(request, "untrusted");
    const text_range untrusted = {json_integer(json_at(range, 0), 0),
                                  json_integer(json_at(range, 1), 0)};
    token_list tokens = {0};
    const double start = clock_seconds();
    const stoker_status status = tokenizer_encode(self->vocabulary, buffer_slice(&text),
                                                  json_integer(json_get(request, "flags"), 0),
                                                  &untrusted, 1, &tokens, error);
    json_format(answer, "{'seconds':%f,'tokens':", clock_seconds() - start);
    write_tokens(answer, tokens.items, tokens.count);
    buffer_truncate(&text, 0);
    tokenizer_decode(self->vocabulary, tokens.items, tokens.count, &text);
    json_format(answer, ",'decoded':");
    write_latin1(answer, buffer_slice(&text));
    buffer_append_char(answer, '}');
    buffer_free(&text);
    free(tokens.items);
    return status;
}

int main(void) {
    session self = {0};
    const int status = serve_lines(handle, &self);
    close_session(&self);
    return status;
}
