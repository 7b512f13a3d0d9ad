/* A client's messages, put in an order that a template accepts. No text is lost on the way. */
#pragma once

#include "chat/dialect.h"

typedef enum turn_role { TURN_SYSTEM, TURN_USER, TURN_ASSISTANT, TURN_TOOL } turn_role;

typedef struct turn {
    turn_role role;
    buffer content, reasoning;
    ARRAY(stoker_tool_call) calls;
    const char *call_id, *name; /* of a result; either may be NULL */
    bool is_question;           /* a user wrote it, and not a tool or the system */
} turn;

typedef ARRAY(turn) turn_list;

/* `instructions` are added to the system text. With `alternate`, users and assistants take strict
 * turns, and a user begins. Free the list even if this fails. */
stoker_status turns_arrange(const dialect *form, const stoker_message *messages, size_t count,
                            slice instructions, bool alternate, turn_list *turns,
                            stoker_error *error);
void turns_free(turn_list *turns);

/* An assistant's message, with reasoning that the client left in its text moved out. Sets
 * `*unclosed` if that block has no end. */
stoker_message separate_reasoning(const reasoning_syntax *syntax, stoker_message message,
                                  bool *unclosed);
