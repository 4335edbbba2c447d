/* Runs a grid, with a fiber for each thread of a block.
 *
 * A warp runs as far as it can before the next one starts, and a thread as far as it can within its warp. With all in
 * the reverse order too, a missing barrier changes a result. */

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>

#include "double.h"

constexpr size_t PAGE = 1 << 16, GUARD = 16 * PAGE, STACK = 1 << 17;
constexpr unsigned WARP = 32, MOST_THREADS = 1024;

guarded::guarded(size_t size, size_t alignment) : size(size) {
    const size_t inside = (size + PAGE - 1) / PAGE * PAGE;
    mapping = (char *)mmap(nullptr, mapped = inside + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(mapping + GUARD, inside, PROT_READ | PROT_WRITE);
    start = mapping + GUARD + (inside - size) / alignment * alignment;
    memset(mapping + GUARD, 0xff, inside);
}

guarded::~guarded() { munmap(mapping, mapped); }

void guarded::fill() { memset(start, 0xff, size); }

bool guarded::is_intact() const {
    const auto is_untouched = [](char each) { return each == (char)0xff; };
    return std::all_of(std::max(mapping + GUARD, start - 256), start, is_untouched) &&
           std::all_of(start + size, mapping + mapped - GUARD, is_untouched);
}

extern "C" {
struct emulated_index { unsigned x; } threadIdx, blockIdx;
char *emulated_shared;
}

namespace {

enum standing { READY, IN_WARP, AT_BARRIER, DONE };

struct fiber {
    jmp_buf place;
    standing stands;
    bool exists;
    unsigned long long offered, taken;
    unsigned distance;
} fibers[MOST_THREADS];

jmp_buf scheduler;
sigjmp_buf failure;
void (*entry)(const void *);
const void *parameter;

void pause(standing stands) {
    fiber &own = fibers[threadIdx.x];
    own.stands = stands;
    if (!_setjmp(own.place)) _longjmp(scheduler, 1);
}

void live() {
    for (;; pause(DONE)) entry(parameter);
}

void resume(unsigned thread) {
    static char *const stacks = (char *)mmap(nullptr, MOST_THREADS * STACK, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    if (fibers[thread].exists) _longjmp(fibers[thread].place, 1);
    static ucontext_t context;
    fibers[thread].exists = true;
    getcontext(&context);
    context.uc_stack = {stacks + thread * STACK, 0, STACK - thread % 64 * 320}; /* spread over the cache's sets */
    makecontext(&context, live, 0);
    setcontext(&context);
}

void on_signal(int number) {
    siglongjmp(failure, number == SIGSEGV ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_ERROR_MISALIGNED_ADDRESS);
}

}

extern "C" void emulated_refusal(const char *reason) {
    fprintf(stderr, "Block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, reason);
    siglongjmp(failure, CUDA_ERROR_LAUNCH_FAILED);
}

extern "C" int emulated_barrier(int predicate) {
    fiber &own = fibers[threadIdx.x];
    own.offered = predicate != 0;
    pause(AT_BARRIER);
    return own.taken;
}

extern "C" unsigned long long emulated_exchange(unsigned mask, unsigned long long value, int distance) {
    fiber &own = fibers[threadIdx.x];
    if (~mask || distance < 0 || distance >= (int)WARP) emulated_refusal("a shuffle is not over a whole warp");
    own.offered = value, own.distance = distance;
    pause(IN_WARP);
    return own.taken;
}

static unsigned in_order(unsigned number, unsigned count) { return emulated.is_reversed ? count - 1 - number : number; }

static standing common_standing(unsigned first, unsigned count) {
    for (unsigned thread = first; thread < first + count; thread++)
        if (fibers[thread].stands != fibers[first].stands) emulated_refusal("some threads wait for others that never come");
    return fibers[first].stands;
}

static void run_warp(unsigned first) {
    for (;;) {
        for (unsigned lane = 0; lane < WARP; lane++) resume(first + in_order(lane, WARP));
        if (common_standing(first, WARP) != IN_WARP) return;
        for (unsigned thread = first; thread < first + WARP; thread++)
            fibers[thread].taken = fibers[thread ^ fibers[thread].distance].offered;
    }
}

static void run_block(unsigned threads) {
    for (;;) {
        for (unsigned warp = 0; warp < threads / WARP; warp++) run_warp(in_order(warp, threads / WARP) * WARP);
        if (common_standing(0, threads) == DONE) return;
        const bool are_all = std::all_of(fibers, fibers + threads, [](const fiber &each) { return each.offered; });
        for (unsigned thread = 0; thread < threads; thread++) fibers[thread].taken = are_all;
    }
}

CUresult run_grid(void (*kernel)(const void *), const void *given, unsigned blocks, unsigned threads, size_t shared) {
    guarded memory(shared, 128);
    struct sigaction ours = {}, for_addresses, for_traps;
    ours.sa_handler = on_signal;
    sigaction(SIGSEGV, &ours, &for_addresses);
    sigaction(SIGILL, &ours, &for_traps); /* the sanitizer's, for alignment, bounds and signed overflow */
    entry = kernel, parameter = given, emulated_shared = memory.start;
    const int status = sigsetjmp(failure, 1);
    for (unsigned block = 0; block < blocks && !status; block++) {
        blockIdx.x = in_order(block, blocks);
        memory.fill();
        run_block(threads);
    }
    for (unsigned thread = 0; thread < threads && status; thread++) fibers[thread].exists = false;
    sigaction(SIGSEGV, &for_addresses, nullptr);
    sigaction(SIGILL, &for_traps, nullptr);
    return status ? (CUresult)status : memory.is_intact() ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS;
}
