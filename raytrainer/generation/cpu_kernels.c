// The operations of a decoding step on a CPU. cpu_kernels.py compiles and calls them.
// Each has a plain form in torch, which the tests compare it with.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// LANES floats fill a register, and the sums of ROWS rows of a product fit in the registers.
#if defined(__AVX512BW__)
#include <immintrin.h>
enum { LANES = 16, ROWS = 8 };
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, ROWS = 4 };
#elif defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4, ROWS = 4 };
#else
enum { LANES = 4, ROWS = 4 };
#endif

// BLOCK, the tokens in a block of the cache, and GROUP, the inputs that share a scale, come from Python.
enum { VECTORS = 2, TILE = VECTORS * LANES, PREFETCH_BYTES = 4096, CHUNK = 32 };
const long tile = TILE;

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Four __attribute__((vector_size(16)));
typedef int32_t Sums __attribute__((vector_size(4 * LANES)));
typedef int32_t Pair __attribute__((may_alias));

// Add to each lane the product of its two weights with a pair of 16-bit inputs.
static inline Sums add_products(Sums sums, const int8_t *weights, const int16_t *inputs) {
#if defined(__AVX512BW__)
    __m512i w = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)weights));
    __m512i x = _mm512_set1_epi32(*(const Pair *)inputs);
#if defined(__AVX512VNNI__)
    return (Sums)_mm512_dpwssd_epi32((__m512i)sums, w, x);
#else
    return sums + (Sums)_mm512_madd_epi16(w, x);
#endif
#elif defined(__AVX2__)
    __m256i w = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)weights));
    return sums + (Sums)_mm256_madd_epi16(w, _mm256_set1_epi32(*(const Pair *)inputs));
#elif defined(__aarch64__)
    int16x8_t w = vmovl_s8(vld1_s8(weights)), x = vreinterpretq_s16_s32(vdupq_n_s32(*(const Pair *)inputs));
    return sums + (Sums)vpaddq_s32(vmull_s16(vget_low_s16(w), vget_low_s16(x)), vmull_high_s16(w, x));
#else
    for (int lane = 0; lane < LANES; lane++)
        sums[lane] += weights[2 * lane] * inputs[0] + weights[2 * lane + 1] * inputs[1];
    return sums;
#endif
}

static inline long min(long a, long b) { return a < b ? a : b; }

static inline float dot(const float *a, const float *b, long size) {
    Vector sums = {0};
    long i = 0;
    for (; i + LANES <= size; i += LANES) sums += *(const Vector *)(a + i) * *(const Vector *)(b + i);
    union { Vector whole; Four fours[LANES / 4]; } parts = {sums};
    Four four = parts.fours[0];
    for (int part = 1; part < LANES / 4; part++) four += parts.fours[part];
    float sum = (four[0] + four[2]) + (four[1] + four[3]);
    for (; i < size; i++) sum += a[i] * b[i];
    return sum;
}

// y = the sum of `count` vectors, which begin at from[t] + offset, each times its weight.
static inline void weighted_sum(
    float *y, const float *const *from, long offset, const float *weights, long count, long size) {
    long i = 0;
    for (; i + 2 * LANES <= size; i += 2 * LANES) {
        Vector sums[2] = {0};
        for (long t = 0; t < count; t++)
            for (int v = 0; v < 2; v++) sums[v] += weights[t] * ((const Vector *)(from[t] + offset + i))[v];
        memcpy(y + i, sums, sizeof sums);
    }
    for (; i < size; i++) {
        float sum = 0;
        for (long t = 0; t < count; t++) sum += weights[t] * from[t][offset + i];
        y[i] = sum;
    }
}

void rms_norm(float *y, const float *x, const float *gain, long rows, long width, float eps, float offset) {
    for (long row = 0; row < rows; row++, x += width, y += width) {
        float scale = 1 / sqrtf(dot(x, x, width) / width + eps);
        for (long i = 0; i < width; i++) y[i] = x[i] * scale * (offset + gain[i]);
    }
}

// e^x for x <= 0, as 2^n times a Taylor series of the rest. Below -87 it is 0, and a NaN stays one.
static inline float exp_below_0(float x) {
    union { float x; uint32_t bits; } power = {x * 1.44269504f + 0x1.8p23f};  // its lowest bits are now n
    float n = power.x - 0x1.8p23f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    power.bits = (power.bits + 127) << 23;
    power.x *= 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    power.bits &= -(uint32_t)!(x < -87);  // without a branch, so that the loops around it vectorize
    return power.x;
}

// y (rows, width) = silu(gate) * value, where each row of x holds the gate and then the value.
void swiglu(float *restrict y, const float *restrict x, long rows, long width, long threads) {
#pragma omp parallel for num_threads(threads) if (rows > 2)
    for (long row = 0; row < rows; row++) {
        const float *gate = x + 2 * row * width, *value = gate + width;
#pragma omp simd
        for (long i = 0; i < width; i++) {
            float e = exp_below_0(-fabsf(gate[i]));
            y[row * width + i] = gate[i] * value[i] * (gate[i] < 0 ? e : 1) / (1 + e);
        }
    }
}

