// Flash attention (Dao et al., 2022) in which each key is seen by a range of queries.
//
// A panel's lanes are consecutive queries, with all the heads that share one head of keys. It goes
// through the keys that any of them sees, a tile at a time, and reads them where they lie.

#include "vectors.h"

enum { TILE = 96 };

typedef struct {
    Pool pool;
    real *output;       // (queries, heads, group, size)
    float *log_sums;    // (heads, panels, LANES): each softmax's log-sum-exp, in bits
    const real *query;  // like the output
    const real *kv;     // (slots, 2, heads, size)
    const long *positions, *slots, *key_positions, *first, *stop;  // a `Sight`
    long queries, keys, heads, group, size, window;
    double scale;
    // For the backward pass:
    const real *gradient;  // at the output
    real *at_query;
    float *at_kv;  // (parts, capacity, 2, heads, size), zero. No two tasks add to the same place.
    long parts, capacity;
} Attention;

typedef struct {
    Rows rows;
    long head, first, last, earliest;  // `earliest` is the lowest position that a lane can see
    ints query[2], position[2];
    long next;  // the first key that no tile has looked at
} Panel;

typedef struct {
    long count, keys[TILE], slots[TILE];
} Tile;

static long panels(const Attention *p) { return PIECES(p->queries * p->group, LANES); }

static Panel begin_panel(const Attention *p, long head, long number) {
    Panel panel = {{MIN(LANES, p->queries * p->group - number * LANES)}, head};
    panel.first = number * LANES / p->group;
    panel.earliest = INT32_MAX;
    for (long i = 0; i < LANES; i++) {
        long lane = number * LANES + MIN(i, panel.rows.count - 1), query = lane / p->group;
        panel.rows.at[i] = ((query * p->heads + head) * p->group + lane % p->group) * p->size;
        panel.query[i / W][i % W] = query;
        panel.position[i / W][i % W] = p->positions[query];
        panel.earliest = MIN(panel.earliest, p->window ? p->positions[query] - p->window + 1 : 0);
        panel.last = query;
    }
    return panel;
}

static long next_tile(const Attention *p, Panel *panel, Tile *tile) {
    long count = 0, key = panel->next;
    for (; key < p->keys && count < TILE; key++)
        if (p->first[key] <= panel->last && panel->first < p->stop[key] &&
            p->key_positions[key] >= panel->earliest) {
            tile->keys[count] = key;
            tile->slots[count++] = p->slots[key];
            // In decoding they come from main memory, in no order that the processor foresees.
            const real *place = p->kv + (p->slots[key] * 2 * p->heads + panel->head) * p->size;
            for (long d = 0; d < p->size; d += 64 / sizeof(real)) {
                __builtin_prefetch(place + d);
                __builtin_prefetch(place + p->heads * p->size + d);
            }
        }
    panel->next = key;
    return tile->count = count;
}

// The tile's keys (0) or values (1), for a product that sums over each one's numbers.
INLINE Left by_key(const Attention *p, const Panel *panel, const Tile *tile, int values) {
    const real *first = p->kv + (values * p->heads + panel->head) * p->size;
    return (Left){first, tile->count, p->size / PER, 2 * p->heads * p->size / PER, 1, tile->slots};
}

// sums += the tile's keys or values, each times its weights.
INLINE void add_weighted(Sums *sums, const Attention *p, const Panel *panel, const Tile *tile,
                         int values, Sums *weights, Line *scratch) {
    long columns = PIECES(p->size, LANES);
    Line *rounded = take(&scratch, TILE), *across = take(&scratch, TILE * columns);
    round_sums(rounded, weights, tile->count);
    copy_across(across, 1, columns, by_key(p, panel, tile, values).words, tile->slots,
                2 * p->heads * p->size, tile->count, p->size);
    Left left = {across, p->size, PIECES(tile->count, PER), 1, columns * LANES};
    multiply(sums, left, rounded, 1, panel->rows.count);
}

// The unscaled scores of a tile, which are -∞ where a query does not see a key.
INLINE void score(Sums *scores, const Attention *p, const Panel *panel, const Tile *tile,
                  Line *query) {
    multiply(scores, by_key(p, panel, tile, 0), query, 0, panel->rows.count);
    int32_t window = p->window ? p->window : INT32_MAX;
    for (long i = 0; i < tile->count; i++) {
        long key = tile->keys[i];
        int32_t first = p->first[key], stop = p->stop[key], position = p->key_positions[key];
        if (first <= panel->first && panel->last < stop && !p->window) continue;
        for (int h = 0; h < 2; h++) {
            ints sees = (first <= panel->query[h]) & (panel->query[h] < stop) &
                        (panel->position[h] - position < window);
            scores[i][h] = sees ? scores[i][h] : -INFINITY;
        }
    }
}

static long scratch_lines(const Attention *p) {
    return 6 * room(TILE) + 3 * room(p->size) + 3 * room(TILE * PIECES(p->size, LANES));
}

