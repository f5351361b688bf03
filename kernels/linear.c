// A linear layer and its adapter in one pass: y = x weightᵀ + bias + (x downᵀ) upᵀ.

#include "vectors.h"

enum { OUTPUTS = 96 };  // computed at once, so that their sums stay in the nearest cache

typedef struct {
    Pool pool;
    real *y;             // (tokens, outputs). Without a weight, the adapter's part is added to it.
    real *middle;        // (tokens, rank), or none: receives x downᵀ
    const real *x;       // (tokens, inputs)
    const real *weight;  // (outputs, inputs), or none
    const real *bias;    // (outputs), or none
    const real *down;    // (rank, inputs)
    const real *up;      // (outputs, rank)
    long tokens, inputs, outputs, rank;
} Linear;

// Where there are few panels, the threads share out each one's outputs.
static long shares(const Linear *p) {
    return MIN(PIECES(p->pool.threads, PIECES(p->tokens, LANES)), PIECES(p->outputs, OUTPUTS));
}

static Rows tokens_from(const Linear *p, long first, long width) {
    Rows rows = {MIN(LANES, p->tokens - first)};
    for (long i = 0; i < rows.count; i++) rows.at[i] = (first + i) * width;
    return rows;
}

INLINE Left matrix(const real *first, long rows, long width) {
    return (Left){first, rows, width / PER, width / PER, 1};
}

static void linear_task(const void *arguments, long number, Line *scratch) {
    const Linear *p = arguments;
    long first = number / shares(p) * LANES, share = number % shares(p);
    Rows in = tokens_from(p, first, p->inputs), out = tokens_from(p, first, p->outputs);
    Line *x = take(&scratch, p->inputs / PER), *middle = take(&scratch, p->rank);
    Sums *sums = take(&scratch, OUTPUTS + p->rank);

    to_panel(x, p->x, &in, p->inputs);
    multiply(sums, matrix(p->down, p->rank, p->inputs), x, 0, in.count);
    round_sums(middle, sums, p->rank);
    if (p->middle && !share) {
        Rows rows = tokens_from(p, first, p->rank);
        from_panel(p->middle, sums, &rows, p->rank, 0, 0);
    }

    long each = PIECES(p->outputs, shares(p) * W) * W, stop = MIN((share + 1) * each, p->outputs);
    for (long n = share * each; n < stop; n += OUTPUTS) {
        long count = MIN(OUTPUTS, stop - n);
        multiply(sums, matrix(p->up + n * p->rank, count, p->rank), middle, 0, in.count);
        if (p->weight) {
            multiply(sums, matrix(p->weight + n * p->inputs, count, p->inputs), x, 1, in.count);
            from_panel(p->y + n, sums, &out, count, p->bias ? p->bias + n : 0, 1);
        } else {
            from_panel(p->y + n, sums, &out, count, p->y + n, 0);
        }
    }
}

int linear(const Linear *p) {
    long lines = room(p->inputs / PER) + room(p->rank) + room(OUTPUTS + p->rank);
    return run(p->pool, linear_task, p, PIECES(p->tokens, LANES) * shares(p), lines);
}
