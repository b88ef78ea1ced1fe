// softmax(q . k + bias) . v in float32, which reads no key or value after the last one visible.
//
// Queries that share keys, such as an input's beams, are taken GROUP at a time. The channels of q,
// k, v and the output are contiguous and a multiple of LANES, and the bias is contiguous by key.
#pragma once
#include <math.h>

#include "calling.h"

enum { GROUP = 4, CHUNK = LANES / 4 };  // The registers hold GROUP by CHUNK vectors of output.
// A mask adds -1e9, so a key with a bias below this has a weight of exactly 0.
static const float MASKED = -1e8f;

// Keys differ along the two `outer` axes, and are shared along the two `own` ones.
typedef struct {
  int32_t outer[2], own[2], key;
} Axes;

typedef struct {
  Axes sizes, q, k, v, bias, out;  // All but the first are strides.
  int32_t key_channels, value_channels;
} Layout;

typedef struct {
  Layout at;
  const float *q, *k, *v, *bias;
  float *out, *scores;  // For each item, `scores` has room for GROUP rows of `room`.
  int64_t room;
} Attention;

typedef struct {
  const float *q[GROUP], *bias[GROUP], *k, *v, *next_k;
  float *out[GROUP], *scores[GROUP];
  int64_t live;
} Group;

// Returns exp(x) for x <= 0, to float32's precision. It gives 0 well before a subnormal number.
INLINE floats exponential(floats x) {
  floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
  floats r = x - n * 0.693359375f + n * 2.12194440e-4f, series = r * (1.0f / 7) + 1;
  UNROLLED for (int term = 6; term; term--) series = series * (r * (1.0f / term)) + 1;
  floats power = (floats)((((ints)shifted & 0xff) + 127 & 0xff) << 23);
  return where(x < -60, (floats){0}, series * power);
}

// Returns the number of keys up to the last visible one, or `known` if that is more.
INLINE int64_t live_keys(const float *bias, int64_t end, int64_t known) {
  while (end - LANES >= known && !is_any(~(*(const floats *)(bias + end - LANES) < MASKED))) {
    end -= LANES;
  }
  while (end > known && bias[end - 1] < MASKED) end--;
  return end;
}

// Takes LANES products of a query and a key at a time, so that one vector gets their sums.
INLINE void score(const Layout *at, const Group *g, const int rows) {
  const int keys = LANES / rows;
  for (int64_t first = 0; first < g->live; first += keys) {
    floats sums[LANES] = {0};
    for (int64_t c = 0; c < at->key_channels; c += LANES) {
      UNROLLED for (int n = 0; n < keys; n++) {
        int64_t key = MIN(first + n, g->live - 1);
        floats k = *(const floats *)(g->k + key * at->k.key + c);
        __builtin_prefetch(g->v + key * at->v.key + c, 0, 2);
        UNROLLED for (int r = 0; r < rows; r++) {
          sums[r * keys + n] += k * *(const floats *)(g->q[r] + c);
        }
      }
    }
    UNROLLED for (int count = LANES / 2; count; count /= 2) {
      UNROLLED for (int n = 0; n < count; n++) sums[n] = pair_sums(sums[2 * n], sums[2 * n + 1]);
    }
    floats all = sums[0];
    UNROLLED for (int r = 0; r < rows; r++) {
      memcpy(g->scores[r] + first, (float *)&all + r * keys, 4 * keys);
    }
  }
}

// Turns scores into weights, and returns their sum.
static float weigh(float *restrict scores, const float *restrict bias, int64_t live) {
  for (int64_t n = 0; n < live; n++) scores[n] += bias[n];
  *(floats *)(scores + live) = (floats){0} - INFINITY;
  floats *vectors = (floats *)scores, most = vectors[0], total = {0};
  int64_t count = (live + LANES - 1) / LANES;
  for (int64_t n = 1; n < count; n++) most = where(vectors[n] > most, vectors[n], most);
  float largest = most[0];
  UNROLLED for (int n = 1; n < LANES; n++) largest = most[n] > largest ? most[n] : largest;
  for (int64_t n = 0; n < count; n++) total += vectors[n] = exponential(vectors[n] - largest);
  UNROLLED for (int n = LANES / 2; n; n /= 2) total = pair_sums(total, total);
  return total[0];
}

