/* Borrowing OpenMP's threads, in a process that has them, as it does with torch.
 *
 * They spin after each of torch's operations, so threads of our own would have to wait for a core.
 * But they do not survive a fork, and a child that waits for them hangs. So they are never used in
 * a forked process, and once they have been used they are ended before each fork. */
#ifndef RBSTORAGE_OPENMP_H
#define RBSTORAGE_OPENMP_H

#include <stdbool.h>

bool has_openmp(void);
/* Run `function` on every thread of the team, if `has_openmp`. Asking for fewer would end the
 * others, which torch's next operation would then have to start again. */
void run_on_openmp(void (*function)(void *), void *argument);

#endif
