/* Branches. Where a warp's lanes part, those at the earliest instruction go first, and lanes that
 * come to the same one join again. */
#include "decoder.h"

static void send(Warp *warp, Lanes lanes, unsigned to) {
  FOR_LANES(lane, lanes) warp->next_of[lane] = to;
}

/* Every live lane must have been sent somewhere. */
static void choose_lanes(Warp *warp) {
  Lanes ready = warp->alive & ~warp->parked;
  warp->next = UINT32_MAX;
  warp->active = 0;
  FOR_LANES(lane, ready ? ready : warp->alive)
    if (warp->next_of[lane] < warp->next) warp->next = warp->next_of[lane];
  FOR_LANES(lane, warp->alive) warp->active |= (Lanes)(warp->next_of[lane] == warp->next) << lane;
  warp->parked &= ~warp->active;
}

/* For an instruction of the whole warp, which was just fetched. A compiler may have put the other
 * lanes' path after it, so they run first, until they come here or wait elsewhere. */
bool waits_for_other_lanes(Warp *warp) {
  Lanes others = warp->alive & ~warp->active, here = 0;
  FOR_LANES(lane, others) here |= (Lanes)(warp->next_of[lane] == warp->next - 1) << lane;
  if (!here && !(others & ~warp->parked)) return false;
  send(warp, warp->active, warp->next - 1);
  if (!here) warp->parked |= warp->active;
  choose_lanes(warp);
  return true;
}

static Next join(Warp *warp, const Instruction *in, Lanes lanes) {
  if (warp->active == warp->alive) return GO_ON;
  send(warp, warp->active, warp->next - 1);
  unsigned here = warp->next - 1;
  choose_lanes(warp);
  warp->next += warp->next == here;
  return GO_ON;
}

static Next branch(Warp *warp, const Instruction *in, Lanes lanes) {
  if (lanes == warp->alive) {
    warp->next = in->number;
    return GO_ON;
  }
  send(warp, warp->active, warp->next);
  send(warp, lanes, in->number);
  choose_lanes(warp);
  return GO_ON;
}

typedef struct {
  int count;
  int64_t targets[];
} JumpTable;

static Next branch_by_index(Warp *warp, const Instruction *in, Lanes lanes) {
  const JumpTable *table = in->form;
  send(warp, warp->active, warp->next);
  FOR_LANES(lane, lanes) {
    uint32_t index = warp->rows[in->a][lane];
    if (index >= (uint32_t)table->count)
      stop(TRAPPED, in->line, "it jumps past the end of a table");
    warp->next_of[lane] = table->targets[index];
  }
  choose_lanes(warp);
  return GO_ON;
}

static Next end_threads(Warp *warp, const Instruction *in, Lanes lanes) {
  if ((warp->alive &= ~lanes)) {
    send(warp, warp->active, warp->next);
    choose_lanes(warp);
    return GO_ON;
  }
  Block *block = warp->block;
  block->live_warps--;
  for (size_t i = 0; i < COUNT(block->barriers); i++)
    release_if_complete(&block->barriers[i], block->live_warps);
  release_if_complete(&block->cluster->barrier, --block->cluster->live_warps);
  return YIELD;
}

static Next trap(Warp *warp, const Instruction *in, Lanes lanes) {
  stop(TRAPPED, in->line, "it reaches a trap");
}

static Next pause_warp(Warp *warp, const Instruction *in, Lanes lanes) { return YIELD; }

/* Whether a straight run of code ends here. The targets are labels until they are resolved. */
bool jumps_to(const Instruction *in, int64_t **targets, int *count) {
  *count = 0;
  if (in->execute == branch) {
    *targets = (int64_t *)&in->number;
    *count = 1;
  } else if (in->execute == branch_by_index) {
    *targets = ((JumpTable *)in->form)->targets;
    *count = ((JumpTable *)in->form)->count;
  }
  return *count || in->execute == join;
}

/* Most labels are only there for debuggers. */
void emit_label(int label) {
  const char *name = decoder.at[-2].name->text;
  decoder.labels.items[label] = decoder.program->code.count;
  if (strncmp(name, "$L__tmp", 7)) emit(join);
}

void emit_branch(int label) { emit(branch)->number = label; }
void emit_exit(void) { emit(end_threads); }
void emit_pause(void) { emit(pause_warp); }

DECODER(decode_branch, "bra") {
  ignore("uni");
  if (OPERAND(0).kind != LABEL) unsupported();
  emit_branch(OPERAND(0).number);
}

DECODER(decode_indexed_branch, "brx") {
  ignore("uni idx");
  Operand labels = OPERAND(1);
  if (labels.kind != GROUP) unsupported();
  JumpTable *table = malloc(sizeof *table + labels.count * sizeof *table->targets);
  table->count = labels.count;
  for (int i = 0; i < labels.count; i++) table->targets[i] = labels.items[i].number;
  Register index = source(OPERAND(0), U32);
  Instruction *in = emit(branch_by_index);
  in->a = index;
  in->form = table;
}

DECODER(decode_return, "ret") {
  ignore("uni");
  if (decoder.return_label < 0)
    emit_exit();
  else
    emit_branch(decoder.return_label);
}

DECODER(decode_exit, "exit") { emit_exit(); }
DECODER(decode_trap, "trap") { emit(trap); }
DECODER(decode_sleep, "nanosleep") { emit_pause(); }

/* They order accesses, or steer caches and registers. */
DECODER(decode_hint, "fence membar prefetch prefetchu griddepcontrol setmaxnreg createpolicy") {
  ignore_all();
}
