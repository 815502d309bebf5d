/* The executor's entry points, and the order in which blocks and warps run. */
#include "decoder.h"

#include <fenv.h>
#include <setjmp.h>
#include <stdarg.h>

Run run;
static jmp_buf on_stop;
static Outcome *current_outcome;

void stop(Ending ending, int line, const char *format, ...) {
  *current_outcome = (Outcome){.ending = ending, .line = line};
  va_list values;
  va_start(values, format);
  vsnprintf(current_outcome->reason, sizeof current_outcome->reason, format, values);
  va_end(values);
  longjmp(on_stop, 1);
}

/* Decoding. */

static void resolve_labels(Program *program) {
  for (size_t at = 0; at < program->code.count; at++) {
    int64_t *targets;
    int count;
    jumps_to(&program->code.items[at], &targets, &count);
    for (int i = 0; i < count; i++) targets[i] = decoder.labels.items[targets[i]];
  }
}

static Program *decode(const char *ptx, const char *kernel, Outcome *outcome) {
  *(current_outcome = outcome) = (Outcome){.ending = FINISHED};
  decoder = (Decoder){.program = calloc(1, sizeof(Program)), .return_label = -1};
  decoder.statement.opcode = "of a declaration";
  if (!setjmp(on_stop)) {
    new_register(2, PRESET);
    decoder.carry = new_register(1, ORDINARY);
    decode_kernel(read_tokens(ptx), kernel);
    resolve_labels(decoder.program);
    place_registers();
    decoder.program->local_bytes = round_up(decoder.program->local_bytes, 16);
  }
  forget_text();
  free(decoder.rows.items);
  free(decoder.labels.items);
  return outcome->ending == FINISHED ? decoder.program : NULL;
}

static size_t size_of_parameters(const Program *program) { return program->parameter_bytes; }

static void pack_parameters(const Program *program, void **arguments, char *parameters) {
  for (size_t i = 0; i < program->parameters.count; i++)
    memcpy(parameters + program->parameters.items[i].offset, arguments[i],
           program->parameters.items[i].size);
}

/* A warp runs until it yields. */

static void compute_some(Row *rows, const Instruction *in, Lanes lanes) {
  Row results[2];
  in->compute(results[0], rows[in->a], rows[in->b], rows[in->c]);
  for (int half = 0; half <= in->has_wide_result; half++) {
    uint32_t *row = rows[in->d + half];
    for (uint32_t lane = 0; lane < WARP; lane++) {
      uint32_t is_written = -(lanes >> lane & 1);
      row[lane] = (results[half][lane] & is_written) | (row[lane] & ~is_written);
    }
  }
}

static void run_warp(Warp *warp) {
  const Instruction *code = run.program->code.items, *in = &code[warp->next];
  Row *rows = warp->rows;
  for (uint64_t steps = 1;; steps++) {
    Lanes lanes = warp->active;
    if (in->guard) lanes &= lanes_where(rows[in->guard]) ^ -(Lanes)in->is_guard_negated;
    if (in->compute) {
      if (lanes == ALL_LANES)
        in->compute(rows[in->d], rows[in->a], rows[in->b], rows[in->c]);
      else if (lanes)
        compute_some(rows, in, lanes);
      in++;
      continue;
    }
    warp->next = in - code + 1;
    bool is_put_off = in->needs_whole_warp && waits_for_other_lanes(warp);
    if (!is_put_off && lanes && in->execute(warp, in, lanes) == YIELD) {
      run.steps += steps;
      return;
    }
    in = &code[warp->next];
  }
}

/* Clusters. Without any, each block is one. */

/* With room to spare, since a tensor core reads a whole word for the last byte. */
static void *zeroed(size_t size) {
  size = round_up(size, sizeof(Row)) + sizeof(Row);
  return memset(aligned_alloc(sizeof(Row), size), 0, size);
}