static void forward_task(const void *arguments, long number, Line *scratch) {
    const Attention attention = *(const Attention *)arguments, *p = &attention;
    Panel panel = begin_panel(p, number / panels(p), number % panels(p));
    Line *query = take(&scratch, p->size);
    Sums *output = take(&scratch, p->size), *scores = take(&scratch, TILE);
    to_panel(query, p->query, &panel.rows, p->size);
    memset(output, 0, room(p->size) * sizeof(Sums));

    float scale = p->scale * M_LOG2E;
    Sums highest = {-1e30f, -1e30f}, sum = {0, 0};
    for (Tile tile; next_tile(p, &panel, &tile);) {
        score(scores, p, &panel, &tile, query);
        Sums top = {highest[0], highest[1]};
        for (long i = 0; i < tile.count; i++)
            for (int h = 0; h < 2; h++) top[h] = higher(scores[i][h], top[h]);
        for (int h = 0; h < 2; h++) {
            vec shrink = power_of_two((highest[h] - top[h]) * scale);
            for (long d = 0; d < p->size; d++) output[d][h] *= shrink;
            sum[h] *= shrink;
            highest[h] = top[h];
        }
        for (long i = 0; i < tile.count; i++)
            for (int h = 0; h < 2; h++)
                sum[h] += scores[i][h] = power_of_two((scores[i][h] - top[h]) * scale);
        add_weighted(output, p, &panel, &tile, 1, scores, scratch);
    }

    for (int h = 0; h < 2; h++)
        for (long d = 0; d < p->size; d++) output[d][h] *= 1.0f / sum[h];
    from_panel(p->output, output, &panel.rows, p->size, 0);
    for (long i = 0; p->log_sums && i < panel.rows.count; i++)
        p->log_sums[number * LANES + i] = highest[i / W][i % W] * scale + log2f(sum[i / W][i % W]);
}

int attend(const Attention *p) {
    return run(p->pool, forward_task, p, p->heads * panels(p), scratch_lines(p));
}

// Add the panel's rows, each times its weight for a key, to that key's place in `gradient`.
INLINE void add_to_keys(float *gradient, const Attention *p, const Panel *panel, const Tile *tile,
                        Sums *weights, Line *rows, Line *scratch) {
    reals *rounded = take(&scratch, TILE);
    Sums *sums = take(&scratch, TILE);
    for (long i = 0; i < 2 * tile->count; i++) rounded[i] = narrow(weights[i / 2][i % 2]);
    Left left = {rounded, tile->count, PIECES(panel->rows.count, PER), LANES / PER, 1};
    for (long n = 0; n < p->size; n += LANES) {
        multiply(sums, left, rows + n, 0, p->size - n);
        for (long i = 0; i < tile->count; i++)
            for (long h = 0, d = n; h < 2 && d < p->size; h++, d += W) {
                float *place = gradient + tile->slots[i] * 2 * p->heads * p->size + d;
                vec x = 0;
                COPY(&x, place, p->size - d, float);
                x += sums[i][h];
                COPY(place, &x, p->size - d, float);
            }
    }
}

static void backward_panel(const Attention *p, long head, long number, float *at_kv,
                           Line *scratch) {
    Panel panel = begin_panel(p, head, number);
    Rows *rows = &panel.rows;
    long width = PIECES(p->size, LANES) * LANES;
    Line *query = take(&scratch, p->size), *gradient = take(&scratch, p->size);
    Line *query_rows = take(&scratch, width), *gradient_rows = take(&scratch, width);
    Sums *at_query = take(&scratch, p->size);
    Sums *weights = take(&scratch, TILE), *at_scores = take(&scratch, TILE);
    to_panel(query, p->query, rows, p->size);
    to_panel(gradient, p->gradient, rows, p->size);
    copy_across(query_rows, LANES, 1, p->query, rows->at, 1, rows->count, p->size);
    copy_across(gradient_rows, LANES, 1, p->gradient, rows->at, 1, rows->count, p->size);
    memset(at_query, 0, room(p->size) * sizeof(Sums));

    float scale = p->scale * M_LOG2E;
    Sums log_sum = {INFINITY, INFINITY};  // which gives the spare lanes no weight
    Sums mean = {0, 0};                   // of the gradient at the weights
    for (long i = 0; i < rows->count; i++) {
        vec products = 0;
        for (long d = 0, at = rows->at[i]; d < p->size; d += W)
            products +=
                load(p->output + at + d, p->size - d) * load(p->gradient + at + d, p->size - d);
        mean[i / W][i % W] = total(products);
        log_sum[i / W][i % W] = p->log_sums[(head * panels(p) + number) * LANES + i];
    }

    for (Tile tile; next_tile(p, &panel, &tile);) {
        score(weights, p, &panel, &tile, query);
        multiply(at_scores, by_key(p, &panel, &tile, 1), gradient, 0, rows->count);
        for (long i = 0; i < tile.count; i++)
            for (int h = 0; h < 2; h++) {
                weights[i][h] = power_of_two(weights[i][h] * scale - log_sum[h]);
                at_scores[i][h] = weights[i][h] * (at_scores[i][h] - mean[h]) * (float)p->scale;
            }
        add_weighted(at_query, p, &panel, &tile, 0, at_scores, scratch);
        add_to_keys(at_kv, p, &panel, &tile, at_scores, query_rows, scratch);
        add_to_keys(at_kv + p->heads * p->size, p, &panel, &tile, weights, gradient_rows, scratch);
    }
    from_panel(p->at_query, at_query, rows, p->size, 0);
}

static void backward_task(const void *arguments, long task, Line *scratch) {
    const Attention attention = *(const Attention *)arguments, *p = &attention;
    long head = task / p->parts, part = task % p->parts;
    float *at_kv = p->at_kv + (part * p->capacity * 2 * p->heads + head) * p->size;
    for (long number = part; number < panels(p); number += p->parts)
        backward_panel(p, head, number, at_kv, scratch);
}

int attend_backward(const Attention *p) {
    return run(p->pool, backward_task, p, p->heads * p->parts, scratch_lines(p));
}
