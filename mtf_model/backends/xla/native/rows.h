// Makes and fills the rows of a KV cache without touching the cells that attention will not read.
// The system gives a page memory only once it is touched, so unused room costs nothing.
#pragma once
#include "calling.h"

// Returns an array as it was allocated.
XLA_FFI_Error *unset(XLA_FFI_CallFrame *frame) {
  answers_a_query(frame);
  return NULL;
}

// Returns the bytes in one index of an axis. Every dtype of a decoder's state has 4.
static int64_t bytes_after(const XLA_FFI_Buffer *array, int64_t axis) {
  int64_t bytes = 4;
  while (++axis < array->rank) bytes *= array->dims[axis];
  return bytes;
}

// Copies what two arrays have in common, from an axis on.
static void copy_part(const XLA_FFI_Buffer *array, char *to, const XLA_FFI_Buffer *source,
                      const char *from, int64_t axis) {
  int64_t rest = array->rank - axis;
  if (!memcmp(array->dims + axis, source->dims + axis, rest * sizeof(int64_t))) {
    memcpy(to, from, bytes_after(array, axis - 1));
    return;
  }
  int64_t to_step = bytes_after(array, axis), from_step = bytes_after(source, axis);
  for (int64_t n = 0; n < MIN(array->dims[axis], source->dims[axis]); n++) {
    copy_part(array, to + n * to_step, source, from + n * from_step, axis + 1);
  }
}

// The arguments are pairs of a source's row and its new place, which end at a negative one; whether
// to clear each array's row first; the sources; and the arrays, whose buffers are the results'.
XLA_FFI_Error *copy_rows(XLA_FFI_CallFrame *frame) {
  if (answers_a_query(frame)) return NULL;
  const int32_t *clears = argument(frame, 1)->data;
  for (int n = 0; n < frame->rets.size; n++) {
    const XLA_FFI_Buffer *source = argument(frame, 2 + n), *array = result(frame, n);
    for (const int32_t *pair = argument(frame, 0)->data; pair[0] >= 0; pair += 2) {
      char *to = (char *)array->data + pair[1] * bytes_after(array, 0);
      if (clears[n]) memset(to, 0, bytes_after(array, 0));
      copy_part(array, to, source, (char *)source->data + pair[0] * bytes_after(source, 0), 1);
    }
  }
  return NULL;
}
