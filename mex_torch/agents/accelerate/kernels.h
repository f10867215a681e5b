/* What compiled updates share. translating.py writes the calls. Matrices are float32. */

#include <stdint.h>
#include <string.h>
#include <tgmath.h>

#define KERNEL __attribute__((noinline)) static void
#define INLINE __attribute__((always_inline)) static inline
#define FOR(i, count) for (int64_t i = 0; i < (count); i++)

/* NaN in either argument passes through, as in torch. */
#define MAX(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))
#define MIN(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define BEATS(a, b) (!((a) <= (b)) && (b) == (b))
#define LERP(from, to, rate) ((from) + (rate) * ((to) - (from)))

/* Adam's moments decay into subnormal numbers, which are slow, so they are flushed to zero. */
#ifdef __SSE__
#define BEGIN unsigned mode = __builtin_ia32_stmxcsr(); __builtin_ia32_ldmxcsr(mode | 0x8040)
#define END __builtin_ia32_ldmxcsr(mode)
#else
#define BEGIN
#define END
#endif

/* (exp(x) - 1) / x by its series, for |x| up to about log(2) / 2. */
INLINE float exp_series(float x) {
    return 1 + x * (1 / 2.f + x * (1 / 6.f + x * (1 / 24.f + x * (1 / 120.f + x * (1 / 720.f)))));
}

/* The C library's would not be vectorised. It is 2^n * exp(rest), and within 1e-5 of the truth. */
INLINE float EXP(float x) {
    float bounded = x > -87 ? (x < 88 ? x : 88) : -87;
    int32_t biased = (int32_t)(bounded * 1.442695041f + 127.5f);
    float rest = bounded - (biased - 127) * 0.693147181f;
    union { int32_t bits; float value; } power = {biased << 23};
    return x > -87 ? (x < 88 ? power.value * (1 + rest * exp_series(rest)) : INFINITY) : (x != x ? x : 0);
}

INLINE float TANH(float x) {
    float near_zero = 2 * x * exp_series(2 * x), rise = fabs(x) < 0.17f ? near_zero : EXP(2 * x) - 1;
    return x > 10 ? 1 : rise / (rise + 2);
}

INLINE float SINH(float x) {
    return fabs(x) < 0.34f ? x * (exp_series(x) + exp_series(-x)) / 2 : (EXP(x) - EXP(-x)) / 2;
}

#ifdef __AVX__
#define LANES 8
#else /* GCC keeps a vector that is wider than the registers in memory */
#define LANES 4
#endif
typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* A tile of `rows` by `vectors` of a product, summed in registers. Only `columns` of it are stored. */
INLINE void tile(int rows, int vectors, int64_t columns, int64_t depth, float *c, int64_t c_row,
                 const float *a, int64_t a_row, int64_t a_column, const float *b, int64_t b_row,
                 const float *start, int64_t start_row) {
    vector sums[8][2];
    FOR(i, rows) FOR(j, vectors) sums[i][j] = (vector){0};
    FOR(k, depth) FOR(i, rows) FOR(j, vectors)
        sums[i][j] += a[i * a_row + k * a_column] * ((vector *)(b + k * b_row))[j];
    if (columns == vectors * LANES) {
        FOR(i, rows) FOR(j, vectors)
            ((vector *)(c + i * c_row))[j] = sums[i][j] + ((vector *)(start + i * start_row))[j];
    } else {
        vector spilled[8][2];
        FOR(i, rows) FOR(j, vectors) spilled[i][j] = sums[i][j];
        _Pragma("GCC unroll 1") FOR(j, columns) FOR(i, rows)
            c[i * c_row + j] = ((float *)spilled[i])[j] + start[i * start_row + j];
    }
}

/* With AVX-512, a product whose width is a multiple of this is nearly twice as fast. */
#define WIDE 64
typedef float wide_vector __attribute__((vector_size(WIDE), aligned(4), may_alias));

INLINE void wide_tile(int rows, int64_t depth, float *c, int64_t c_row, const float *a, int64_t a_row,
                      int64_t a_column, const float *b, int64_t b_row, const float *start, int64_t start_row) {
    wide_vector sums[4][4];
    FOR(i, rows) FOR(j, 4) sums[i][j] = (wide_vector){0};
    FOR(k, depth) FOR(i, rows) FOR(j, 4)
        sums[i][j] += a[i * a_row + k * a_column] * ((wide_vector *)(b + k * b_row))[j];
    FOR(i, rows) FOR(j, 4)
        ((wide_vector *)(c + i * c_row))[j] = sums[i][j] + ((wide_vector *)(start + i * start_row))[j];
}