// RoPE of x (rows, heads, size), whose rows lie `stride` apart, by cos and signed sin (rows, rotating).
void rotate(
    float *restrict y, const float *x, long stride, const float *cos, const float *sin, long rows, long heads,
    long size, long rotating) {
    long half = rotating / 2;
    for (long row = 0; row < rows; row++, cos += rotating, sin += rotating)
        for (long head = 0; head < heads; head++, y += size) {
            const float *from = x + row * stride + head * size;
            for (long i = 0; i < half; i++) y[i] = from[i] * cos[i] + from[i + half] * sin[i];
            for (long i = half; i < rotating; i++) y[i] = from[i] * cos[i] + from[i - half] * sin[i];
            for (long i = rotating; i < size; i++) y[i] = from[i];
        }
}

// GROUP inputs of one row, and GROUP inputs by TILE outputs of a matrix.
typedef struct { int16_t levels[GROUP]; float scale; } InputGroup;
typedef struct { int8_t levels[GROUP / 2][TILE][2]; float scales[TILE]; } WeightGroup;

static inline void round_inputs(InputGroup *to, const float *from, long count) {
    union { float x[GROUP]; int32_t bits[GROUP]; } group = {0};
    union { float x; int32_t bits; } largest = {1e-30f};
    memcpy(group.x, from, count * sizeof(float));
    for (int i = 0; i < GROUP; i++) {  // compared as integers, a NaN is the largest, and lives on in the scale
        int32_t size = group.bits[i] & INT32_MAX;
        largest.bits = size > largest.bits ? size : largest.bits;
    }
    to->scale = largest.x / INT16_MAX;
    for (int i = 0; i < GROUP; i++) to->levels[i] = (int32_t)rintf(group.x[i] * (INT16_MAX / largest.x));
}

// `rows` rows times one tile of the matrix. Inlined for each number of rows, so that its loops unroll.
// Meanwhile it fetches the memory from `ahead` on, `pace` bytes for each group.
static inline __attribute__((always_inline)) void multiply_tile(
    const int rows, const InputGroup *x, const WeightGroup *w, long groups, Vector y[][VECTORS],
    const char *ahead, long pace) {
    for (long g = 0; g < groups; g++, x += rows, w++, ahead += pace) {
        Sums sums[ROWS][VECTORS] = {0};
        for (int i = 0; i < GROUP / 2; i++) {
            __builtin_prefetch(ahead + i * (pace / (GROUP / 2)), 0, 2);
            for (int r = 0; r < rows; r++)
                for (int v = 0; v < VECTORS; v++)
                    sums[r][v] = add_products(sums[r][v], w->levels[i][v * LANES], x[r].levels + 2 * i);
        }
        for (int r = 0; r < rows; r++)
            for (int v = 0; v < VECTORS; v++)
                y[r][v] += __builtin_convertvector(sums[r][v], Vector) * x[r].scale * ((Vector *)w->scales)[v];
    }
}

// y (rows, outputs) = x (rows, inputs) times the matrix (tiles, groups), plus any bias. Returns 0 if out of memory.
// x is rounded to 16 bits, whose products take half the time of float32's and lose next to nothing.
int int8_linear(
    float *y, const float *x, long rows, const WeightGroup *matrix, const float *bias, long inputs, long outputs,
    long threads) {
    if (!rows) return 1;
    long groups = (inputs + GROUP - 1) / GROUP, passes = (rows + ROWS - 1) / ROWS;
    InputGroup *rounded = malloc(groups * rows * sizeof(InputGroup));  // (passes, groups, the pass's rows)
    if (!rounded) return 0;
#pragma omp parallel for num_threads(threads) if (rows > 2)
    for (long row = 0; row < rows; row++) {
        long first = row - row % ROWS, count = min(ROWS, rows - first);
        for (long g = 0; g < groups; g++)
            round_inputs(
                rounded + first * groups + g * count + row % ROWS, x + row * inputs + g * GROUP,
                min(GROUP, inputs - g * GROUP));
    }
    // The passes over one tile share the fetching of the next, so that memory is never idle.
    long pace = sizeof(WeightGroup) / passes, lead = passes > 1 ? groups * sizeof(WeightGroup) : PREFETCH_BYTES;
#pragma omp parallel for schedule(guided) num_threads(threads) if (rows * inputs * outputs > 1 << 16)
    for (long first = 0; first < outputs; first += TILE)
        for (long row = 0; row < rows; row += ROWS) {
            long count = min(ROWS, rows - row), width = min(TILE, outputs - first);
            const WeightGroup *w = matrix + first / TILE * groups;
            const char *ahead = (const char *)w + lead + row / ROWS * groups * pace;
            Vector sums[ROWS][VECTORS] = {0};
#define MULTIPLY(n) if (n <= ROWS && n == count) multiply_tile(n, rounded + row * groups, w, groups, sums, ahead, pace)
            MULTIPLY(1); MULTIPLY(2); MULTIPLY(3); MULTIPLY(4);
            MULTIPLY(5); MULTIPLY(6); MULTIPLY(7); MULTIPLY(8);
            for (long r = 0; r < count; r++) {
                float *to = y + (row + r) * outputs + first;
                if (width == TILE) memcpy(to, sums[r], TILE * sizeof(float));  // a known size is a few stores
                else memcpy(to, sums[r], width * sizeof(float));
                for (long j = 0; bias && j < width; j++) to[j] += bias[first + j];
            }
        }
    free(rounded);
    return 1;
}

