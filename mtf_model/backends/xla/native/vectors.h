// The few vector operations that differ between instruction sets.
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))

// A tile of a product has TILE_ROWS by TILE_VECTORS sums, which is what the registers can hold.
#ifdef __AVX512BW__
enum { LANES = 16, TILE_ROWS = 6, TILE_VECTORS = 4 };
#elif defined(__AVX2__) && defined(__FMA__)
enum { LANES = 8, TILE_ROWS = 5, TILE_VECTORS = 2 };
#else
#error "The kernels need AVX2 and FMA."
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE floats where(ints condition, floats a, floats b) {
  return (floats)((condition & (ints)a) | (~condition & (ints)b));
}

// `add_products` adds four products of bytes to each lane. A byte of `row` is an int8 plus
// ROW_OFFSET. Without VNNI, the row's signs move to the weights, since one factor must be unsigned,
// and two products of at most 127 * 127 are added in 16 bits, which they cannot overflow.
#if defined(__AVX512BW__) && defined(__AVX512VNNI__)
enum { ROW_OFFSET = 128 };

INLINE ints add_products(ints sums, ints row, ints weights) {
  return (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)row, (__m512i)weights);
}
#elif defined(__AVX512BW__)
enum { ROW_OFFSET = 0 };

INLINE ints add_products(ints sums, ints row, ints weights) {
  __m512i x = (__m512i)row, w = (__m512i)weights;
  __m512i signed_weights = _mm512_mask_sub_epi8(w, _mm512_movepi8_mask(x), (__m512i){0}, w);
  __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(x), signed_weights);
  return sums + (ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
}
#else
enum { ROW_OFFSET = 0 };

INLINE ints add_products(ints sums, ints row, ints weights) {
  __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)row),
                                       _mm256_sign_epi8((__m256i)weights, (__m256i)row));
  return sums + (ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
#endif

// `pair_sums` returns the sums of neighbouring lanes: first a's, then b's.
#ifdef __AVX512BW__
INLINE floats pair_sums(floats a, floats b) {
  const ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return _mm512_permutex2var_ps(a, (__m512i)even, b) +
         _mm512_permutex2var_ps(a, (__m512i)(even + 1), b);
}

INLINE int is_any(ints x) { return _mm512_test_epi32_mask((__m512i)x, (__m512i)x) != 0; }
#else
INLINE floats pair_sums(floats a, floats b) {
  return (floats)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(a, b), _MM_SHUFFLE(3, 1, 2, 0));
}

INLINE int is_any(ints x) { return !_mm256_testz_si256((__m256i)x, (__m256i)x); }
#endif

// Adding this to a small float rounds it to an integer, which is then the sum's low bits.
static const float ROUNDER = 0x1.8p23f;
