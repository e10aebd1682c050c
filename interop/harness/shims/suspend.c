/* Preloaded, it takes the nanoseconds in the file SLEPT_FILE off the monotonic clock and the wall clock. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const int64_t SECOND = 1000000000;
static const volatile int64_t *slept;

__attribute__((constructor)) static void map_the_file(void) {
    slept = mmap(NULL, sizeof *slept, PROT_READ, MAP_SHARED, open(getenv("SLEPT_FILE"), O_RDONLY), 0);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    if (!slept || (clock != CLOCK_MONOTONIC && clock != CLOCK_REALTIME)) {
        return syscall(SYS_clock_gettime, clock, time);
    }
    int64_t lost;
    /* The process may be stopped between the two reads. */
    do {
        lost = *slept;
        syscall(SYS_clock_gettime, clock, time);
    } while (lost != *slept);
    int64_t now = time->tv_sec * SECOND + time->tv_nsec - lost;
    *time = (struct timespec){now / SECOND, now % SECOND};
    return 0;
}
