#define _GNU_SOURCE
#include "openmp.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

/* `omp_pause_soft` of the OpenMP standard, and `PF_FORKNOEXEC` of Linux. */
enum { PAUSE_SOFTLY = 1, FORKED_WITHOUT_EXEC = 0x40 };

typedef union {
    void *address;
    void (*run)(void (*function)(void *), void *argument, unsigned threads, unsigned flags);
    int (*pause)(int kind);
} Symbol;

static _Atomic(void *) run_address, pause_address;
static bool may_be_forked;

static void before_fork(void) {
    if (atomic_load(&run_address))
        (Symbol){atomic_load(&pause_address)}.pause(PAUSE_SOFTLY);
}

static void after_fork_in_child(void) { may_be_forked = true, atomic_store(&run_address, NULL); }

/* The kernel may be loaded only after the fork. The flags are the seventh field after the name. */
static bool is_known_not_forked(void) {
    char text[512] = "";
    unsigned flags;
    FILE *file = fopen("/proc/self/stat", "re");
    if (!file)
        return false;
    const char *name_end = fread(text, 1, sizeof text - 1, file) ? strrchr(text, ')') : NULL;
    fclose(file);
    return name_end && sscanf(name_end, ") %*s %*s %*s %*s %*s %*s %u", &flags) == 1 && flags &&
           !(flags & FORKED_WITHOUT_EXEC);
}

__attribute__((constructor)) static void watch_forks(void) {
    may_be_forked = !is_known_not_forked();
    pthread_atfork(before_fork, NULL, after_fork_in_child);
}

bool has_openmp(void) {
    if (may_be_forked || atomic_load(&run_address))
        return !may_be_forked;
    void *pause = dlsym(RTLD_DEFAULT, "omp_pause_resource_all");
    void *run = pause ? dlsym(RTLD_DEFAULT, "GOMP_parallel") : NULL;
    atomic_store(&pause_address, pause);
    atomic_store(&run_address, run);
    return run;
}

void run_on_openmp(void (*function)(void *), void *argument) {
    (Symbol){atomic_load(&run_address)}.run(function, argument, 0, 0);
}
