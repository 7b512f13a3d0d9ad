/* What can be asked of a loaded model. */
#include "api/model.h"

#include <stdlib.h>

static stoker_status need_weights(const stoker_model *model, stoker_error *error) {
    return model->runner ? STOKER_OK
                         : FAIL(error, STOKER_INVALID, "the model was loaded without its weights");
}

stoker_status stoker_tokenize(const stoker_model *model, stoker_text text, unsigned flags,
                              int32_t **tokens, size_t *count, stoker_error *error) {
    token_list list = {0};
    const stoker_status status =
        tokenizer_encode(model->vocabulary, text, flags, NULL, 0, &list, error);
    if (status != STOKER_OK) {
        free(list.items);
        return status;
    }
    *tokens = list.items;
    *count = list.count;
    return STOKER_OK;
}

/* Either output may be NULL. Frees the buffer. */
static stoker_status hand_over(buffer *made, char **text, size_t *size, stoker_error *error) {
    if (size)
        *size = made->size;
    if (text)
        *text = buffer_take(made);
    buffer_free(made);
    return text && !*text ? FAIL_MEMORY(error) : STOKER_OK;
}

stoker_status stoker_detokenize(const stoker_model *model, const int32_t *tokens, size_t count,
                                char **text, size_t *size, stoker_error *error) {
    const int vocabulary = MAX(model->info.vocabulary, tokenizer_get_info(model->vocabulary)->size);
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= vocabulary)
            return FAIL(error, STOKER_INVALID, "there is no token %d in a vocabulary of %d",
                        tokens[i], vocabulary);
    buffer made = {0};
    tokenizer_decode(model->vocabulary, tokens, count, &made);
    return hand_over(&made, text, size, error);
}

stoker_text stoker_token_text(const stoker_model *model, int32_t token) {
    return tokenizer_piece(model->vocabulary, token);
}

stoker_status stoker_evaluate(stoker_model *model, const int32_t *tokens, size_t count,
                              size_t first, stoker_logits_visitor *visit, void *user,
                              stoker_error *error) {
    TRY(need_weights(model, error));
    return engine_evaluate(model->runner, tokens, count, first, visit, user, error);
}

stoker_status stoker_render(const stoker_model *model, const stoker_request *request, char **text,
                            size_t *size, int32_t **tokens, size_t *count, stoker_error *error) {
    buffer made = {0};
    token_list list = {0};
    stoker_status status = chat_render(model->conversations, request, &made, &list, error);
    if (status == STOKER_OK)
        status = hand_over(&made, text, size, error);
    if (status == STOKER_OK && count)
        *count = list.count;
    if (status == STOKER_OK && tokens)
        *tokens = list.items;
    else
        free(list.items);
    buffer_free(&made);
    return status;
}

stoker_status stoker_submit(stoker_model *model, const stoker_request *request,
                            stoker_reply **reply, stoker_error *error) {
    *reply = NULL;
    TRY(need_weights(model, error));
    stoker_request complete = *request;
    if (!complete.sampling)
        complete.sampling = &model->info.sampling;
    return chat_submit(model->conversations, model->runner, &complete, reply, error);
}
