/* Answers each argument in turn, as one conversation: chat model.gguf 'Hi' 'Say more' */
#include <stdio.h>
#include <stdlib.h>
#include <stoker.h>
#include <string.h>

int main(int count, char **words) {
    stoker_message *messages = calloc(2 * (size_t)count, sizeof *messages);
    stoker_request request = {.messages = messages};
    stoker_model *model = NULL;
    stoker_error error = {.message = "out of memory"};
    bool ok = messages && stoker_model_load(words[1], NULL, &model, &error) == STOKER_OK;

    for (int i = 2; ok && i < count; i++) {
        messages[request.message_count++] = (stoker_message){"user", {words[i], strlen(words[i])}};
        char *text = NULL;
        size_t size = 0;
        FILE *kept = open_memstream(&text, &size);
        stoker_reply *reply = NULL;
        ok = kept && stoker_submit(model, &request, &reply, &error) == STOKER_OK;
        for (stoker_event event = {0}; ok && event.type != STOKER_EVENT_END; fflush(stdout)) {
            ok = stoker_reply_next(reply, -1, &event, &error) == STOKER_OK;
            if (ok && event.type == STOKER_EVENT_TEXT) {
                fwrite(event.text.data, 1, event.text.size, stdout);
                fwrite(event.text.data, 1, event.text.size, kept);
            }
        }
        putchar('\n');
        stoker_reply_free(reply);
        ok = kept && fclose(kept) == 0 && ok;
        messages[request.message_count++] = (stoker_message){"assistant", {text, size}};
    }
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    for (size_t i = 1; i < request.message_count; i += 2)
        free((char *)messages[i].content.data);
    free(messages);
    stoker_model_free(model);
    return !ok;
}
