/* What the doubles share. They are compiled against NVIDIA's own headers, which checks their signatures. */

#include <cuda.h>

#include <cstdio>
#include <functional>

/* double.py declares it again for ctypes. */
struct state {
    long version, cards, architecture, memory_bytes, is_reversed, has_no_algorithms;
    long fault, used_bytes, cards_used, captures, graph_launches, launches, matmuls, waits, overlapped_copies;
};
extern "C" state emulated;

#define REQUIRE(condition, status)                                              \
    if (!(condition)) return fprintf(stderr, "%s needs %s\n", __func__, #condition), status

/* Between two pages that cannot be touched, and as near the second as its alignment allows. It starts as NaN. */
struct guarded {
    guarded(size_t size, size_t alignment);
    ~guarded();
    void fill();
    bool is_intact() const;
    char *mapping, *start;
    size_t mapped, size;
};

typedef std::function<CUresult()> work;

CUresult run_grid(void (*entry)(const void *), const void *parameter, unsigned blocks, unsigned threads, size_t shared);
CUresult enqueue(CUstream stream, work what);
bool is_on_card(const void *start, size_t size);
bool has_context();
