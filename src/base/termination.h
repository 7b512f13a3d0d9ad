/* Stopping in good order on SIGTERM or SIGINT. */
#pragma once

/* From now on the first such signal only ends termination_wait, and a second ends the process. */
void termination_watch(void);
void termination_wait(void);
