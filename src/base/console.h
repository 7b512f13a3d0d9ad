/* The terminal and the interrupt key, for the program. The library leaves both alone. */
#pragma once

#include "base/common.h"

#include <stdio.h>

bool console_is_terminal(FILE *stream);
/* Says whether standard input has more that was typed or pasted already. */
bool console_input_pending(void);

/* From now on Ctrl-C does not end the process. It breaks off a blocking read, and is noted. */
void console_catch_interrupts(void);
/* Says whether Ctrl-C was pressed since the last call. */
bool console_take_interrupt(void);
