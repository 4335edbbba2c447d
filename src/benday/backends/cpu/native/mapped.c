/* Reading a mapped file that has been cut short raises SIGBUS. Such a page becomes zeros, so that the call can end and
 * Python can say which file has changed. base/mapped.py owns the table. */
#include "kernel.h"

#ifdef _WIN32 /* lets nobody shorten such a file */
EXPORTED void benday_watch_mapped(const void *ranges, i64 count) {}
#else
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

static const volatile struct mapped_range { i64 start, size; } *mapped_ranges;
static i64 mapped_count, page_bytes;
static struct sigaction earlier_action;

static void on_bus_error(int number, siginfo_t *info, void *context) {
    const i64 address = (i64)info->si_addr;
    for (i64 row = 0; row < mapped_count; row++)
        if (address >= mapped_ranges[row].start && address - mapped_ranges[row].start < mapped_ranges[row].size &&
            mmap((void *)(address & -page_bytes), page_bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
                 0) != MAP_FAILED)
            return;
    sigaction(SIGBUS, &earlier_action, 0); /* it is not ours */
    raise(SIGBUS);
}

void benday_watch_mapped(const void *ranges, i64 count) {
    if (mapped_ranges) return;
    mapped_ranges = ranges, mapped_count = count, page_bytes = sysconf(_SC_PAGESIZE);
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO}, &earlier_action);
}
#endif
