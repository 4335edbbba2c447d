/* Copies a strided operand into panels, included once per element type with TYPE and NAMED(name) defined. */

#ifndef PLAIN
typedef TYPE NAMED(four) __attribute__((vector_size(4 * sizeof(TYPE)), aligned(sizeof(TYPE)), may_alias));
#define FOUR NAMED(four)
#endif

/* out[k * width + i] = from[across[i] + along[k]], for four lines i and the four k that follow along[0]. */
INLINE void NAMED(transpose_four)(const TYPE *from, const i64 *across, TYPE *out, i64 width) {
#ifdef PLAIN
    for (int k = 0; k < 4; k++)
        for (int i = 0; i < 4; i++) out[k * width + i] = from[across[i] + k];
#else
    FOUR a = *(const FOUR *)(from + across[0]), b = *(const FOUR *)(from + across[1]);
    FOUR c = *(const FOUR *)(from + across[2]), d = *(const FOUR *)(from + across[3]);
    FOUR ab_low = SHUFFLE(a, b, 0, 4, 1, 5), ab_high = SHUFFLE(a, b, 2, 6, 3, 7);
    FOUR cd_low = SHUFFLE(c, d, 0, 4, 1, 5), cd_high = SHUFFLE(c, d, 2, 6, 3, 7);
    *(FOUR *)out = SHUFFLE(ab_low, cd_low, 0, 1, 4, 5);
    *(FOUR *)(out + width) = SHUFFLE(ab_low, cd_low, 2, 3, 6, 7);
    *(FOUR *)(out + 2 * width) = SHUFFLE(ab_high, cd_high, 0, 1, 4, 5);
    *(FOUR *)(out + 3 * width) = SHUFFLE(ab_high, cd_high, 2, 3, 6, 7);
#endif
}

/* Packs `lines` rows or columns into panels of `width`, and pads the last panel with zeros. */
INLINE void NAMED(pack_panels)(const TYPE *from, const i64 *across, i64 lines, const i64 *along, i64 depth,
                               const i64 width, TYPE *restrict packed) {
    i64 straight = 0; /* the leading panels whose lines are neighbours in memory */
    while (straight + width <= lines && is_run(across + straight, width)) straight += width;
    for (i64 k = 0; k < depth && straight; k++) {
        const TYPE *ahead = from + along[k + PREFETCH_DEPTH < depth ? k + PREFETCH_DEPTH : k];
        for (i64 line = 0; line < straight; line += width) {
            __builtin_prefetch(ahead + across[line]);
            __builtin_memcpy(packed + line * depth + k * width, from + along[k] + across[line], width * sizeof(TYPE));
        }
    }
    for (i64 line = straight; line < lines; line += width) {
        TYPE *panel = packed + line * depth;
        i64 count = lines - line < width ? lines - line : width, k = 0;
        if (count > 1 && is_run(across + line, count)) {
            __builtin_memset(panel, 0, depth * width * sizeof(TYPE));
            for (; k < depth; k++)
                __builtin_memcpy(panel + k * width, from + along[k] + across[line], count * sizeof(TYPE));
        } else if (count == width && width % 4 == 0)
            for (; k + 4 <= depth && is_run(along + k, 4); k += 4)
                for (i64 i = 0; i < width; i += 4) {
                    i64 next = line + width + i + k / 4 % 4; /* each line of the next panel, once per cache line */
                    __builtin_prefetch(from + along[k] + across[next < lines ? next : line], 0, 2);
                    NAMED(transpose_four)(from + along[k], across + line + i, panel + k * width + i, width);
                }
        for (; k < depth; k++)
            for (i64 i = 0; i < width; i++) panel[k * width + i] = i < count ? from[along[k] + across[line + i]] : 0;
    }
}

#undef FOUR
