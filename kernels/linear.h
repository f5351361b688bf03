// A linear layer with its adapter, and the products of its backward pass.

#include "vectors.h"

enum {
    OUTPUTS = 96,  // computed at once, so that their sums stay in the nearest cache
    SHARE = 1536,  // the most outputs of a task, so that its weights stay cached for the next
    DEPTH = 512,   // words of a sum that `product` takes at once
    HEIGHT = 768,  // the most rows of its tasks
};

INLINE Left matrix(const real *first, long rows, long width) {
    return (Left){first, rows, width / PER, width / PER, 1};
}

typedef struct {
    const real *weight;  // (outputs, inputs)
    const real *bias;    // (outputs), or none
    const real *down;    // (rank, inputs)
    const real *up;      // (outputs, rank)
    long outputs, inputs, rank;
} Matrices;

// y = x weightᵀ + bias + (x downᵀ) upᵀ
typedef struct {
    Pool pool;
    real *y;        // (tokens, outputs)
    real *middle;   // (tokens, rank), or none: receives x downᵀ
    const real *x;  // (tokens, inputs)
    long tokens;
    Matrices m;
} Linear;

// A task takes one panel of tokens and a share of the outputs. Few panels need more shares.
static long share_size(const Linear *p) {
    long shares = PIECES(p->pool.threads, PIECES(p->tokens, LANES));
    return MIN(PIECES(p->m.outputs, shares * W) * W, SHARE);
}

static Rows tokens_from(const Linear *p, long first, long width) {
    Rows rows = {MIN(LANES, p->tokens - first)};
    for (long i = 0; i < rows.count; i++) rows.at[i] = (first + i) * width;
    return rows;
}

static void linear_task(const void *arguments, long number, Line *scratch) {
    const Linear *p = arguments;
    long panels = PIECES(p->tokens, LANES), first = number % panels * LANES;
    long start = number / panels * share_size(p), stop = MIN(start + share_size(p), p->m.outputs);
    Rows in = tokens_from(p, first, p->m.inputs), out = tokens_from(p, first, p->m.outputs);
    Line *x = take(&scratch, p->m.inputs / PER), *middle = take(&scratch, p->m.rank);
    Sums *sums = take(&scratch, OUTPUTS + p->m.rank);

    to_panel(x, p->x, &in, p->m.inputs);
    multiply(sums, matrix(p->m.down, p->m.rank, p->m.inputs), x, 0, in.count);
    round_sums(middle, sums, p->m.rank);
    if (p->middle && !start) {
        Rows rows = tokens_from(p, first, p->m.rank);
        from_panel(p->middle, sums, &rows, p->m.rank, 0);
    }
    for (long n = start; n < stop; n += OUTPUTS) {
        long count = MIN(OUTPUTS, stop - n);
        for (long i = 0; i < out.count; i++)
            for (long j = 0; j < count; j += 64 / sizeof(real))
                __builtin_prefetch(p->y + out.at[i] + n + j, 1, 2);
        multiply(sums, matrix(p->m.weight + n * p->m.inputs, count, p->m.inputs), x, 0, in.count);
        if (p->m.rank)
            multiply(sums, matrix(p->m.up + n * p->m.rank, count, p->m.rank), middle, 1, in.count);
        from_panel(p->y + n, sums, &out, count, p->m.bias ? p->m.bias + n : 0);
    }
}

int linear(const Linear *p) {
    long tasks = PIECES(p->tokens, LANES) * PIECES(p->m.outputs, share_size(p));
    long lines = room(p->m.inputs / PER) + room(p->m.rank) + room(OUTPUTS + p->m.rank);
    return run(p->pool, linear_task, p, tasks, lines);
}

typedef struct {
    const real *left;   // (rows, depth), with a column of zeros more if the depth is odd
    const real *right;  // (depth, columns)
    long depth;
    long spare;  // columns of the right side that are passed over
} Term;

// A place for a matrix in float32, which is scaled as it is written.
typedef struct {
    float *numbers;
    long row, column;  // how far apart the rows and the columns are
    float scale;
} Exact;

