// What a kernel needs of XLA's foreign function interface: its buffers, and its threads.
#pragma once
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "vectors.h"
#include "xla/ffi/api/c_api.h"

// Waking a thread costs about as much as this many vector operations.
enum { WORK_WORTH_A_THREAD = 30000, PIECES_FOR_A_THREAD = 4, SPINS_BEFORE_YIELDING = 2000 };

// The number of programs that run side by side, and so share the cores. Python sets it.
atomic_int side_by_side;

INLINE XLA_FFI_Buffer *argument(XLA_FFI_CallFrame *frame, int n) { return frame->args.args[n]; }
INLINE XLA_FFI_Buffer *result(XLA_FFI_CallFrame *frame, int n) { return frame->rets.rets[n]; }

// XLA first calls a kernel only to ask what version of the interface it was compiled with.
static int answers_a_query(XLA_FFI_CallFrame *frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) {
    return 0;
  }
  XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
  metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL,
                                                XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
  metadata->traits = 0;
  return 1;
}

typedef void Work(const void *job, int64_t first, int64_t end);

// A helper may wake after the kernel has returned, so the last user frees this.
typedef struct {
  Work *work;
  const void *job;
  int64_t count, pieces;
  atomic_long taken, done, users;
} Shared;

static void take_pieces(Shared *s) {
  for (int64_t piece; (piece = s->taken++) < s->pieces; s->done++) {
    s->work(s->job, s->count * piece / s->pieces, s->count * (piece + 1) / s->pieces);
  }
}

static void release(Shared *shared) {
  if (--shared->users == 0) free(shared);
}

static void help(void *shared) {
  take_pieces(shared);
  release(shared);
}

static int succeeded(XLA_FFI_CallFrame *frame, XLA_FFI_Error *error) {
  XLA_FFI_Error_Destroy_Args args = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, NULL, error};
  if (error) frame->api->XLA_FFI_Error_Destroy(&args);
  return !error;
}

static int64_t threads_for(XLA_FFI_CallFrame *frame, int64_t operations) {
  int64_t threads = 1, programs = side_by_side;
  XLA_FFI_ThreadPool_NumThreads_Args args = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, NULL,
                                             frame->ctx, &threads};
  if (!succeeded(frame, frame->api->XLA_FFI_ThreadPool_NumThreads(&args))) return 1;
  return MIN(threads / (programs > 1 ? programs : 1), operations / WORK_WORTH_A_THREAD);
}

// Does `count` items of work. The caller takes part, so it never waits for a thread to be free.
static void in_parallel(XLA_FFI_CallFrame *frame, Work *work, const void *job, int64_t count,
                        int64_t operations) {
  int64_t threads = threads_for(frame, operations);
  threads = MIN(threads, count);
  Shared *shared = threads > 1 ? malloc(sizeof(Shared)) : NULL;
  if (!shared) {
    work(job, 0, count);
    return;
  }
  *shared = (Shared){work, job, count, MIN(count, threads * PIECES_FOR_A_THREAD), 0, 0, threads};
  XLA_FFI_ThreadPool_Schedule_Args args = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, NULL,
                                           frame->ctx, help, shared};
  while (--threads) {
    if (!succeeded(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&args))) shared->users--;
  }
  take_pieces(shared);
  for (int64_t spins = 0; shared->done < shared->pieces; spins++) {
    spins < SPINS_BEFORE_YIELDING ? _mm_pause() : (void)sched_yield();
  }
  release(shared);
}
