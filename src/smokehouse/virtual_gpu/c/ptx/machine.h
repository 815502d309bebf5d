/* The machine that executes PTX. Source of all its semantics: the PTX ISA, version 9.0.
 *
 * An instruction runs for a whole warp at once. A register is a row with 32 bits for each lane. A
 * narrower value lies in the low bits, whatever the others hold. A 64-bit value takes two rows,
 * the low half first, and a predicate is 0 or ~0.
 */
#pragma once
#define _GNU_SOURCE
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "executor.h"

enum { WARP = 32 };
typedef uint32_t Row[WARP];
typedef uint32_t Register; /* the number of its first row. Rows 0 and 1 are always zero. */
typedef uint32_t Lanes;    /* a bit for each */

#define ALL_LANES UINT32_MAX
#define FOR_LANES(lane, lanes) \
  for (Lanes rest = (lanes), lane; rest && (lane = __builtin_ctz(rest), 1); rest &= rest - 1)

/* formats.c */

typedef enum {
  NO_TYPE, PRED, U8, S8, U16, S16, U32, S32, U64, S64,
  F16, BF16, TF32, F32, F64, E4M3, E5M2, E2M1, E2M3, E3M2, UE8M0, UE4M3, TYPE_COUNT
} Type;

typedef struct {
  const char *name;
  int bits;
  bool is_signed;
  int exponent_bits, mantissa_bits;
  uint32_t largest; /* the bits of the largest finite number */
  bool has_infinity;
} Format;

typedef enum { TO_NEAREST, TO_ZERO, DOWN, UP, TIES_AWAY } Rounding;

extern const Format FORMATS[TYPE_COUNT];
static inline bool is_float(Type type) { return type >= F16; }
static inline bool is_wide(Type type) { return FORMATS[type].bits == 64; }

#define REINTERPRET(name, To, From) \
  static inline To name(From value) { return (union { From from; To to; }){value}.to; }
REINTERPRET(float_of, float, uint32_t)
REINTERPRET(bits_of_float, uint32_t, float)
REINTERPRET(double_of, double, uint64_t)
REINTERPRET(bits_of_double, uint64_t, double)

/* Without branches, so that a loop over it becomes vector code. */
static inline float float_of_half(uint32_t bits) {
  uint32_t magnitude = bits & 0x7FFF, sign = (bits & 0x8000) << 16;
  uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 224u << 23 : 112u << 23);
  uint32_t subnormal = bits_of_float((int)magnitude * 0x1p-24f), is_small = -(magnitude < 0x400);
  return float_of(sign | (subnormal & is_small) | (normal & ~is_small));
}

float value_of(uint32_t bits, Type type);
uint32_t bits_for(double value, Type type, Rounding rounding, bool saturates);

/* A decoded kernel. */

typedef enum { GENERIC, GLOBAL, SHARED, LOCAL } Space;
typedef enum { GO_ON, YIELD } Next; /* whether the other warps get their turn */
typedef struct Warp Warp;
typedef struct Instruction Instruction;

/* An instruction either computes each lane by itself, or is executed with the whole machine. */
typedef void Compute(uint32_t *d, const uint32_t *a, const uint32_t *b, const uint32_t *c);
typedef Next Execute(Warp *warp, const Instruction *in, Lanes lanes);

struct Instruction {
  Compute *compute;
  Execute *execute;
  Register guard, d, a, b, c; /* An address is in `a`. */
  bool is_guard_negated, has_wide_result, has_wide_address, is_store, is_for_pair;
  bool needs_whole_warp; /* Lanes that have parted meet here. */
  uint8_t space, type, size, mode;
  uint16_t count;
  int line;
  int64_t number; /* an address's offset, or where a branch goes */
  Register *list; /* `count` further operands */
  const void *form;
};

typedef struct {
  Register row;
  uint32_t value;
} Preset;

typedef struct {
  size_t offset, size;
} Parameter;

struct Program {
  LIST(Instruction) code;
  LIST(Preset) constants;
  LIST(Preset) specials; /* The value says which special register it is. */
  LIST(Parameter) parameters;
  LIST(Span) variables;
  size_t rows, parameter_bytes, local_bytes, shared_bytes;
  bool computes_with_floats;
  uint64_t steps;     /* that all its runs have taken */
  uint64_t zero_runs; /* the last ones in a row that stored only zeros */
};

/* A running kernel. */

/* A generic address of shared or local memory lies in a window. The top byte of a shared address
 * is the rank of its block in the cluster. */
#define SHARED_WINDOW (1ULL << 56)
#define LOCAL_WINDOW (2ULL << 56)
enum { RANK_SHIFT = 24, TENSOR_LANES = 128, TENSOR_COLUMNS = 512 };

