/* The calls to the operating system that a commit makes, and writing to mapped files safely. */
#ifndef RBSTORAGE_OS_H
#define RBSTORAGE_OS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int64_t size, links;
} FileStatus;

/* Each returns minus the error number if it fails. Tests replace them, to fail the Nth call. */
typedef struct {
    /* As pwrite. */
    int64_t (*write)(int fd, const void *bytes, size_t size, int64_t offset);
    int (*status)(int fd, FileStatus *status);
    /* Have a network file system send what was written, and report its errors. */
    int (*flush)(int fd);
    /* As madvise with MADV_POPULATE_WRITE. */
    int (*populate)(void *page, size_t size);
} SystemCalls;

extern SystemCalls rbstorage_system_calls __attribute__((visibility("default")));

/* In the place of an error number: the file system took no byte, and gave no reason. */
enum { SHORT_WRITE = -1 };

/* Returns 0 once all is written, or else the error number. */
int write_all(int fd, const void *bytes, size_t size, int64_t offset);

/* Make a part of a mapped file writable now, while a full disk is not yet SIGBUS. */
bool can_write(uint8_t *start, size_t size);

/* A memcpy in which no instruction stores to two pages. On a full btrfs, making one page writable
 * protects the others again, so such an instruction would fault on each in turn for ever. */
void copy_by_page(uint8_t *to, const uint8_t *from, size_t size);

size_t page_bytes(void);

/* The clocks of Python's time.monotonic and time.time. */
double monotonic_seconds(void);
double wall_seconds(void);

#endif
