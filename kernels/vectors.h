// Vectors, threads, and the one matrix product that all the kernels share.
//
// The kernels are built once for each kind of processor. They read and write `real`, which is
// bfloat16 where the processor multiplies it and float32 elsewhere, and they add up in float32.

#pragma once

#include <immintrin.h>
#include <math.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("clang loop unroll(full)")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define PIECES(count, size) (((count) + (size) - 1) / (size))

// W numbers fill a register. A product keeps ROWS rows of two registers each.
#ifdef __AVX512F__
enum { W = 16, ROWS = 8 };
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#else
enum { W = 8, ROWS = 6 };
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#endif
enum { LANES = 2 * W };

// A word has 32 bits, and holds PER reals that are neighbours in a sum.
typedef uint32_t word;
typedef float vec __attribute__((ext_vector_type(W)));
typedef word words __attribute__((ext_vector_type(W)));
typedef int32_t ints __attribute__((ext_vector_type(W)));

#define AS(type, value) __builtin_bit_cast(type, value)

// Copy `count` items, but no more than fill the vector. Lanes past the count are left alone.
#define COPY(to, from, count, item)                    \
    ((count) >= W ? memcpy(to, from, W * sizeof(item)) \
                  : memcpy(to, from, ((count) > 0 ? (count) : 0) * sizeof(item)))

#ifdef __AVX512BF16__
typedef uint16_t real;
typedef real reals __attribute__((ext_vector_type(W)));
enum { PER = 2, DEGREE = 4 };
INLINE reals narrow(vec x) { return AS(reals, _mm512_cvtneps_pbh(x)); }
INLINE vec widen(reals x) { return AS(vec, __builtin_convertvector(x, words) << 16); }
INLINE words join(reals first, reals second) {
    return AS(words, __builtin_shufflevector(first, second, ZIP_LOW, ZIP_HIGH));
}
INLINE vec dot(vec sum, words a, words b) {
    return _mm512_dpbf16_ps(sum, AS(__m512bh, a), AS(__m512bh, b));
}
#else
typedef float real;
typedef vec reals;
enum { PER = 1, DEGREE = 6 };
INLINE reals narrow(vec x) { return x; }
INLINE vec widen(reals x) { return x; }
INLINE words join(reals first, reals second) { return AS(words, first); }
INLINE vec dot(vec sum, words a, words b) { return sum + AS(vec, a) * AS(vec, b); }
#endif

INLINE reals fetch(const real *from, long count) {
    reals x = 0;
    COPY(&x, from, count, real);
    return x;
}

INLINE vec load(const real *from, long count) { return widen(fetch(from, count)); }

INLINE void store(real *to, vec x, long count) {
    reals rounded = narrow(x);
    COPY(to, &rounded, count, real);
}

INLINE float total(vec x) {
    float sum = 0;
    UNROLLED for (int i = 0; i < W; i++) sum += x[i];
    return sum;
}

// 2^x for x below 128, to the precision of a real. It is 0 below 2^-86, as denormal numbers are
// slow.
INLINE vec power_of_two(vec x) {
    const float shift = 0x1.8p23f + 127;  // adding it leaves a float's exponent in the lowest bits
    const float l = M_LN2;
    const float terms[] = {1,
                           l,
                           l * l / 2,
                           l * l * l / 6,
                           l * l * l * l / 24,
                           l * l * l * l * l / 120,
                           l * l * l * l * l * l / 720};
    vec shifted = x + shift, rest = x - (shifted - shift), series = terms[DEGREE];
    UNROLLED for (int i = DEGREE - 1; i >= 0; i--) series = series * rest + terms[i];
    return x < -86.0f ? 0.0f : series * AS(vec, AS(words, shifted) << 23);
}

INLINE vec higher(vec a, vec b) { return a > b ? a : b; }

INLINE void transpose(words x[W]) {
    UNROLLED for (int round = 1; round < W; round *= 2) {
        words zipped[W];
        UNROLLED for (int i = 0; i < W / 2; i++) {
            zipped[2 * i] = __builtin_shufflevector(x[i], x[i + W / 2], ZIP_LOW);
            zipped[2 * i + 1] = __builtin_shufflevector(x[i], x[i + W / 2], ZIP_HIGH);
        }
        UNROLLED for (int i = 0; i < W; i++) x[i] = zipped[i];
    }
}

// A panel has a lane for each of up to LANES rows of a matrix, such as tokens, and a `Line` for
// each word of those rows. The products of a panel come in the same form, as `Sums`.
typedef words Line[2];
typedef vec Sums[2];

// Some rows of a matrix. Row i begins `at[i]` reals into it.
typedef struct {
    long count;
    long at[LANES];
} Rows;

// Make a panel of the rows' first `width` reals. It has room for whole blocks of W lines.
static inline void to_panel(Line *panel, const real *matrix, const Rows *rows, long width) {
    for (long half = 0; half < PIECES(rows->count, W); half++)
        for (long k = 0; k < width / PER; k += W) {
            words block[W];
            UNROLLED for (long i = 0; i < W; i++) {
                words x = 0;
                long at = rows->at[MIN(half * W + i, rows->count - 1)];
                COPY(&x, matrix + at + k * PER, width / PER - k, word);
                block[i] = x;
            }
            transpose(block);
            UNROLLED for (long i = 0; i < W; i++) panel[k + i][half] = block[i];
        }
}

