#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include "os.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "loops/loops.h"

enum { POPULATE_WRITE = 23, FUTEX_WAKE_OP_PRIVATE = 5 | 128, FUTEX_ADD_ZERO = 1 << 28 };

static int64_t real_write(int fd, const void *bytes, size_t size, int64_t offset) {
    ssize_t written = pwrite(fd, bytes, size, offset);
    return written < 0 ? -errno : written;
}

static int real_status(int fd, FileStatus *status) {
    struct stat found;
    if (fstat(fd, &found))
        return -errno;
    *status = (FileStatus){found.st_size, (int64_t)found.st_nlink};
    return 0;
}

static int real_flush(int fd) {
    int copy = dup(fd);
    return copy < 0 || close(copy) ? -errno : 0;
}

static int real_populate(void *page, size_t size) {
    return madvise(page, size, POPULATE_WRITE) ? -errno : 0;
}

SystemCalls rbstorage_system_calls = {real_write, real_status, real_flush, real_populate};

int write_all(int fd, const void *bytes, size_t size, int64_t offset) {
    for (size_t done = 0; done < size;) {
        int64_t written = rbstorage_system_calls.write(fd, (const uint8_t *)bytes + done,
                                                       size - done, offset + (int64_t)done);
        if (written > 0)
            done += (size_t)written;
        else if (written != -EINTR)
            return written ? (int)-written : SHORT_WRITE;
    }
    return 0;
}

size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

/* For Linux before 5.14. The kernel adds 0 to a word of each page for us, atomically, and what
 * would be a signal in our own code is an error in its. */
static int touch_pages(uint8_t *page, const uint8_t *end) {
#ifdef SYS_futex
    for (size_t step = page_bytes(); page < end; page += step)
        if (syscall(SYS_futex, page, FUTEX_WAKE_OP_PRIVATE, 0, 0, page, FUTEX_ADD_ZERO) < 0)
            return -errno;
#endif
    (void)page, (void)end;
    return 0;
}

bool can_write(uint8_t *start, size_t size) {
    size_t skew = (uintptr_t)start % page_bytes();
    int result = -EINTR;
    while (result == -EINTR)
        result = rbstorage_system_calls.populate(start - skew, size + skew);
    if (result == -EINVAL)
        result = touch_pages(start - skew, start + size);
    return result != -EFAULT && result != -ENOMEM;
}

void copy_by_page(uint8_t *to, const uint8_t *from, size_t size) {
    enum { SMALLEST_PAGE_BYTES = 4096 };
    for (size_t done = 0, part; done < size; done += part) {
        part = SMALLEST_PAGE_BYTES - (uintptr_t)(to + done) % SMALLEST_PAGE_BYTES;
        part = at_most(part, size - done);
        memcpy(to + done, from + done, part);
    }
}

static double seconds_of(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

double monotonic_seconds(void) { return seconds_of(CLOCK_MONOTONIC); }

double wall_seconds(void) { return seconds_of(CLOCK_REALTIME); }
