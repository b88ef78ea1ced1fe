// Rows times a weight that was packed once, in float32 or int8.
//
// Both are treated as 32-bit words: a float, or four int8s of one row or column. The weight is cut
// into panels of PANEL columns, [panels, depth + 2, PANEL]. A panel ends with each column's scale
// and the sum of its int8s. A sum is taken in order, so no row's result depends on the others.
#pragma once
#include "calling.h"

// A slab of a panel, and a block of rows, stay in the L2 cache while they are multiplied.
enum { PANEL = TILE_VECTORS * LANES, SLAB = 512, BLOCK = 44 * TILE_ROWS };
const int panel_columns = PANEL;

typedef int32_t word __attribute__((may_alias));

typedef struct {
  const float *given;  // [count, inputs]
  word *rows;          // [count, stride]. In int8, a row's scale follows its `depth` words.
  const word *panels;
  float *out;  // [count, outputs]
  int64_t count, inputs, outputs, depth, stride, panel_count;
  int is_int8;
} Product;

// Scales each row so that its largest value is 127, and rounds it.
static void quantize(const void *job, int64_t first, int64_t end) {
  const Product p = *(const Product *)job;
  for (int64_t row = first; row < end; row++) {
    const float *restrict x = p.given + row * p.inputs;
    uint8_t *restrict bytes = (uint8_t *)(p.rows + row * p.stride);
    // Magnitudes sort as their bits do, and that puts a NaN above all.
    union { float value; int32_t bits; } largest = {1e-30f};
    int32_t most = largest.bits;
    for (int64_t n = 0; n < p.inputs; n++) {
      int32_t bits = ((const word *)x)[n] & INT32_MAX;
      most = bits > most ? bits : most;
    }
    largest.bits = most;
    float factor = 127 / largest.value, scale = largest.value / 127;
    p.rows[row * p.stride + p.depth - 1] = 0;
    for (int64_t n = 0; n < p.inputs; n++) {
      union { float value; int32_t bits; } rounded = {x[n] * factor + ROUNDER};
      bytes[n] = (uint8_t)(rounded.bits + ROW_OFFSET);
    }
    memcpy(bytes + 4 * p.depth, &scale, sizeof scale);
  }
}

// Some rows of one panel's columns, over the words from `begin` to `end`.
typedef struct {
  const word *rows, *panel;
  float *out;
  int64_t begin, end, columns;
  const char *ahead;  // A share of the next slab, which this tile fetches from memory.
  int64_t ahead_step;
} Tile;

INLINE void copy_columns(void *to, const void *from, int64_t columns) {
  columns == PANEL ? memcpy(to, from, 4 * PANEL) : memcpy(to, from, 4 * columns);
}

// Between slabs, the sums wait in the output.
INLINE void multiply_tile(const Product *p, Tile t, const int rows, const int is_int8) {
  ints sums[TILE_ROWS][TILE_VECTORS], staged[TILE_VECTORS];
  UNROLLED for (int r = 0; r < rows; r++) {
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
      staged[v] = (ints){0};
      __builtin_prefetch(t.out + r * p->outputs + v * LANES, 1);
    }
    if (t.begin) copy_columns(staged, t.out + r * p->outputs, t.columns);
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = staged[v];
  }
  for (int64_t k = t.begin; k < t.end; k++, t.ahead += t.ahead_step) {
    __builtin_prefetch(t.ahead, 0, 2);
    __builtin_prefetch(t.ahead + t.ahead_step / 2, 0, 2);
    const ints *weights = (const ints *)(t.panel + k * PANEL);
    UNROLLED for (int r = 0; r < rows; r++) {
      ints x = (ints){0} + t.rows[r * p->stride + k];
      UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        sums[r][v] = is_int8 ? add_products(sums[r][v], x, weights[v])
                             : (ints)((floats)sums[r][v] + (floats)x * (floats)weights[v]);
      }
    }
  }
  const ints *tail = (const ints *)(t.panel + p->depth * PANEL);
  UNROLLED for (int r = 0; r < rows; r++) {
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
      staged[v] = sums[r][v];
      if (is_int8 && t.end == p->depth) {
        floats whole = __builtin_convertvector(staged[v] - ROW_OFFSET * tail[TILE_VECTORS + v], floats);
        floats scale = (floats)((ints){0} + t.rows[r * p->stride + p->depth]);
        staged[v] = (ints)(whole * scale * (floats)tail[v]);
      }
    }
    copy_columns(t.out + r * p->outputs, staged, t.columns);
  }
}

// The compiler keeps sums in registers only if it knows how many there are.
static void any_tile(const Product *p, const Tile *t, int rows) {
#define WITH_ROWS(n)                                                              \
  if (n <= TILE_ROWS && rows == n) {                                              \
    p->is_int8 ? multiply_tile(p, *t, n, 1) : multiply_tile(p, *t, n, 0);         \
  }
  WITH_ROWS(1) WITH_ROWS(2) WITH_ROWS(3) WITH_ROWS(4) WITH_ROWS(5) WITH_ROWS(6)
}

// An item is one block of rows times one panel.
static void multiply(const void *job, int64_t first, int64_t end) {
  const Product *p = job;
  for (int64_t item = first; item < end; item++) {
    int64_t top = item / p->panel_count * BLOCK, number = item % p->panel_count;
    int64_t rows = MIN(BLOCK, p->count - top), tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    Tile t = {.panel = p->panels + number * (p->depth + 2) * PANEL,
              .columns = MIN(PANEL, p->outputs - number * PANEL),
              .ahead_step = (4 * PANEL + tiles - 1) / tiles};
    for (; t.begin < p->depth; t.begin = t.end) {
      t.end = MIN(t.begin + SLAB, p->depth);
      t.ahead = (const char *)(t.panel + t.end * PANEL);
      for (int64_t tile = 0, row = top; tile < tiles; tile++) {
        int64_t next = top + rows * (tile + 1) / tiles;
        t.rows = p->rows + row * p->stride;
        t.out = p->out + row * p->outputs + number * PANEL;
        any_tile(p, &t, (int)(next - row));
        t.ahead += t.ahead_step * (t.end - t.begin);
        row = next;
      }
    }
  }
}

// From rows and panels, to their product. In int8, a second result holds the rounded rows.
XLA_FFI_Error *product(XLA_FFI_CallFrame *frame) {
  if (answers_a_query(frame)) return NULL;
  XLA_FFI_Buffer *x = argument(frame, 0), *panels = argument(frame, 1), *out = result(frame, 0);
  Product p = {.given = x->data, .rows = x->data, .panels = panels->data, .out = out->data,
               .count = x->dims[0], .inputs = x->dims[1], .outputs = out->dims[1],
               .depth = panels->dims[1] - 2, .stride = x->dims[1], .panel_count = panels->dims[0],
               .is_int8 = frame->rets.size > 1};
  if (p.is_int8) {
    p.rows = result(frame, 1)->data;
    p.stride = result(frame, 1)->dims[1];
    in_parallel(frame, quantize, &p, p.count, 4 * p.count * p.inputs / LANES);
  }
  // Reading a weight from memory takes as long as multiplying about 12 rows by it.
  int64_t operations = (p.count + 12) * p.depth * p.panel_count * TILE_VECTORS;
  in_parallel(frame, multiply, &p, (p.count + BLOCK - 1) / BLOCK * p.panel_count, operations);
  return NULL;
}
