#include "engine/journal.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    RUN_TOKENS = 16,     /* text counts as read before if it repeats runs of this length */
    LEAST_MISS = 32,     /* fewer tokens than this are not worth a word */
    MISS_CANDIDATES = 4, /* earlier prompts to compare with */
    REPLY_LEAD = 8,      /* tokens of its prompt that are kept with a reply */
    LONGEST_REPLY = 8192,
    LISTED_TOKENS = 32768,
};

/* ---- Entries ---- */

void journal_entries_free(journal_entry *list) {
    while (list) {
        journal_entry *next = list->next;
        if (list->replaced) {
            journal_entry *earlier = list->replaced;
            list->replaced = earlier->next;
            earlier->next = list;
            list = earlier;
            continue;
        }
        free(list->record);
        free(list);
        list = next;
    }
}

void journal_free(journal *self) {
    journal_entries_free(self->entries);
    for (size_t i = 0; i < COUNT_OF(self->replies); i++)
        free(self->replies[i].tokens);
}

static void forget_oldest(journal *self) {
    journal_entry **link = &self->entries->next;
    size_t tokens = 0;
    for (int kept = 1; *link && kept < MAX_JOURNAL_ENTRIES; kept++, link = &(*link)->next)
        if ((tokens += (size_t)(*link)->record->count) > MAX_JOURNAL_TOKENS)
            break;
    journal_entries_free(*link);
    *link = NULL;
}

/* Returns it zeroed, at the front. */
static journal_entry *push_entry(journal *self, int count) {
    journal_entry *entry = malloc(sizeof *entry);
    conversation_record *record = calloc(1, record_size(count));
    if (!entry || !record) {
        free(entry);
        free(record);
        return NULL;
    }
    *entry = (journal_entry){.next = self->entries, .record = record, .id = ++self->last_id};
    return self->entries = entry;
}

int journal_entry_common(const journal_entry *entry, const char *scope, const int32_t *tokens,
                         int count) {
    const conversation_record *record = entry->record;
    return strcmp(record->scope, scope) == 0
               ? common_prefix(record->tokens, tokens, MIN(record->count, count))
               : 0;
}

int journal_common(const journal *self, const char *scope, const int32_t *tokens, int count) {
    int most = 0;
    for (const journal_entry *entry = self->entries; entry; entry = entry->next) {
        const int common = journal_entry_common(entry, scope, tokens, count);
        most = MAX(most, common);
    }
    return most;
}

static void set_stops(conversation_record *record, const sequence *place) {
    for (int last = 0; last < record->count;) {
        int next = record->count;
        for (const mark *each = place->marks; each < place->marks + place->mark_count; each++)
            if (each->position > last)
                next = MIN(next, each->position);
        last = record->stops[record->stop_count++] = next;
    }
    /* The last mark that a request brings lies at the end of its prompt. */
    for (const mark *each = place->marks; each < place->marks + place->mark_count; each++)
        if (each->shared)
            record->fork = each->position;
        else
            record->settled = MAX(record->settled, each->position);
    record->settled = record->settled ? MIN(record->settled, record->count) : record->count;
}

/* Only forms that were saved have files to remove. */
static void take_place_of(journal_entry *entry, journal_entry *earlier) {
    journal_entry *heirs = earlier->replaced;
    earlier->replaced = NULL;
    earlier->next = earlier->saved ? heirs : NULL;
    if (earlier->saved)
        heirs = earlier;
    else
        journal_entries_free(earlier);
    journal_entry **end = &entry->replaced;
    while (*end)
        end = &(*end)->next;
    *end = heirs;
}

void journal_add(journal *self, const sequence *place, const int32_t *tokens, bool guess) {
    const int count = place->position;
    journal_entry *entry = count > 0 ? push_entry(self, count) : NULL;
    if (!entry)
        return;
    conversation_record *record = entry->record;
    snprintf(record->scope, sizeof record->scope, "%s", place->scope);
    record->count = count;
    memcpy(record->tokens, tokens, (size_t)count * sizeof *tokens);
    sequence marked = *place;
    for (journal_entry **link = &entry->next; *link && !guess;) {
        journal_entry *earlier = *link;
        if (journal_entry_common(earlier, place->scope, tokens, count) >=
            earlier->record->settled) {
            *link = earlier->next;
            if (earlier->record->fork)
                sequence_mark(&marked, earlier->record->fork, true);
            take_place_of(entry, earlier);
        } else {
            link = &earlier->next;
        }
    }
    set_stops(record, &marked);
    forget_oldest(self);
}