// One layer of the paged cache, and the sequences that add one token each to it.
typedef struct {
    float *blocks;  // (blocks, BLOCK, 2, kv_heads, size), the blocks `block_stride` apart
    const int64_t *tables, *positions;  // (rows, table_width) and (rows)
    long block_stride, table_width, rows, heads, kv_heads, size, window;
    float scale, softcap;
} Attention;

// The keys of one token, which its values follow.
static inline float *token_at(const Attention *a, long row, long position) {
    long block = a->tables[row * a->table_width + position / BLOCK];
    return a->blocks + block * a->block_stride + position % BLOCK * 2 * a->kv_heads * a->size;
}

static inline long keys_seen(const Attention *a, long row) { return min(a->positions[row] + 1, a->window); }

// Attend to one chunk of a row's keys. Each head's part is its weighted sum of the values, then the
// largest score, which the weights are relative to, then the sum of the weights.
static void attend_chunk(const Attention *a, const float *queries, long row, long chunk, float *parts) {
    long size = a->size, width = a->kv_heads * size, sharing = a->heads / a->kv_heads;
    long first = a->positions[row] + 1 - keys_seen(a, row) + chunk * CHUNK;
    long count = min(CHUNK, a->positions[row] + 1 - first);
    const float *tokens[CHUNK];
    float scores[a->heads][CHUNK];
    for (long t = 0; t < count; t++) tokens[t] = token_at(a, row, first + t);
    for (long t = 0; t < count; t++) {
        const float *ahead = token_at(a, row, min(first + t + 4, a->positions[row]));
        for (long i = 0; i < 2 * width; i += 16) __builtin_prefetch(ahead + i, 0, 2);
        for (long kv = 0; kv < a->kv_heads; kv++)
            for (long head = kv * sharing; head < (kv + 1) * sharing; head++) {
                float score = a->scale * dot(queries + head * size, tokens[t] + kv * size, size);
                scores[head][t] = a->softcap ? a->softcap * tanhf(score / a->softcap) : score;
            }
    }
    for (long head = 0; head < a->heads; head++, parts += size + 2) {
        float largest = scores[head][0], total = 0, *weights = scores[head];
        for (long t = 1; t < count; t++) largest = weights[t] > largest ? weights[t] : largest;
        for (long t = 0; t < count; t++) weights[t] = exp_below_0(weights[t] - largest);
        for (long t = 0; t < count; t++) total += weights[t];
        weighted_sum(parts, tokens, width + head / sharing * size, weights, count, size);
        parts[size] = largest, parts[size + 1] = total;
    }
}

// One head's softmax over all keys, from its parts, which lie `stride` apart.
static void merge_chunks(float *restrict y, const float *parts, long chunks, long stride, long size) {
    float largest = parts[size], total = 0;
    for (long c = 1; c < chunks; c++) largest = fmaxf(largest, parts[c * stride + size]);
    memset(y, 0, size * sizeof(float));
    for (long c = 0; c < chunks; c++, parts += stride) {
        float weight = expf(parts[size] - largest);
        for (long i = 0; i < size; i++) y[i] += weight * parts[i];
        total += weight * parts[size + 1];
    }
    for (long i = 0; i < size; i++) y[i] /= total;
}

// Store each row's new keys and values, and attend, reading the blocks in place. The threads share out
// chunks of keys, as in flash-decoding, so that one long sequence keeps them all busy. Returns 0 if out of memory.
int paged_attention(
    float *y, const Attention *a, const float *queries, long query_stride, const float *keys, long key_stride,
    const float *values, long value_stride, long threads) {
    long width = a->kv_heads * a->size, part_size = a->heads * (a->size + 2), chunks = 0;
    for (long row = 0; row < a->rows; row++) {
        float *token = token_at(a, row, a->positions[row]);
        memcpy(token, keys + row * key_stride, width * sizeof(float));
        memcpy(token + width, values + row * value_stride, width * sizeof(float));
        while (chunks * CHUNK < keys_seen(a, row)) chunks++;
    }
    float *parts = malloc(a->rows * chunks * part_size * sizeof(float));
    if (!parts) return 0;
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (a->rows * chunks > 1)
    for (long task = 0; task < a->rows * chunks; task++) {
        long row = task / chunks, chunk = task % chunks;
        if (chunk * CHUNK < keys_seen(a, row))
            attend_chunk(a, queries + row * query_stride, row, chunk, parts + task * part_size);
    }
    for (long row = 0; row < a->rows; row++)
        for (long head = 0; head < a->heads; head++)
            merge_chunks(
                y + (row * a->heads + head) * a->size, parts + row * chunks * part_size + head * (a->size + 2),
                (keys_seen(a, row) + CHUNK - 1) / CHUNK, part_size, a->size);
    free(parts);
    return 1;
}