// Writes some vectors of each row's output, from the channel `c` on.
INLINE void mix(const Layout *at, const Group *g, const float *totals, int64_t c, const int rows,
                const int vectors) {
  floats sums[GROUP][CHUNK] = {0};
  for (int64_t key = 0; key < g->live; key++) {
    UNROLLED for (int n = 0; n < vectors; n++) {
      floats v = *(const floats *)(g->v + key * at->v.key + c + n * LANES);
      __builtin_prefetch(g->next_k + key * at->k.key + c + n * LANES, 0, 2);
      UNROLLED for (int r = 0; r < rows; r++) sums[r][n] += g->scores[r][key] * v;
    }
  }
  UNROLLED for (int r = 0; r < rows; r++) {
    UNROLLED for (int n = 0; n < vectors; n++) {
      *(floats *)(g->out[r] + c + n * LANES) = sums[r][n] * (1 / totals[r]);
    }
  }
}

INLINE void attend_group(const Layout *at, const Group *g, const int rows) {
  float totals[GROUP];
  score(at, g, rows);
  for (int r = 0; r < rows; r++) totals[r] = weigh(g->scores[r], g->bias[r], g->live);
  int64_t c = 0;
  for (; c + CHUNK * LANES <= at->value_channels; c += CHUNK * LANES) {
    mix(at, g, totals, c, rows, CHUNK);
  }
  for (; c < at->value_channels; c += LANES) mix(at, g, totals, c, rows, 1);
}

// Returns where the nth place along two axes lies.
INLINE int64_t offset(const int32_t *strides, const int32_t *sizes, int32_t n) {
  return (int64_t)(n / sizes[1]) * strides[0] + (int64_t)(n % sizes[1]) * strides[1];
}

// An item is all the queries of one set of keys.
static void attend(const void *job, int64_t first, int64_t end) {
  const Attention *a = job;
  const Layout *at = &a->at;
  int32_t queries = at->sizes.own[0] * at->sizes.own[1];
#define START(name, item) (a->name + offset(at->name.outer, at->sizes.outer, item))
#define ROW(name, item, query) (START(name, item) + offset(at->name.own, at->sizes.own, query))
  for (int64_t item = first; item < end; item++) {
    Group g = {.k = START(k, item), .v = START(v, item), .next_k = START(k, item + 1)};
    for (int32_t top = 0; top < queries; top += GROUP) {
      g.live = 1;
      for (int r = 0; r < (queries == 1 ? 1 : GROUP); r++) {
        int32_t query = MIN(top + r, queries - 1);  // The last one fills up a short group.
        g.q[r] = ROW(q, item, query);
        g.bias[r] = ROW(bias, item, query);
        g.out[r] = ROW(out, item, query);
        g.scores[r] = a->scores + (first * GROUP + r) * a->room;
        g.live = live_keys(g.bias[r], at->sizes.key, g.live);
      }
      queries == 1 ? attend_group(at, &g, 1) : attend_group(at, &g, GROUP);
    }
  }
}

// From a Layout, q, k, v and the bias, to the output and scratch space [items, GROUP, room].
XLA_FFI_Error *attention(XLA_FFI_CallFrame *frame) {
  if (answers_a_query(frame)) return NULL;
  XLA_FFI_Buffer *scores = result(frame, 1);
  Attention a = {*(const Layout *)argument(frame, 0)->data, argument(frame, 1)->data,
                 argument(frame, 2)->data, argument(frame, 3)->data, argument(frame, 4)->data,
                 result(frame, 0)->data, scores->data, scores->dims[2]};
  int64_t items = scores->dims[0], queries = a.at.sizes.own[0] * a.at.sizes.own[1];
  in_parallel(frame, attend, &a, items,
              items * (queries + 12) * a.at.sizes.key * a.at.key_channels / LANES);
  return NULL;
}
