// A decoder layer of Llama's kin, in the two halves on either side of its attention. A decoding
// step's kernels are so short that calling them one by one from Python would add half their time.

#include "linear.h"
#include "rows.h"

typedef struct {
    const real *weight;  // none if the layer has no such norm
    double epsilon;
} Scale;

typedef struct {
    Matrices query, key, value, output, gate, up, down;
    Scale before, after, of_query, of_key;
} Layer;

typedef struct {
    Pool pool;
    const Layer *layer;
    long tokens;
    const real *x;  // the layer's input
} Pass;

static int project(const Pass *p, real *y, const real *x, Matrices matrices) {
    return linear(&(Linear){p->pool, y, 0, x, p->tokens, matrices});
}

static void normalise(const Pass *p, real *y, const real *x, long rows, long width, Scale scale) {
    norm(&(Norm){{p->pool, y, rows, width}, x, scale.weight, 0, scale.epsilon});
}

typedef struct {
    Pass pass;
    real *query, *kv;  // (tokens, heads, size) and (tokens, 2, fewer heads, size)
    real *work;        // (tokens, inputs and the outputs of keys and values)
    const real *cos, *sin;
    long size;
} Before;

static void position(const Before *b, real *x, long width, Scale scale) {
    long heads = width / b->size, rows = b->pass.tokens * heads;
    if (scale.weight) normalise(&b->pass, x, x, rows, b->size, scale);
    rotate(&(Rotation){{b->pass.pool, x, rows, b->size}, x, b->cos, b->sin, heads, 1});
}

int before_attention(const Before *b) {
    const Pass *p = &b->pass;
    const Layer *l = p->layer;
    long width = l->key.outputs;
    real *key = b->work, *value = key + p->tokens * width, *x = value + p->tokens * width;
    normalise(p, x, p->x, p->tokens, l->key.inputs, l->before);
    if (!(project(p, b->query, x, l->query) && project(p, key, x, l->key) &&
          project(p, value, x, l->value)))
        return 0;
    position(b, b->query, l->query.outputs, l->of_query);
    position(b, key, width, l->of_key);
    for (long i = 0; i < 2 * p->tokens; i++)
        memcpy(b->kv + i * width, (i % 2 ? value : key) + i / 2 * width, width * sizeof(real));
    return 1;
}

typedef struct {
    Pass pass;
    real *y;     // the layer's output
    real *work;  // (tokens, inputs and the outputs of gate and up)
    const real *attended;
} After;

int after_attention(const After *a) {
    const Pass *p = &a->pass;
    const Layer *l = p->layer;
    long width = l->up.inputs, inner = l->up.outputs;
    real *gates = a->work, *ups = gates + p->tokens * inner, *x = ups + p->tokens * inner;
    Output y = {p->pool, a->y, p->tokens, width};
    if (!project(p, x, a->attended, l->output)) return 0;
    add(&(Sum){y, p->x, x});
    normalise(p, x, a->y, p->tokens, width, l->after);
    if (!(project(p, gates, x, l->gate) && project(p, ups, x, l->up))) return 0;
    gate(&(Gate){{p->pool, ups, p->tokens, inner}, 0, gates, ups, 0});
    return project(p, x, ups, l->down) && add(&(Sum){y, a->y, x});
}
