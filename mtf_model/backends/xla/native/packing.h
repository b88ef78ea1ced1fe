// Packs a weight into the panels that `product.h` reads.
#pragma once
#include "product.h"

typedef uint32_t bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Rounds a panel of floats, [inputs, PANEL], so that each column's largest value is 127.
static void round_panel(const floats *values, int64_t inputs, ints *panel) {
  int64_t depth = (inputs + 3) / 4;
  for (int v = 0; v < TILE_VECTORS; v++) {
    ints most = {0}, sum = {0};
    for (int64_t k = 0; k < inputs; k++) {
      ints magnitude = (ints)values[k * TILE_VECTORS + v] & INT32_MAX;
      most = (ints)where(magnitude > most, (floats)magnitude, (floats)most);
    }
    floats scale = (floats)most / 127, divisor = where(scale > 0, scale, (floats){0} + 1);
    for (int64_t k = 0; k < inputs; k++) {
      floats shifted = values[k * TILE_VECTORS + v] / divisor + ROUNDER;
      ints rounded = (ints)shifted - (ints)((floats){0} + ROUNDER);
      sum += rounded;
      panel[k / 4 * TILE_VECTORS + v] |= (ints)((bits)(rounded & 0xff) << (int)(k % 4 * 8));
    }
    panel[depth * TILE_VECTORS + v] = (ints)scale;
    panel[(depth + 1) * TILE_VECTORS + v] = sum;
  }
}

// `matrix` is [outputs, inputs] with these strides, and `panels` starts as zeros. To round to int8,
// give `staging`, which is [inputs, PANEL] of zeros.
void pack(const float *matrix, int64_t outputs, int64_t inputs, int64_t output_stride,
          int64_t input_stride, word *panels, float *staging) {
  int64_t depth = staging ? (inputs + 3) / 4 : inputs, together = output_stride == 1 ? PANEL : 8;
  for (int64_t first = 0; first < outputs; first += PANEL, panels += (depth + 2) * PANEL) {
    float *values = staging ? staging : (float *)panels;
    int64_t columns = MIN(PANEL, outputs - first);
    // Rows that are far apart evict each other from the cache, so only a few are read at a time.
    for (int64_t left = 0; left < columns; left += together) {
      int64_t right = MIN(left + together, columns);
      for (int64_t k = 0; k < inputs; k++) {
        const float *from = matrix + first * output_stride + k * input_stride;
        for (int64_t n = left; n < right; n++) values[k * PANEL + n] = from[n * output_stride];
      }
    }
    if (staging) round_panel((const floats *)staging, inputs, (ints *)panels);
  }
}