// y = left right, plus the same of a second term
typedef struct {
    Pool pool;
    long rows, columns;
    Term terms[2];
    real *y;  // (rows, columns), or none if it goes to `exact`
    Exact exact;
} Product;

// A task takes one panel of columns and a share of the rows. Few panels need more shares.
static long height(const Product *p) {
    long shares = PIECES(p->pool.threads, PIECES(p->columns, LANES));
    return MIN(PIECES(p->rows, shares * ROWS) * ROWS, HEIGHT);
}

static void product_task(const void *arguments, long number, Line *scratch) {
    const Product product = *(const Product *)arguments, *p = &product;
    long panels = PIECES(p->columns, LANES), column = number % panels * LANES;
    long first = number / panels * height(p), rows = MIN(height(p), p->rows - first);
    long width = MIN(LANES, p->columns - column);
    Line *panel = take(&scratch, DEPTH);
    Sums *sums = take(&scratch, HEIGHT);

    for (const Term *term = p->terms; term < p->terms + 2; term++)
        for (long k = 0; k < term->depth; k += DEPTH * PER) {
            long count = MIN(DEPTH * PER, term->depth - k), stride = term->depth + term->depth % 2;
            const real *right = term->right + k * (p->columns + term->spare) + column;
            copy_across(panel, 0, 1, right, 0, p->columns + term->spare, count, width);
            Left left = {term->left + first * stride + k, rows, PIECES(count, PER), stride / PER,
                         1};
            multiply(sums, left, panel, k || term > p->terms, width);
        }
    for (long i = 0, row = first; i < rows; i++, row++) {
        for (long n = 0; p->y && n < width; n += W)
            store(p->y + row * p->columns + column + n, sums[i][n / W], width - n);
        for (long n = 0; !p->y && n < width; n++)
            p->exact.numbers[row * p->exact.row + (column + n) * p->exact.column] =
                ((float *)sums[i])[n] * p->exact.scale;
    }
}

static int product(Product p) {
    long tasks = PIECES(p.columns, LANES) * PIECES(p.rows, height(&p));
    return run(p.pool, product_task, &p, tasks, room(DEPTH) + room(HEIGHT));
}

// The gradients of a `Linear`, whose `up` is the adapter's own times `scale`.
typedef struct {
    Pool pool;
    real *at_x;            // (tokens, inputs), or none
    const real *gradient;  // (tokens, outputs, and a zero more if those are odd)
    long tokens;
    Matrices m;
    // With an adapter:
    float *at_down, *at_up;
    const real *x, *middle;
    real *work;  // (2 * tokens + 1, rank)
    double scale;
} Backward;

// The unrounded leftᵀ right, which sums over the tokens. The left side has `rank` columns.
static Product over_tokens(const Backward *p, const real *left, const real *right, long columns) {
    long rank = p->m.rank, stride = p->tokens + p->tokens % 2;
    real *turned = p->work + p->tokens * rank;
    for (long r = 0; r < rank; r++) {
        turned[(r + 1) * stride - 1] = 0;
        for (long i = 0; i < p->tokens; i++) turned[r * stride + i] = left[i * rank + r];
    }
    return (Product){p->pool, rank, columns, {{turned, right, p->tokens, columns % 2}}};
}

int linear_backward(const Backward *p) {
    Matrices m = p->m;
    real *at_middle = p->work;
    Term by_up = {p->gradient, m.up, m.outputs}, by_down = {at_middle, m.down, m.rank};
    Term by_weight = {p->gradient, m.weight, m.outputs};
    if (m.rank && !product((Product){p->pool, p->tokens, m.rank, {by_up}, at_middle})) return 0;
    if (p->at_x && !product((Product){p->pool, p->tokens, m.inputs, {by_weight, by_down}, p->at_x}))
        return 0;
    if (!m.rank) return 1;

    Product at_down = over_tokens(p, at_middle, p->x, m.inputs);
    at_down.exact = (Exact){p->at_down, m.inputs, 1, 1};
    if (!product(at_down)) return 0;
    Product at_up = over_tokens(p, p->middle, p->gradient, m.outputs);
    at_up.exact = (Exact){p->at_up, 1, m.rank, p->scale};
    return product(at_up);
}
