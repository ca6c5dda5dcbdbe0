/* Memory that grows as needed, and is used again by the next write. */
#ifndef RBSTORAGE_BUFFER_H
#define RBSTORAGE_BUFFER_H

#include <stdbool.h>
#include <stdlib.h>

typedef struct {
    void *data;
    size_t capacity;
} Buffer;

/* Make room for `size` bytes, and keep those that it has. False if there is no memory. */
static inline bool reserve(Buffer *buffer, size_t size) {
    if (size < buffer->capacity)
        return true;
    size_t capacity = size + size / 4 + 64;
    void *data = realloc(buffer->data, capacity);
    if (data)
        *buffer = (Buffer){data, capacity};
    return data;
}

/* Take its size from `bytes_left`, or else free it. */
static inline void keep_within(Buffer *buffer, size_t *bytes_left) {
    if (buffer->capacity > *bytes_left) {
        free(buffer->data);
        *buffer = (Buffer){0};
    }
    *bytes_left -= buffer->capacity;
}

#endif