static Cluster *new_cluster(void) {
  const Program *program = run.program;
  Cluster *cluster = calloc(1, sizeof *cluster);
  cluster->blocks = calloc(run.blocks, sizeof(Block));
  for (Block *block = cluster->blocks; block < cluster->blocks + run.blocks; block++) {
    block->shared = zeroed(run.shared_bytes);
    block->warps = calloc(run.warps, sizeof(Warp));
    for (Warp *warp = block->warps; warp < block->warps + run.warps; warp++) {
      warp->rows = zeroed(program->rows * sizeof(Row));
      warp->local = calloc(WARP, program->local_bytes);
      for (size_t i = 0; i < program->constants.count; i++) {
        Preset preset = program->constants.items[i];
        for (int lane = 0; lane < WARP; lane++) warp->rows[preset.row][lane] = preset.value;
      }
    }
  }
  return cluster;
}

static void free_cluster(Cluster *cluster) {
  for (Block *block = cluster->blocks; block < cluster->blocks + run.blocks; block++) {
    for (unsigned i = 0; i < run.warps; i++)
      free(block->warps[i].rows), free(block->warps[i].local);
    free(block->warps), free(block->shared), free(block->tensor_memory);
  }
  free(cluster->blocks), free(cluster);
}

static Shape position_of(uint64_t number, Shape within) {
  return (Shape){number % within.x, number / within.x % within.y, number / within.x / within.y};
}

static void start_warp(Warp *warp, Block *block, unsigned number) {
  unsigned threads = volume(run.grid->block) - number * WARP;
  Lanes lanes = threads < WARP ? (1u << threads) - 1 : ALL_LANES;
  warp->block = block, warp->number = number;
  warp->next = warp->parked = 0, warp->barrier = NULL;
  warp->alive = warp->active = lanes;
  for (size_t i = 0; i < run.program->specials.count; i++) {
    Preset special = run.program->specials.items[i];
    write_special(warp, special.value, warp->rows[special.row]);
  }
}

static void start_cluster(Cluster *cluster, uint64_t number) {
  Shape grid = run.grid->grid, shape = run.grid->cluster;
  Shape id = position_of(number, (Shape){grid.x / shape.x, grid.y / shape.y, grid.z / shape.z});
  *cluster = (Cluster){.id = id, .live_warps = run.blocks * run.warps, .blocks = cluster->blocks};
  for (unsigned rank = 0; rank < run.blocks; rank++) {
    Block *block = &cluster->blocks[rank];
    Shape own = block->id_in_cluster = position_of(rank, shape);
    block->id = (Shape){id.x * shape.x + own.x, id.y * shape.y + own.y, id.z * shape.z + own.z};
    block->cluster = cluster, block->rank = rank;
    block->live_warps = run.warps, block->tensor_columns = 0;
    memset(block->barriers, 0, sizeof block->barriers);
    for (unsigned i = 0; i < run.warps; i++) start_warp(&block->warps[i], block, i);
  }
}

/* Each warp that is not at a barrier gets a turn. */
static void run_round(Cluster *cluster) {
  bool has_moved = false;
  for (Block *block = cluster->blocks; block < cluster->blocks + run.blocks; block++)
    for (Warp *warp = block->warps; warp < block->warps + run.warps; warp++) {
      if (!warp->alive || (warp->barrier && warp->barrier->generation == warp->generation))
        continue;
      warp->barrier = NULL;
      run_warp(warp);
      has_moved = true;
    }
  if (!has_moved) stop(LACKING, 0, "a kernel whose warps all wait for each other");
}

/* Models without weights. Nearly all their floats are zero, and stay so. A few blocks from across
 * a large grid run first, or only one once the kernel has long given nothing else. If all that
 * they store is zero over zero, the others are taken to do the same. If that is only most of it,
 * as when each layer quantizes zeros and gives them a scale, the kernel runs in full until it has
 * taken seconds. Its large grids are then cut short, and count as only launched. Any other kernel
 * runs in full. So does each that computes no floats, as those for indices and lengths, unless it
 * copies zeros at great cost.
 *
 * A server throws away what it computes as it warms up, so a large grid is then always cut short. */

enum { SAMPLES = 3, MOSTLY = 10, STREAK = 32 };
/* In instructions of a warp: what is left of one grid, and what all of a kernel's runs have taken.
 */
