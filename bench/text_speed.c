/* Times the tokenizer, a template and a grammar: text_speed VOCABULARY.gguf TEMPLATE TEXT */
#include "base/thread.h"
#include "chat/grammar/grammar.h"
#include "text/jinja.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROUNDS = 20, MESSAGES = 101, TOOLS = 20 };

static stoker_error error;

static void check(stoker_status status) {
    if (status != STOKER_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
}

/* Prints the time of the first run of a statement, and the best. */
#define MEASURE(label, rounds, ...)                                                                \
    do {                                                                                           \
        double first = 0, best = INFINITY;                                                         \
        for (int round = 0; round < (rounds); round++) {                                           \
            const double start = clock_seconds();                                                  \
            __VA_ARGS__;                                                                           \
            best = fmin(best, clock_seconds() - start);                                            \
            first = round == 0 ? best : first;                                                     \
        }                                                                                          \
        printf("%-24s first %8.3f ms, best %8.3f ms\n", label, first * 1e3, best * 1e3);           \
    } while (0)

static const char schema[] =
    "{'type':'object','required':['path'],'properties':{'path':{'type':'string','description':"
    "'The file'},'lines':{'type':'array','description':'Which','items':{'type':'integer'}}}}";

/* The text, cut into a conversation with tools. */
static const json *make_variables(arena *memory, slice text) {
    buffer out = {0};
    json_format(&out, "{'add_generation_prompt':true,'bos_token':'','eos_token':'','tools':[");
    for (int i = 0; i < TOOLS; i++) {
        json_format(&out, "{'type':'function','function':{'name':'read','description':'Reads',");
        json_format(&out, "'parameters':");
        json_format(&out, schema);
        json_format(&out, i + 1 < TOOLS ? "}}," : "}}],'messages':[");
    }
    for (size_t i = 0; i < MESSAGES; i++) {
        json_format(&out, "{'role':%s,'content':%S", i % 2 ? "assistant" : "user",
                    slice_range(text, text.size * i / MESSAGES, text.size * (i + 1) / MESSAGES));
        json_format(&out, i + 1 < MESSAGES ? "}," : "}]}");
    }
    const json *variables;
    check(json_parse(memory, buffer_slice(&out), &variables, &error));
    buffer_free(&out);
    return variables;
}

static void measure_template(slice source, const json *variables) {
    jinja_template *compiled;
    MEASURE("compile the template", 1, check(jinja_compile(source, &compiled, &error)));
    jinja_output output = {0};
    MEASURE("render", ROUNDS, check(jinja_render(compiled, NULL, variables, 0, &output, &error));
            jinja_output_free(&output));
    jinja_free(compiled);
}

static void measure_grammar(const tokenizer *vocabulary, const json *parameters) {
    token_trie *trie;
    MEASURE("build the token trie", 1, check(token_trie_create(vocabulary, &trie, &error)));
    grammar_writer writer = {0};
    grammar *compiled;
    grammar_matcher *matcher;
    MEASURE("compile the schema", 1,
            check(grammar_write_schema(&writer, "root", parameters, NULL, &error));
            check(grammar_compile(buffer_slice(&writer.text), &compiled, &error));
            check(grammar_matcher_create(compiled, trie, &matcher, &error)));
    const int32_t size = tokenizer_get_info(vocabulary)->size;
    uint64_t *mask = calloc(DIV_UP(size, 64), sizeof(*mask));
    check(mask ? STOKER_OK : FAIL_MEMORY(&error));
    MEASURE("mask before a value", ROUNDS, grammar_mask(matcher, mask));
    grammar_accept_bytes(matcher, SLICE("{\"path\":\""));
    MEASURE("mask inside a string", ROUNDS, grammar_mask(matcher, mask));
    MEASURE("check 1000 tokens", ROUNDS,
            for (int i = 0; i < 1000; i++) grammar_allows(matcher, i * 97 % size));
    free(mask);
    grammar_matcher_free(matcher);
    grammar_free(compiled);
    grammar_writer_free(&writer);
    token_trie_free(trie);
}

int main(int count, char **arguments) {
    check(count == 4 ? STOKER_OK
                     : FAIL(&error, STOKER_INVALID, "usage: text_speed VOCABULARY TEMPLATE TEXT"));
    model_file *file;
    buffer source = {0}, text = {0};
    check(gguf_open(arguments[1], &file, &error));
    check(file_read(arguments[2], &source, &error));
    check(file_read(arguments[3], &text, &error));

    tokenizer *vocabulary;
    token_list tokens = {0};
    MEASURE("load the tokenizer", 1, check(tokenizer_create(file, &vocabulary, &error)));
    MEASURE("encode", ROUNDS, tokens.count = 0; check(tokenizer_encode(
        vocabulary, buffer_slice(&text), STOKER_PARSE_SPECIAL, NULL, 0, &tokens, &error)));
    printf("%zu bytes, %zu tokens\n", text.size, tokens.count);

    arena memory = {0};
    const json *variables = make_variables(&memory, buffer_slice(&text));
    measure_template(buffer_slice(&source), variables);
    const json *tool = json_get(json_at(json_get(variables, "tools"), 0), "function");
    measure_grammar(vocabulary, json_get(tool, "parameters"));

    arena_free(&memory);
    free(tokens.items);
    tokenizer_free(vocabulary);
    model_file_free(file);
    buffer_free(&source);
    buffer_free(&text);
    return 0;
}