// Write `width` sums to each of the rows, with the bias if there is one.
static inline void from_panel(real *matrix, Sums *sums, const Rows *rows, long width,
                              const real *bias) {
    for (long half = 0; half < PIECES(rows->count, W); half++)
        for (long n = 0; n < width; n += W) {
            words block[W];
            UNROLLED for (long i = 0; i < W; i++) block[i] = AS(words, sums[n + i][half]);
            transpose(block);
            vec added = bias ? load(bias + n, width - n) : 0;
            for (long i = 0; i < MIN(W, rows->count - half * W); i++)
                store(matrix + rows->at[half * W + i] + n, AS(vec, block[i]) + added, width - n);
        }
}

// Make panels for a product that sums over rows: `count` of them, `stride` apart, and chosen by
// `index` if there is one. Line k of the j-th panel is `to[j * column + k * line]`.
INLINE void copy_across(Line *to, long column, long line, const real *from, const long *index,
                        long stride, long count, long width) {
    for (long i = 0; i < count; i += PER) {
        long next = MIN(i + 1, count - 1);
        const real *one = from + (index ? index[i] : i) * stride;
        const real *two = from + (index ? index[next] : next) * stride;
        for (long row = 0; !index && row < PER; row++)
            __builtin_prefetch(one + (16 + row) * stride);
        for (long n = 0; n < width; n += W)
            to[n / LANES * column + i / PER * line][n / W % 2] =
                join(fetch(one + n, width - n), fetch(two + n, width - n));
    }
}

// Round sums to a panel, for the next product.
INLINE void round_sums(Line *panel, Sums *sums, long count) {
    for (long i = 0; i < count; i += PER)
        for (int half = 0; half < 2; half++)
            panel[i / PER][half] =
                join(narrow(sums[i][half]), narrow(i + 1 < count ? sums[i + 1][half] : 0));
}

// The left side of a product, which is read where it lies. Word k of row i is
// `words[i * row + k * step]`, or with an index `words[index[i] * row + k * step]`.
typedef struct {
    const void *words;
    long rows, depth, row, step;
    const long *index;
} Left;

// sums = left × panel, or += with `add`, for the first `halves` of the lanes. The sums have room
// for whole blocks of ROWS.
INLINE void multiply_halves(Sums *sums, Left left, Line *panel, int add, int halves) {
    for (long first = 0; first < left.rows; first += ROWS) {
        const word *rows[ROWS];
        vec held[ROWS][2];
        UNROLLED for (long i = 0; i < ROWS; i++) {
            long row = MIN(first + i, left.rows - 1);
            rows[i] = (const word *)left.words + (left.index ? left.index[row] : row) * left.row;
            UNROLLED for (int h = 0; h < halves; h++) held[i][h] = add ? sums[first + i][h] : 0;
        }
        _Pragma("clang loop unroll_count(2)") for (long k = 0; k < left.depth; k++) {
            // Rows that lie end to end, as weights do, are fetched a block ahead.
            if (left.step == 1 && !left.index) __builtin_prefetch(rows[0] + (left.row + k) * ROWS);
            UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int h = 0; h < halves; h++)
                held[i][h] = dot(held[i][h], rows[i][k * left.step], panel[k][h]);
        }
        UNROLLED for (int i = 0; i < ROWS; i++) UNROLLED for (int h = 0; h < halves; h++)
            sums[first + i][h] = held[i][h];
    }
}

INLINE void multiply(Sums *sums, Left left, Line *panel, int add, long lanes) {
    if (lanes > W) multiply_halves(sums, left, panel, add, 2);
    else multiply_halves(sums, left, panel, add, 1);
}

// Torch's own threads, through its `GOMP_parallel`. A second pool would fight it for the cores.
typedef struct {
    void (*parallel)(void (*work)(void *), void *shared, unsigned threads, unsigned flags);
    long threads;
} Pool;

typedef void Task(const void *arguments, long number, Line *scratch);

typedef struct {
    Task *task;
    const void *arguments;
    long count, lines;
    Line *scratch;
    atomic_long joined, begun;
} Team;

static void work(void *shared) {
    Team *team = shared;
    Line *scratch = team->scratch + team->joined++ * team->lines;
    for (long number; (number = team->begun++) < team->count;)
        team->task(team->arguments, number, scratch);
}

// Do `count` tasks, each with some lines of scratch. Returns 0 if there is no memory for those.
static int run(Pool pool, Task *task, const void *arguments, long count, long lines) {
    long threads = count > 1 ? pool.threads : 1;
    Team team = {task, arguments, count, lines};
    if (lines && !(team.scratch = aligned_alloc(sizeof(Line), threads * lines * sizeof(Line))))
        return 0;
    if (threads > 1) pool.parallel(work, &team, threads, 0);
    else work(&team);
    free(team.scratch);
    return 1;
}

// Room for `count` lines, and for the whole blocks in which they are read and written.
INLINE long room(long count) { return count + W; }

INLINE void *take(Line **scratch, long count) {
    *scratch += room(count);
    return *scratch - room(count);
}
