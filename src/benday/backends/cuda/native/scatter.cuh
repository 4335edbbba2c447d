/* Sorting a scatter's indices, and updating each place in order. ../scatter.py has the same numbers.
 *
 * A key is `index * count + number`, so all are distinct, and those of one index sort in the order of their updates. */

constexpr int MERGED_RUNS = 32, UPDATES_AT_ONCE = 8;

/* Puts key `own` in its place among the sorted runs that are merged with its own: after all keys that are smaller. */
template <class Key> INLINE void merge_runs(i64 own, i64 run, i64 count, Key key_at, i64 *merged) {
    const i64 key = key_at(own), first = own - own % (run * MERGED_RUNS), end = least(first + run * MERGED_RUNS, count);
    i64 place = first;
    for (i64 start = first; start < end; start += run) {
        i64 low = start, high = least(start + run, end);
        while (low < high) {
            const i64 middle = (low + high) / 2;
            if (key_at(middle) < key) low = middle + 1;
            else high = middle;
        }
        place += low - start;
    }
    merged[place] = key;
}

/* If `slot` has the first key of its index, combines all that index's updates with its place. It loads several at once,
 * since one index, such as that of padding, often comes many times. */
template <class Load, class Update, class Combine, class Store>
INLINE void update_place(const i64 *keys, i64 slot, i64 count, Load load, Update update_at, Combine combine, Store store) {
    const i64 index = keys[slot] / count, lowest = index * count;
    if (slot && keys[slot - 1] >= lowest) return;
    auto held = load(index);
    for (bool has_more = true; has_more; slot += UPDATES_AT_ONCE) {
        i64 numbers[UPDATES_AT_ONCE];
        decltype(update_at(0)) updates[UPDATES_AT_ONCE];
        UNROLLED for (int i = 0; i < UPDATES_AT_ONCE; i++) numbers[i] = slot + i < count ? keys[slot + i] - lowest : count;
        UNROLLED for (int i = 0; i < UPDATES_AT_ONCE; i++)
            if (numbers[i] < count) updates[i] = update_at(numbers[i]);
        UNROLLED for (int i = 0; i < UPDATES_AT_ONCE; i++)
            if (numbers[i] < count) held = combine(held, updates[i]);
        has_more = numbers[UPDATES_AT_ONCE - 1] < count;
    }
    store(index, held);
}
