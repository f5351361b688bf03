// A linear layer with its adapter, and the products of its backward pass.

#include "vectors.h"

enum {
    OUTPUTS = 96,  // computed at once, so that their sums stay in the nearest cache
    SHARE = 1536,  // the most outputs of a task, so that its weights stay cached for the next
    DEPTH = 512,   // words of a sum that `product` takes at once
    HEIGHT = 512,  // the most rows of its tasks
};

INLINE Left matrix(const real *first, long rows, long width) {
    return (Left){first, rows, width / PER, width / PER, 1};
}

// y = x weightᵀ + bias + (x downᵀ) upᵀ
typedef struct {
    Pool pool;
    real *y;             // (tokens, outputs)
    real *middle;        // (tokens, rank), or none: receives x downᵀ
    const real *x;       // (tokens, inputs)
    const real *weight;  // (outputs, inputs)
    const real *bias;    // (outputs), or none
    const real *down;    // (rank, inputs)
    const real *up;      // (outputs, rank)
    long tokens, inputs, outputs, rank;
} Linear;

// A task takes one panel of tokens and a share of the outputs. Few panels need more shares.
static long share_size(const Linear *p) {
    long shares = PIECES(p->pool.threads, PIECES(p->tokens, LANES));
    return MIN(PIECES(p->outputs, shares * W) * W, SHARE);
}

static Rows tokens_from(const Linear *p, long first, long width) {
    Rows rows = {MIN(LANES, p->tokens - first)};
    for (long i = 0; i < rows.count; i++) rows.at[i] = (first + i) * width;
    return rows;
}

static void linear_task(const void *arguments, long number, Line *scratch) {
    const Linear *p = arguments;
    long panels = PIECES(p->tokens, LANES), first = number % panels * LANES;
    long start = number / panels * share_size(p), stop = MIN(start + share_size(p), p->outputs);
    Rows in = tokens_from(p, first, p->inputs), out = tokens_from(p, first, p->outputs);
    Line *x = take(&scratch, p->inputs / PER), *middle = take(&scratch, p->rank);
    Sums *sums = take(&scratch, OUTPUTS + p->rank);

    to_panel(x, p->x, &in, p->inputs);
    multiply(sums, matrix(p->down, p->rank, p->inputs), x, 0, in.count);
    round_sums(middle, sums, p->rank);
    if (p->middle && !start) {
        Rows rows = tokens_from(p, first, p->rank);
        from_panel(p->middle, sums, &rows, p->rank, 0);
    }
    for (long n = start; n < stop; n += OUTPUTS) {
        long count = MIN(OUTPUTS, stop - n);
        for (long i = 0; i < out.count; i++)
            for (long j = 0; j < count; j += 64 / sizeof(real))
                __builtin_prefetch(p->y + out.at[i] + n + j, 1, 2);
        multiply(sums, matrix(p->weight + n * p->inputs, count, p->inputs), x, 0, in.count);
        if (p->rank)
            multiply(sums, matrix(p->up + n * p->rank, count, p->rank), middle, 1, in.count);
        from_panel(p->y + n, sums, &out, count, p->bias ? p->bias + n : 0);
    }
}

int linear(const Linear *p) {
    long tasks = PIECES(p->tokens, LANES) * PIECES(p->outputs, share_size(p));
    long lines = room(p->inputs / PER) + room(p->rank) + room(OUTPUTS + p->rank);
    return run(p->pool, linear_task, p, tasks, lines);
}

// y = left right, plus the same of a second term
typedef struct {
    Pool pool;
    real *y;  // (rows, columns)
    long rows, columns;
    struct {
        const real *left;   // (rows, depth), with a column of zeros more if the depth is odd
        const real *right;  // (depth, columns)
        long depth;
    } terms[2];
} Product;

static void product_task(const void *arguments, long number, Line *scratch) {
    const Product *p = arguments;
    long panels = PIECES(p->columns, LANES), column = number % panels * LANES;
    long first = number / panels * HEIGHT, rows = MIN(HEIGHT, p->rows - first);
    long width = MIN(LANES, p->columns - column);
    Line *panel = take(&scratch, DEPTH);
    Sums *sums = take(&scratch, HEIGHT);

    for (int t = 0; t < 2; t++)
        for (long depth = p->terms[t].depth, k = 0; k < depth; k += DEPTH * PER) {
            long count = MIN(DEPTH * PER, depth - k), stride = depth + depth % 2;
            const real *right = p->terms[t].right + k * p->columns + column;
            copy_across(panel, 0, 1, right, 0, p->columns, count, width);
            Left left = {p->terms[t].left + first * stride + k, rows, PIECES(count, PER),
                         stride / PER, 1};
            multiply(sums, left, panel, t || k, width);
        }
    for (long i = 0; i < rows; i++)
        for (long n = 0; n < width; n += W)
            store(p->y + (first + i) * p->columns + column + n, sums[i][n / W], width - n);
}

int product(const Product *p) {
    long tasks = PIECES(p->columns, LANES) * PIECES(p->rows, HEIGHT);
    return run(p->pool, product_task, p, tasks, room(DEPTH) + room(HEIGHT));
}