static inline uint32_t in_block(uint32_t address, unsigned rank) {
  return (address & ((1 << RANK_SHIFT) - 1)) | rank << RANK_SHIFT;
}

typedef struct {
  unsigned arrived, expected; /* warps; 0 expects all that have not ended */
  unsigned generation;
  unsigned votes, voters, last_votes, last_voters;
} Barrier;

typedef struct Cluster Cluster;

typedef struct {
  Cluster *cluster;
  Shape id, id_in_cluster;
  unsigned rank, live_warps;
  char *shared;
  Barrier barriers[16];
  uint32_t (*tensor_memory)[TENSOR_COLUMNS];
  unsigned tensor_columns; /* that are allocated */
  Warp *warps;
} Block;

struct Cluster {
  Shape id;
  unsigned live_warps;
  Barrier barrier;
  Block *blocks;
};

struct Warp {
  Row *rows;
  Block *block;
  char *local;
  unsigned number, next;       /* in its block; the instruction that the active lanes run next */
  Lanes alive, active, parked; /* The parked ones wait for the rest of the warp. */
  unsigned next_of[WARP];      /* for the lanes that are not active */
  const Barrier *barrier;      /* that it waits at, until that leaves this generation */
  unsigned generation, cluster_generation;
  bool has_waited_to_store;
};

/* run.c */

typedef struct {
  const Program *program;
  const Grid *grid;
  unsigned warps, blocks; /* of a block; of a cluster */
  size_t shared_bytes;
  Span known[32]; /* the allocations that were used last */
  unsigned known_count;
  uint64_t steps, polls, vain_waits;
  bool watches_stores, has_overwritten; /* something that was not zero */
  uint64_t zeros_stored, others_stored, blocks_needed;
} Run;

extern Run run;

void stop(Ending ending, int line, const char *format, ...)
    __attribute__((noreturn, format(printf, 3, 4)));

static inline uint64_t wide_value(const Warp *warp, Register row, unsigned lane) {
  return warp->rows[row][lane] | (uint64_t)warp->rows[row + 1][lane] << 32;
}

static inline Lanes lanes_where(const Row predicate) {
#define FOUR(n) 1u << (n), 2u << (n), 4u << (n), 8u << (n)
  static const Row BITS = {FOUR(0),  FOUR(4),  FOUR(8),  FOUR(12),
                           FOUR(16), FOUR(20), FOUR(24), FOUR(28)};
  Lanes lanes = 0;
  for (int lane = 0; lane < WARP; lane++) lanes |= predicate[lane] & BITS[lane];
  return lanes;
}

/* control.c */

bool waits_for_other_lanes(Warp *warp);

/* specials.c */

int special_named(const char *name); /* or -1 */
void write_special(const Warp *warp, int special, Row row);

/* addresses.c */

uint64_t address_in(const Warp *warp, const Instruction *in, unsigned lane);
char *locate(Warp *warp, const Instruction *in, unsigned lane, Space space, uint64_t address,
             size_t size, size_t alignment);
void locate_all(Warp *warp, const Instruction *in, Lanes lanes, size_t size,
                char **restrict places);
void note_store(const void *place, const void *bytes, size_t size);

/* memory.c */

typedef enum {
  ADD,
  MIN,
  MAX,
  AND,
  OR,
  XOR,
  INCREMENT,
  DECREMENT,
  EXCHANGE,
  COMPARE_AND_SWAP
} Reduction;

uint64_t reduced(Reduction reduction, Type type, uint64_t old, uint64_t given);

/* barriers.c */

void release_if_complete(Barrier *barrier, unsigned live_warps);
void signal_mbarrier(Warp *warp, const Instruction *in, uint32_t address, int arrivals, int bytes);

/* matrices.c */

enum { DEEPEST = 64, WIDEST = 256 }; /* the largest K and N of one product */

/* A matrix in shared memory. `swizzle` is the bytes of a row that are mixed, and 16 for none. */
typedef struct {
  uint32_t start, leading, stride, swizzle;
  bool is_transposed;
} Layout;

static inline uint32_t swizzled(uint32_t address, uint32_t swizzle) {
  return address ^ (address >> 7 & (swizzle / 16 - 1)) << 4;
}

Layout layout_of(uint64_t descriptor, uint32_t swizzle, bool is_transposed);
uint32_t element_at(const Block *block, const Instruction *in, Layout layout, int bits, int row,
                    int k);
void multiply_row(float *product, const float *a, const float (*b)[WIDEST], int depth, int width);
uint32_t accumulated(uint32_t sum, float product, Type type, bool saturates);