bool journal_import(journal *self, slice bytes) {
    conversation_record head;
    if (bytes.size < sizeof head)
        return false;
    memcpy(&head, bytes.data, sizeof head);
    if (head.count < 1 || record_size(head.count) != bytes.size || head.settled < 1 ||
        head.scope[sizeof head.scope - 1] || head.stop_count < 1 || head.stop_count > MAX_STOPS)
        return false;
    for (int i = 0; i < head.stop_count; i++)
        if (head.stops[i] <= (i ? head.stops[i - 1] : 0) || head.stops[i] > head.count)
            return false;
    journal_entry *entry = push_entry(self, head.count);
    if (entry) {
        memcpy(entry->record, bytes.data, bytes.size);
        entry->saved = true;
        forget_oldest(self);
    }
    return true;
}

/* ---- Misses ---- */

static uint32_t hash_run(const int32_t *tokens) {
    uint32_t hash = 0;
    for (int i = 0; i < RUN_TOKENS; i++)
        hash = (hash + (uint32_t)tokens[i]) * 0x9e3779b1U;
    return hash >> 8;
}

/* The tokens of `later` that repeat a stretch of `earlier`, wherever that has moved to. */
static int count_repeated(const int32_t *earlier, int earlier_count, const int32_t *later,
                          int later_count) {
    const uint32_t buckets = (uint32_t)earlier_count + 1;
    int32_t *run_ends = calloc(buckets, sizeof *run_ends);
    if (!run_ends)
        return 0;
    for (int end = earlier_count / RUN_TOKENS * RUN_TOKENS; end > 0; end -= RUN_TOKENS)
        run_ends[hash_run(earlier + end - RUN_TOKENS) % buckets] = end;
    int repeated = 0;
    for (int at = 0, counted = 0; at + RUN_TOKENS <= later_count; at++) {
        int from = run_ends[hash_run(later + at) % buckets] - RUN_TOKENS;
        const int length = from < 0 ? 0
                                    : common_prefix(earlier + from, later + at,
                                                    MIN(earlier_count - from, later_count - at));
        if (length < RUN_TOKENS)
            continue;
        int start = at;
        for (; start > counted && from > 0 && earlier[from - 1] == later[start - 1]; from--)
            start--;
        counted = at + length;
        repeated += counted - start;
        at = counted - 1;
    }
    free(run_ends);
    return MIN(repeated, earlier_count);
}

stoker_cache_miss journal_find_miss(const journal *self, const char *scope, const int32_t *tokens,
                                    int count, int cached) {
    const int most = MAX(journal_common(self, scope, tokens, count), cached);
    int repeated = 0, tried = 0;
    for (const journal_entry *entry = self->entries; entry && tried < MISS_CANDIDATES;
         entry = entry->next) {
        const conversation_record *record = entry->record;
        if (strcmp(record->scope, scope) != 0 ||
            journal_entry_common(entry, scope, tokens, count) + RUN_TOKENS <= most)
            continue;
        const int from = MIN(most, record->count);
        const int found = count_repeated(record->tokens + from, record->count - from, tokens + most,
                                         count - most);
        repeated = MAX(repeated, found);
        tried++;
    }
    if (repeated >= LEAST_MISS)
        return (stoker_cache_miss){STOKER_MISS_CHANGED, most, most - cached + repeated};
    if (most - cached >= LEAST_MISS)
        return (stoker_cache_miss){STOKER_MISS_EVICTED, cached, most - cached};
    return (stoker_cache_miss){0};
}

/* ---- Replies ---- */

void journal_add_reply(journal *self, const char *scope, const int32_t *tokens, int prompt_count,
                       int count) {
    const int first = MAX(MAX(prompt_count - REPLY_LEAD, count - LONGEST_REPLY), 0);
    const size_t size = (size_t)(count - first) * sizeof *tokens;
    int32_t *copy = count - prompt_count >= REPLY_LEAD ? malloc(size) : NULL;
    if (!copy)
        return;
    journal_reply *reply = &self->replies[self->reply_count++ % MAX_JOURNAL_REPLIES];
    free(reply->tokens);
    *reply = (journal_reply){.tokens = memcpy(copy, tokens + first, size), .count = count - first};
    snprintf(reply->scope.text, sizeof reply->scope.text, "%s", scope);
}

void journal_list_replies(const journal *self, const char *scope, token_run *text) {
    const journal_reply *chosen[MAX_JOURNAL_REPLIES];
    size_t count = 0, total = 0;
    for (size_t age = 1;
         age <= MIN(self->reply_count, MAX_JOURNAL_REPLIES) && total < LISTED_TOKENS; age++) {
        const journal_reply *reply =
            &self->replies[(self->reply_count - age) % MAX_JOURNAL_REPLIES];
        if (strcmp(reply->scope.text, scope) == 0) {
            chosen[count++] = reply;
            total += (size_t)reply->count + 1;
        }
    }
    if (!ARRAY_RESERVE(text, text->count + total))
        return;
    while (count-- > 0) {
        memcpy(text->items + text->count, chosen[count]->tokens,
               (size_t)chosen[count]->count * sizeof(int32_t));
        text->count += (size_t)chosen[count]->count;
        text->items[text->count++] = -1;
    }
}
