// Work that takes each row by itself: RMS norm, rotary positions, the SiLU gate and softmax.

#include "vectors.h"

enum { TASK_SIZE = 16384 };  // in numbers, enough to repay waking a thread

typedef struct {
    Pool pool;
    real *result;
    long rows, width;
} Output;

static long rows_of_task(const Output *out) { return PIECES(TASK_SIZE, out->width); }

// Defines `int name(const Arguments *)`, which runs the block that follows on every row.
#define FOR_EACH_ROW(name, Arguments)                                                     \
    INLINE void name##_row(const Arguments *p, long row, long at, long width);            \
    static void name##_task(const void *arguments, long number, Line *scratch) {          \
        const Arguments p = *(const Arguments *)arguments;                                \
        long each = rows_of_task(&p.out), width = p.out.width;                            \
        for (long row = number * each; row < MIN((number + 1) * each, p.out.rows); row++) \
            name##_row(&p, row, row * width, width);                                      \
    }                                                                                     \
    int name(const Arguments *p) {                                                        \
        long tasks = PIECES(p->out.rows, rows_of_task(&p->out));                          \
        return run(p->out.pool, name##_task, p, tasks, 0);                                \
    }                                                                                     \
    INLINE void name##_row(const Arguments *p, long row, long at, long width)

#define ALONG(width) for (long i = 0, left = (width); left > 0; i += W, left -= W)

typedef struct {
    Output out;
    const real *first, *second;
} Sum;

FOR_EACH_ROW(add, Sum) {
    ALONG (width)
        store(p->out.result + at + i,
              load(p->first + at + i, left) + load(p->second + at + i, left), left);
}

typedef struct {
    Output out;
    const real *x, *weight;
    const real *gradient;  // if given, the result is the gradient at x
    double epsilon;
} Norm;

FOR_EACH_ROW(norm, Norm) {
    vec squares = 0, products = 0;
    ALONG (width) {
        vec x = load(p->x + at + i, left);
        squares += x * x;
        if (p->gradient)
            products += x * load(p->weight + i, left) * load(p->gradient + at + i, left);
    }
    float scale = 1 / sqrtf(total(squares) / width + (float)p->epsilon);
    float pull = total(products) / width * scale * scale;
    ALONG (width) {
        vec x = load(p->x + at + i, left), weight = load(p->weight + i, left);
        vec y = p->gradient ? weight * load(p->gradient + at + i, left) - x * pull : weight * x;
        store(p->out.result + at + i, y * scale, left);
    }
}

typedef struct {
    Output out;  // a row is one head of one token
    const real *x;
    const real *cos, *sin;  // (tokens, width), whose two halves are the same
    long heads, direction;
} Rotation;

FOR_EACH_ROW(rotate, Rotation) {
    long half = width / 2, angles = row / p->heads * width;
    ALONG (half) {
        vec cos = load(p->cos + angles + i, left);
        vec sin = load(p->sin + angles + i, left) * (float)p->direction;
        vec a = load(p->x + at + i, left), b = load(p->x + at + half + i, left);
        store(p->out.result + at + i, a * cos - b * sin, left);
        store(p->out.result + at + half + i, b * cos + a * sin, left);
    }
}

typedef struct {
    Output out;  // its result is silu(gate) * up or, given a gradient, the gradient at up
    real *at_gate;
    const real *gate, *up, *gradient;
} Gate;

FOR_EACH_ROW(gate, Gate) {
    ALONG (width) {
        vec gate = load(p->gate + at + i, left), up = load(p->up + at + i, left);
        vec open = 1.0f / (1.0f + power_of_two(-higher(gate * (float)M_LOG2E, -100.0f)));
        vec factor = p->gradient ? load(p->gradient + at + i, left) : up;
        store(p->out.result + at + i, gate * open * factor, left);
        if (p->gradient)
            store(p->at_gate + at + i, factor * up * open * (1.0f + gate * (1.0f - open)), left);
    }
}

typedef struct {
    Output out;       // the result, if there is one, is each row's softmax times its factor
    float *log_sums;  // (rows): the log-sum-exp, which is written if there is no result
    const real *logits;
    const float *factors;
    double scale;  // of the logits
} Softmax;

INLINE vec load_or_least(const real *from, long count) {
    reals x = narrow(-INFINITY);
    COPY(&x, from, count, real);
    return widen(x);
}

FOR_EACH_ROW(softmax, Softmax) {
    const real *logits = p->logits + at;
    float scale = p->scale * M_LOG2E;
    if (p->out.result) {
        float top = p->log_sums[row] * M_LOG2E, factor = p->factors[row];
        ALONG (width)
            store(p->out.result + at + i,
                  power_of_two(load(logits + i, left) * scale - top) * factor, left);
        return;
    }
    vec tops = -INFINITY, sums = 0;
    ALONG (width) tops = higher(load_or_least(logits + i, left), tops);
    float top = __builtin_reduce_max(tops);
    ALONG (width) sums += power_of_two((load_or_least(logits + i, left) - top) * scale);
    p->log_sums[row] = top * p->scale + logf(total(sums));
}
