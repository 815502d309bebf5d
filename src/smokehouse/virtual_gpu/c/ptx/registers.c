/* Registers. PTX has a new one for each value, so those that are never needed at the same time
 * are given one row. That keeps a warp's rows in the processor's cache. */
#include "decoder.h"

Register new_register(int rows, int role) {
  Register first = decoder.rows.count;
  APPEND(decoder.rows, role);
  if (rows == 2) APPEND(decoder.rows, UPPER_HALF);
  return first;
}

Register constant(uint64_t value, Type type) {
  int rows = 1 + is_wide(type);
  char text[40];
  if (rows == 1) value = (uint32_t)value;
  Name *name = name_for(text, sprintf(text, "#%d %lx", rows, value));
  if (!name->symbol) {
    name->symbol = scratch(sizeof(Symbol));
    Register row = name->symbol->meaning.row = new_register(rows, PRESET);
    for (int i = 0; i < rows; i++)
      APPEND(decoder.program->constants, (Preset){row + i, value >> 32 * i});
  }
  return name->symbol->meaning.row;
}

/* Each has an upper half, which is the next special register or zero. */
Register special_register(const char *name) {
  Program *program = decoder.program;
  int special = special_named(name);
  if (special < 0) return 0;
  for (size_t i = 0; i < program->specials.count; i++)
    if (program->specials.items[i].value == (uint32_t)special)
      return program->specials.items[i].row;
  Register row = new_register(2, PRESET);
  APPEND(program->specials, (Preset){row, special});
  if (!strcmp(name, "parameters")) APPEND(program->specials, (Preset){row + 1, special + 1});
  return row;
}

typedef struct {
  int64_t first, last; /* the instructions that need it; `first` is -1 if none does */
  Register place;
  Register next_to_start, next_to_end; /* at the same instruction */
} Life;

static Life *lives;

static bool is_upper_half(Register row) {
  return row < decoder.rows.count && decoder.rows.items[row] == UPPER_HALF;
}

static void for_operands(Instruction *in, void (*visit)(Register *, int64_t), int64_t at) {
  Register *own[] = {&in->guard, &in->d, &in->a, &in->b, &in->c};
  for (size_t i = 0; i < COUNT(own); i++) visit(own[i], at);
  for (int i = 0; i < in->count; i++) visit(&in->list[i], at);
}

static void note_use(Register *row, int64_t at) {
  Life *life = &lives[*row - is_upper_half(*row)];
  if (life->first < 0) life->first = at;
  life->last = at;
}

static void move_to_place(Register *row, int64_t unused) {
  *row = lives[*row - is_upper_half(*row)].place + is_upper_half(*row);
}

/* A value that outlives a straight run of code inside a loop is needed in all of the loop.
 * Loops that overlap count as one, since a compiler may move a part of a loop to the kernel's end.
 */
static void extend_over_loops(void) {
  const Program *program = decoder.program;
  int64_t length = program->code.count, *targets;
  int64_t *run_of = scratch(length * sizeof *run_of), *loop_end = scratch(length * sizeof *run_of);
  int64_t *loop_start = scratch(length * sizeof *run_of);
  for (int64_t at = 0, run_number = 0; at < length; at++) {
    int count = 0;
    run_of[at] = run_number += jumps_to(&program->code.items[at], &targets, &count);
    for (int i = 0; i < count; i++)
      if (targets[i] <= at) loop_end[targets[i]] = at;
  }
  for (int64_t start = 0; start < length;) {
    int64_t end = start;
    for (int64_t at = start; at <= end; at++)
      if (loop_end[at] > end) end = loop_end[at];
    for (int64_t at = start; at <= end; at++) loop_start[at] = start, loop_end[at] = end;
    start = end + 1;
  }
  for (Life *life = lives; life < lives + decoder.rows.count; life++) {
    if (life->first < 0 || run_of[life->first] == run_of[life->last]) continue;
    life->first = loop_start[life->first];
    life->last = loop_end[life->last];
  }
}

static void choose_places(void) {
  Program *program = decoder.program;
  Register *starting = scratch(program->code.count * sizeof *starting);
  Register *ending = scratch(program->code.count * sizeof *ending);
  for (Register row = 0; row < decoder.rows.count; row++) {
    Life *life = &lives[row];
    if (decoder.rows.items[row] == PRESET) {
      life->place = program->rows;
      program->rows += 1 + is_upper_half(row + 1);
    } else if (life->first >= 0) {
      life->next_to_start = starting[life->first], starting[life->first] = row;
      life->next_to_end = ending[life->last], ending[life->last] = row;
    }
  }
  LIST(Register) unused[2] = {0}; /* single rows, and pairs */
  for (size_t at = 0; at < program->code.count; at++) {
    for (Register row = starting[at]; row; row = lives[row].next_to_start) {
      bool is_pair = is_upper_half(row + 1);
      if (unused[is_pair].count) {
        lives[row].place = unused[is_pair].items[--unused[is_pair].count];
      } else {
        lives[row].place = program->rows;
        program->rows += 1 + is_pair;
      }
    }
    for (Register row = ending[at]; row; row = lives[row].next_to_end)
      APPEND(unused[is_upper_half(row + 1)], lives[row].place);
  }
  free(unused[0].items);
  free(unused[1].items);
}

void place_registers(void) {
  Program *program = decoder.program;
  lives = scratch(decoder.rows.count * sizeof *lives);
  for (size_t row = 0; row < decoder.rows.count; row++) lives[row].first = -1;
  for (size_t at = 0; at < program->code.count; at++)
    for_operands(&program->code.items[at], note_use, at);
  extend_over_loops();
  choose_places();
  for (size_t at = 0; at < program->code.count; at++)
    for_operands(&program->code.items[at], move_to_place, at);
  for (size_t i = 0; i < program->constants.count; i++)
    move_to_place(&program->constants.items[i].row, 0);
  for (size_t i = 0; i < program->specials.count; i++)
    move_to_place(&program->specials.items[i].row, 0);
}