#define DEPTH 256 /* of a panel of b, which then stays in the cache */
#define TILES(function, rows, ...) \
    for (; i + rows <= m; i += rows) \
        function(rows, __VA_ARGS__, c + i * n + j, n, a + i * a_row + k * a_column, a_row, a_column, \
                 panel, panel_row, start + i * start_row, start_row)

/* Works through `b` in panels that are `width` wide. */
INLINE void by_panels(int width, int64_t m, int64_t n, int64_t inner, float *c, const float *a, int64_t a_row,
                      int64_t a_column, const float *b, int64_t b_row, int64_t b_column, const float *bias) {
    static const float zeros[WIDE];
    float packed[DEPTH * WIDE] __attribute__((aligned(64)));
    for (int64_t k = 0; k < inner; k += DEPTH)
        for (int64_t j = 0; j < n; j += width) {
            int64_t depth = MIN(DEPTH, inner - k), columns = width == WIDE ? WIDE : MIN(width, n - j), i = 0;
            const float *panel = b + k * b_row + j * b_column;
            int64_t panel_row = b_row;
            if (b_column != 1 || columns < width) {
                if (columns < width) memset(packed, 0, 4 * depth * width);
                for (int64_t top = 0; top < depth; top += 16) /* in strips, which stay in the cache */
                    FOR(y, columns) FOR(x, MIN(16, depth - top))
                        packed[(top + x) * width + y] = panel[(top + x) * b_row + y * b_column];
                panel = packed, panel_row = width;
            } else if (b_row > 64 && m > 8) { /* rows far apart would evict each other */
                FOR(x, depth) memcpy(packed + x * width, panel + x * b_row, 4 * width);
                panel = packed, panel_row = width;
            }
            const float *start = k ? c + j : bias ? bias + j : zeros;
            int64_t start_row = k ? n : 0;
            if (width == WIDE) {
                TILES(wide_tile, 4, depth); TILES(wide_tile, 1, depth);
            } else if (columns > LANES) {
                TILES(tile, 6, 2, columns, depth); TILES(tile, 4, 2, columns, depth);
                TILES(tile, 2, 2, columns, depth); TILES(tile, 1, 2, columns, depth);
            } else {
                TILES(tile, 8, 1, columns, depth); TILES(tile, 1, 1, columns, depth);
            }
        }
}

KERNEL dense_product(int64_t m, int64_t n, int64_t inner, float *c, const float *a, int64_t a_row,
                     int64_t a_column, const float *b, int64_t b_row, int64_t b_column, const float *bias) {
#ifdef __AVX512F__
    if (n % WIDE == 0)
        by_panels(WIDE, m, n, inner, c, a, a_row, a_column, b, b_row, b_column, bias);
    else
#endif
        by_panels(2 * LANES, m, n, inner, c, a, a_row, a_column, b, b_row, b_column, bias);
}

INLINE int64_t nonzeros(const float *a, int64_t size) {
    int32_t count = 0;
    FOR(i, size) count += a[i] != 0;
    return count;
}

/* For one-hot inputs. `a` is contiguous, by rows or by columns, and so are the rows of `b`. */
KERNEL sparse_product(int64_t m, int64_t n, int64_t inner, float *restrict c, const float *a, int by_rows,
                      const float *restrict b, int64_t b_row, const float *bias) {
    FOR(i, m) bias ? memcpy(c + i * n, bias, 4 * n) : memset(c + i * n, 0, 4 * n);
    for (int64_t first = 0; first < m * inner; first += 32) {
        int64_t last = MIN(first + 32, m * inner);
        if (last - first < 32 || nonzeros(a + first, 32))
            for (int64_t at = first; at < last; at++)
                if (a[at] != 0) {
                    int64_t i = by_rows ? at / inner : at % m, k = by_rows ? at % inner : at / m;
                    FOR(j, n) c[i * n + j] += a[at] * b[k * b_row + j];
                }
    }
}

/* c = a b + bias. `c` is m by n and contiguous, and `bias` is one row or null. */
INLINE void product(int64_t m, int64_t n, int64_t inner, float *c, const float *a, int64_t a_row,
                    int64_t a_column, const float *b, int64_t b_row, int64_t b_column, const float *bias) {
    int by_rows = a_column == 1 && a_row == inner, by_columns = a_row == 1 && a_column == m;
    int64_t width = by_rows ? inner : m, sample = MIN(4 * width, m * inner);
    if ((by_rows || by_columns) && width >= 96 && b_column == 1 && 32 * nonzeros(a, sample) < sample)
        sparse_product(m, n, inner, c, a, by_rows, b, b_row, bias);
    else if (m == 1 && a_column == 1 && b_row == 1)
        FOR(j, n) {
            float sum = bias ? bias[j] : 0;
            FOR(k, inner) sum += a[k] * b[j * b_column + k];
            c[j] = sum;
        }
    else
        dense_product(m, n, inner, c, a, a_row, a_column, b, b_row, b_column, bias);
}

