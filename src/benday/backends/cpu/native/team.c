/* Our own threads, which sleep between runs. */
#include <stdlib.h>

#include "sharing.h"
#include "system.h"

struct pool {
    struct team team;
    struct monitor monitor;
    _Atomic int sleepers;
    struct share shares[];
};

/* A helper stays awake for a moment after a run, since the next step usually follows at once. */
static thread_result help(void *own_share) {
    struct share *share = own_share;
    struct team *team = share->team;
    struct pool *pool = (struct pool *)team;
    for (;;) {
        for (i64 spins = 0; team->is_running || spins < team->patience; pause_briefly(team, spins++))
            if (take_tasks(team, share - team->shares)) spins = 0;
        enter(&pool->monitor);
        for (pool->sleepers++; !team->is_running;) sleep_in(&pool->monitor);
        pool->sleepers--;
        leave(&pool->monitor);
    }
    return 0;
}

static void wake(struct pool *pool, struct worker worker, i64 scratch_stride) {
    begin_run(&pool->team, worker, scratch_stride);
    if (pool->sleepers) enter(&pool->monitor), wake_all(&pool->monitor), leave(&pool->monitor);
}

/* It lasts as long as the process. If the system refuses a thread, the others take that one's share. */
EXPORTED struct pool *benday_pool(i64 size, i64 patience) {
    char *memory = calloc(1, _Alignof(struct pool) + sizeof(struct pool) + size * sizeof(struct share));
    if (!memory) return 0;
    struct pool *pool = (void *)(memory + -(uintptr_t)memory % _Alignof(struct pool));
    pool->team.size = size, pool->team.patience = patience, pool->team.shares = pool->shares;
    init_monitor(&pool->monitor);
    for (i64 thread = 1; thread < size; thread++) {
        pool->shares[thread].team = &pool->team;
        if (!start_thread(help, pool->shares + thread)) break;
    }
    return pool;
}
