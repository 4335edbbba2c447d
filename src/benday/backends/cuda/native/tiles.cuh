/* Tiles in shared memory, and their products, which the threads of a block hold in registers between them. */

/* Each row is followed by 16 spare bytes, so that a column lies across the banks. ../tiles.py counts the same. */
template <class T, int ROWS, int COLUMNS> struct alignas(32) tile {
    static constexpr int STRIDE = COLUMNS + 16 / sizeof(T);
    T at[ROWS][STRIDE];
};

template <int RUN, class T> INLINE pack<T, RUN> run_from(const T *start) { return *(const pack<T, RUN> *)start; }

/* A tile on its way from global memory. Neighbouring threads read neighbouring runs of RUN elements. */
template <class Stored, int ROWS, int COLUMNS, int RUN> struct fetched {
    static constexpr int RUNS = COLUMNS / RUN, TURNS = (ROWS * RUNS + THREADS - 1) / THREADS;
    pack<Stored, RUN> held[TURNS];

    template <class Visit> static INLINE void each_run(Visit visit) {
        UNROLLED for (int turn = 0; turn < TURNS; turn++) {
            const int number = turn * THREADS + threadIdx.x;
            if (ROWS * RUNS % THREADS == 0 || number < ROWS * RUNS) visit(turn, number / RUNS, number % RUNS * RUN);
        }
    }

    /* What lies past `rows` and `columns` is zero. */
    template <class Read> INLINE void read(int rows, int columns, Read run_at) {
        each_run([&](int turn, int row, int column) {
            UNROLLED for (int i = 0; i < RUN; i++) held[turn].at[i] = convert<Stored>(0.0f);
            if (row < rows && column < columns) held[turn] = run_at(row, column);
        });
    }

    template <class T> INLINE void write(tile<T, ROWS, COLUMNS> &into) const {
        each_run([&](int turn, int row, int column) {
            pack<T, RUN> run;
            UNROLLED for (int i = 0; i < RUN; i++) run.at[i] = convert<T>(held[turn].at[i]);
            *(pack<T, RUN> *)&into.at[row][column] = run;
        });
    }
};

/* The threads stand in a square of this side, and each has the same share of every row and column of threads. */
constexpr int SIDE = 16;

/* One thread's rows or columns of a product. An operand's tile is ALONG if its rows run along the depth. */
template <int EXTENT, bool ALONG> struct share {
    static constexpr int COUNT = EXTENT / SIDE, RUN = ALONG ? 1 : least(COUNT, PACK);

    static INLINE int place(int lane, int i) { return (i / RUN * SIDE + lane) * RUN + i % RUN; }

    template <class T, int ROWS, int COLUMNS>
    static INLINE void read(const tile<T, ROWS, COLUMNS> &from, int lane, int depth, wide<T> (&into)[COUNT][PACK]) {
        UNROLLED for (int i = 0; i < COUNT; i += RUN) {
            if constexpr (ALONG) {
                const pack<T, PACK> run = *(const pack<T, PACK> *)&from.at[place(lane, i)][depth];
                UNROLLED for (int k = 0; k < PACK; k++) into[i][k] = widen(run.at[k]);
            } else {
                UNROLLED for (int k = 0; k < PACK; k++) {
                    const pack<T, RUN> run = *(const pack<T, RUN> *)&from.at[depth + k][place(lane, i)];
                    UNROLLED for (int j = 0; j < RUN; j++) into[i + j][k] = widen(run.at[j]);
                }
            }
        }
    }
};

template <class T> struct has_tensor_cores { static constexpr bool VALUE = false; };

/* ROWS by COLUMNS running sums of products of tiles. tensor_cores.cuh has the other kind. */
template <class T, int ROWS, int COLUMNS, bool LEFT_ALONG, bool RIGHT_ALONG, bool = has_tensor_cores<T>::VALUE>
struct sums {
    typedef share<ROWS, LEFT_ALONG> Rows;
    typedef share<COLUMNS, RIGHT_ALONG> Columns;
    wide<T> at[Rows::COUNT][Columns::COUNT] = {};

    template <int DEPTH, class Left, class Right> INLINE void add(const Left &left, const Right &right) {
        _Pragma("unroll 2") for (int depth = 0; depth < DEPTH; depth += PACK) {
            wide<T> of_left[Rows::COUNT][PACK], of_right[Columns::COUNT][PACK];
            Rows::read(left, threadIdx.x / SIDE, depth, of_left);
            Columns::read(right, threadIdx.x % SIDE, depth, of_right);
            UNROLLED for (int k = 0; k < PACK; k++)
                UNROLLED for (int i = 0; i < Rows::COUNT; i++)
                    UNROLLED for (int j = 0; j < Columns::COUNT; j++)
                        at[i][j] = multiply_add(of_left[i][k], of_right[j][k], at[i][j]);
        }
    }

    template <class Tile> INLINE void write(Tile &into) const {
        UNROLLED for (int i = 0; i < Rows::COUNT; i++)
            UNROLLED for (int j = 0; j < Columns::COUNT; j++)
                into.at[Rows::place(threadIdx.x / SIDE, i)][Columns::place(threadIdx.x % SIDE, j)] = at[i][j];
    }
};

/* Calls `use` for each run of RUN elements of a tile that begins below `rows` and `columns`. Neighbouring threads take
 * neighbouring runs. */
template <int ROWS, int COLUMNS, int RUN, class Use> INLINE void each_run(i64 rows, i64 columns, Use use) {
    constexpr int RUNS = COLUMNS / RUN;
    const int column = threadIdx.x % RUNS * RUN, end = (int)least<i64>(rows, ROWS);
    if (column >= columns) return;
    _Pragma("unroll 2") for (int row = threadIdx.x / RUNS; row < end; row += THREADS / RUNS) use(row, column);
}