/* Statistics, their roots and the output take a pass each, so that no row waits for a division. */
INLINE void layer_norm(int64_t rows, int64_t width, const float *restrict x, float *restrict y,
                       float *restrict mean, float *restrict scale, float eps) {
    FOR(i, rows) {
        float sum = 0;
        FOR(j, width) sum += x[i * width + j];
        mean[i] = sum * (1.f / width);
    }
    FOR(i, rows) {
        float sum = 0;
        FOR(j, width) sum += (x[i * width + j] - mean[i]) * (x[i * width + j] - mean[i]);
        scale[i] = sum;
    }
    FOR(i, rows) scale[i] = 1 / sqrt(scale[i] * (1.f / width) + eps);
    FOR(i, rows) FOR(j, width) y[i * width + j] = (x[i * width + j] - mean[i]) * scale[i];
}

INLINE void layer_norm_backward(int64_t rows, int64_t width, const float *restrict dy, const float *restrict x,
                                const float *restrict mean, const float *restrict scale, float *restrict dx) {
    for (int64_t i = 0; i < rows; i++, dy += width, x += width, dx += width) {
        float sum = 0, along_x = 0;
        FOR(j, width) sum += dy[j], along_x += dy[j] * (x[j] - mean[i]);
        sum *= 1.f / width, along_x *= scale[i] * scale[i] * (1.f / width);
        FOR(j, width) dx[j] = (dy[j] - sum - (x[j] - mean[i]) * along_x) * scale[i];
    }
}

/* Gates are in torch's order: input, forget, candidate, output. A record has them, and then the cell. */
INLINE void lstm_step(int64_t rows, int64_t width, const float *restrict driven, const float *restrict recalled,
                      const float *restrict cell, int64_t cell_row, float *restrict record, float *restrict output) {
    for (int64_t i = 0; i < rows; i++, driven += 4 * width, recalled += 4 * width, record += 5 * width) {
        FOR(j, 4 * width) record[j] = driven[j] + recalled[j];
        FOR(j, 2 * width) record[j] = 1 / (1 + EXP(-record[j]));
        FOR(j, width) record[2 * width + j] = TANH(record[2 * width + j]);
        FOR(j, width) record[3 * width + j] = 1 / (1 + EXP(-record[3 * width + j]));
        FOR(j, width)
            record[4 * width + j] = record[width + j] * cell[i * cell_row + j] + record[j] * record[2 * width + j];
        FOR(j, width) output[i * width + j] = record[3 * width + j] * TANH(record[4 * width + j]);
    }
}

INLINE void lstm_step_backward(int64_t rows, int64_t width, const float *restrict record, const float *restrict cell,
                               int64_t cell_row, const float *restrict direct, const float *restrict to_output,
                               float *restrict to_cell, float *restrict to_gates) {
    for (int64_t i = 0; i < rows; i++, record += 5 * width, to_gates += 4 * width)
        FOR(j, width) {
            float in = record[j], forget = record[width + j], candidate = record[2 * width + j];
            float out = record[3 * width + j], squashed = TANH(record[4 * width + j]);
            float dh = direct[i * width + j] + to_output[i * width + j];
            float dc = to_cell[i * width + j] + dh * out * (1 - squashed * squashed);
            to_gates[j] = dc * candidate * in * (1 - in);
            to_gates[width + j] = dc * cell[i * cell_row + j] * forget * (1 - forget);
            to_gates[2 * width + j] = dc * in * (1 - candidate * candidate);
            to_gates[3 * width + j] = dh * squashed * out * (1 - out);
            to_cell[i * width + j] = dc * forget;
        }
}

/* One step up the gradient. `step` has been counted already. */
KERNEL adam(int64_t size, float *restrict weights, const float *restrict gradient, float *restrict mean,
            float *restrict square, const float *step, const float *rate, double beta1, double beta2,
            float eps) {
    float step_size = *rate / (1 - pow(beta1, *step)), correction = 1 / sqrt(1 - pow(beta2, *step));
    float rate1 = 1 - beta1, rate2 = 1 - beta2;
    FOR(i, size) {
        mean[i] = LERP(mean[i], -gradient[i], rate1);
        square[i] = LERP(square[i], gradient[i] * gradient[i], rate2);
        weights[i] -= step_size * mean[i] / (sqrt(square[i]) * correction + eps);
    }
}
