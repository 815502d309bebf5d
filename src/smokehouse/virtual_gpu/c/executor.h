/* What the card asks of the PTX executor in ptx/, which is a library of its own.
 * The executor knows nothing of the card's model or its driver, and runs one call at a time. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
  unsigned x, y, z;
} Shape;

static inline uint64_t volume(Shape shape) { return (uint64_t)shape.x * shape.y * shape.z; }

static inline uint64_t round_up(uint64_t value, uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* A growing array. */
#define LIST(Item) struct { Item *items; size_t count, room; }
#define APPEND(list, ...)                                                          \
  ({                                                                               \
    if ((list).count == (list).room) {                                             \
      (list).room = 2 * (list).room + 16;                                          \
      (list).items = realloc((list).items, (list).room * sizeof *(list).items);    \
    }                                                                              \
    (list).items[(list).count] = (__VA_ARGS__);                                    \
    &(list).items[(list).count++];                                                 \
  })

typedef struct Program Program; /* one kernel, decoded */

typedef struct {
  uint64_t start, size;
} Span;

typedef struct {
  Shape grid, block, cluster;
  size_t shared_memory;
  const char *parameters;
  Span (*allocation_at)(uint64_t address); /* empty where there is none */
  bool is_weightless, is_warming_up;       /* See "Models without weights" in run.c. */
} Grid;

typedef enum {
  FINISHED,
  CUT_SHORT,
  LACKING, /* an instruction, or a form of one */
  OUTSIDE_MEMORY,
  MISALIGNED,
  ASSERTION_FAILED,
  TRAPPED,
} Ending;

typedef struct {
  Ending ending;
  int line; /* of the PTX */
  char reason[600];
} Outcome;

typedef struct {
  Program *(*decode)(const char *ptx, const char *kernel, Outcome *outcome); /* or NULL */
  size_t (*size_of_parameters)(const Program *program);
  void (*pack_parameters)(const Program *program, void **arguments, char *parameters);
  void (*run)(Program *program, const Grid *grid, Outcome *outcome);
} Executor;

/* The 128 bytes of a CUtensorMap. NVIDIA does not document them, so this layout is our own. */
typedef struct {
  uint64_t address;
  uint64_t unused;     /* Triton clears a bit here, to get round a fault of some drivers. */
  uint64_t strides[4]; /* in bytes, from the second dimension on */
  uint32_t sizes[5], box[5], steps[5];
  uint8_t last_dimension, type; /* The types are numbered as in PTX's tensormap.replace. */
  uint8_t interleave, swizzle, fill;
  bool is_im2col;
} TensorMap;
