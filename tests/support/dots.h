/* VDPBF16PS as Intel's manual defines it, so that native/dots.h can run on any x86-64 processor. */
#define ADD_DOTS(sum, left, right)                                                                                   \
    do {                                                                                                             \
        const words ours = (left), theirs = (right);                                                                 \
        sum += (VECTOR)(ours & 0xffff0000u) * (VECTOR)(theirs & 0xffff0000u);                                        \
        sum += (VECTOR)(ours << 16) * (VECTOR)(theirs << 16);                                                        \
    } while (0)