enum { SMALL_GRID = 200000, LARGE_GRID = 2000000, MUCH_USED = 10000000, ALLOWANCE = 400000000 };

static uint64_t cluster_in_turn(uint64_t turn, uint64_t count, bool samples) {
  if (!samples) return turn;
  if (turn < SAMPLES) return (uint64_t[]){0, count / 2, count - 1}[turn];
  return turn - 2 < count / 2 ? turn - 2 : turn - 1;
}

static bool is_rest_needless(uint64_t done, uint64_t count) {
  if (run.has_overwritten)
    run.blocks_needed = 2 * done + SAMPLES; /* A workspace may have old bytes. */
  run.has_overwritten = false;
  if (done < (run.program->zero_runs < STREAK ? SAMPLES : 1)) return false;
  uint64_t work_left = run.steps / done * (count - done);
  bool gives_zeros = run.zeros_stored && !run.others_stored;
  if (!run.program->computes_with_floats) {
    bool is_costly = work_left > SMALL_GRID && run.program->steps + work_left > MUCH_USED;
    run.watches_stores &= is_costly && gives_zeros;
    return run.watches_stores && done >= run.blocks_needed;
  }
  if (run.grid->is_warming_up && !gives_zeros && done >= SAMPLES && work_left > LARGE_GRID)
    stop(CUT_SHORT, 0, "its results are not used");
  if (!run.watches_stores) return false;
  run.watches_stores = run.others_stored * MOSTLY <= run.zeros_stored;
  if (!run.watches_stores || !run.zeros_stored || done < run.blocks_needed) return false;
  if (!run.others_stored) return work_left > SMALL_GRID || run.program->steps > MUCH_USED;
  if (work_left > LARGE_GRID && run.program->steps > ALLOWANCE)
    stop(CUT_SHORT, 0, "it takes too long");
  return false;
}

/* Clusters run one after the other. One that keeps polling memory may wait for a later one, so
 * that is then started beside it. */

enum { PATIENCE = 2000, MOST_RESIDENT = 1024 };
static Cluster *clusters[MOST_RESIDENT]; /* The first are running, and the rest are spare. */

static void run_clusters(void) {
  uint64_t count = volume(run.grid->grid) / run.blocks, turn = 0;
  bool samples = run.grid->is_weightless && count > SAMPLES;
  run.watches_stores = samples;
  for (unsigned running = 0; turn < count || running;) {
    if (!running && samples && is_rest_needless(turn, count)) return;
    if (turn < count && running < MOST_RESIDENT && (!running || run.polls > PATIENCE)) {
      if (!clusters[running]) clusters[running] = new_cluster();
      start_cluster(clusters[running++], cluster_in_turn(turn++, count, samples));
      run.polls = 0;
    }
    for (unsigned i = 0; i < running; i++) {
      Cluster *cluster = clusters[i];
      run_round(cluster);
      if (cluster->live_warps) continue;
      clusters[i] = clusters[--running];
      clusters[running] = cluster;
    }
  }
}

static void run_grid(Program *program, const Grid *grid, Outcome *outcome) {
  *(current_outcome = outcome) = (Outcome){.ending = FINISHED};
  run = (Run){.program = program, .grid = grid, .blocks = volume(grid->cluster)};
  run.warps = round_up(volume(grid->block), WARP) / WARP;
  run.shared_bytes = round_up(program->shared_bytes, 1024) + round_up(grid->shared_memory, 256);
  fenv_t callers; /* The program may flush subnormal numbers, or round another way. */
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  if (!setjmp(on_stop)) run_clusters();
  fesetenv(&callers);
  program->steps += run.steps;
  program->zero_runs = run.others_stored ? 0 : program->zero_runs + (run.zeros_stored > 0);
  for (Cluster **each = clusters; each < clusters + MOST_RESIDENT && *each; *each++ = NULL)
    free_cluster(*each);
}

__attribute__((visibility("default")))
const Executor ptx_executor = {decode, size_of_parameters, pack_parameters, run_grid};
