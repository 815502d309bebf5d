/* The registers that tell a thread where it is. Those with no % are our own. */
#include "machine.h"

enum { TID, NTID, CTAID, NCTAID, CLUSTERID, NCLUSTERID, CLUSTER_CTAID, CLUSTER_NCTAID, SHAPES };
static const char *const SHAPE_NAMES[] = {
    "%tid",       "%ntid",       "%ctaid",         "%nctaid",
    "%clusterid", "%nclusterid", "%cluster_ctaid", "%cluster_nctaid",
};

enum {
  LANE = 3 * SHAPES, WARP_NUMBER, MULTIPROCESSOR, RANK, RANKS, MASK_EQ, MASK_LT, MASK_LE, MASK_GT,
  MASK_GE, DYNAMIC_SIZE, SHARED_START, DYNAMIC_START, PARAMETERS_LOW, PARAMETERS_HIGH
};
static const char *const SCALAR_NAMES[] = {
    "%laneid", "%warpid", "%smid", "%cluster_ctarank", "%cluster_nctarank", "%lanemask_eq",
    "%lanemask_lt", "%lanemask_le", "%lanemask_gt", "%lanemask_ge", "%dynamic_smem_size",
    "shared", "dynamic_shared", "parameters",
};

int special_named(const char *name) {
  for (int i = 0; i < SHAPES; i++) {
    size_t length = strlen(SHAPE_NAMES[i]);
    if (strncmp(name, SHAPE_NAMES[i], length) || name[length] != '.') continue;
    if (name[length + 1] >= 'x' && name[length + 1] <= 'z') return 3 * i + name[length + 1] - 'x';
  }
  for (size_t i = 0; i < COUNT(SCALAR_NAMES); i++)
    if (!strcmp(name, SCALAR_NAMES[i])) return LANE + i;
  return -1;
}

static Shape special_shape(const Warp *warp, int which, unsigned lane) {
  Shape block = run.grid->block, grid = run.grid->grid, cluster = run.grid->cluster;
  unsigned thread = warp->number * WARP + lane;
  switch (which) {
    case TID:
      return (Shape){thread % block.x, thread / block.x % block.y, thread / block.x / block.y};
    case NTID: return block;
    case CTAID: return warp->block->id;
    case NCTAID: return grid;
    case CLUSTERID: return warp->block->cluster->id;
    case NCLUSTERID: return (Shape){grid.x / cluster.x, grid.y / cluster.y, grid.z / cluster.z};
    case CLUSTER_CTAID: return warp->block->id_in_cluster;
    default: return cluster;
  }
}

static uint32_t special_value(const Warp *warp, int special, unsigned lane) {
  if (special < LANE) {
    Shape shape = special_shape(warp, special / 3, lane);
    return (unsigned[]){shape.x, shape.y, shape.z}[special % 3];
  }
  uint32_t own = 1u << lane, shared = warp->block->rank << RANK_SHIFT;
  switch (special) {
    case LANE: return lane;
    case WARP_NUMBER: return warp->number;
    case MULTIPROCESSOR: return warp->block->rank;
    case RANK: return warp->block->rank;
    case RANKS: return run.blocks;
    case MASK_EQ: return own;
    case MASK_LT: return own - 1;
    case MASK_LE: return own | (own - 1);
    case MASK_GT: return ~(own | (own - 1));
    case MASK_GE: return ~(own - 1);
    case DYNAMIC_SIZE: return run.grid->shared_memory;
    case SHARED_START: return shared;
    case DYNAMIC_START: return shared + round_up(run.program->shared_bytes, 1024);
    case PARAMETERS_LOW: return (uintptr_t)run.grid->parameters;
    default: return (uintptr_t)run.grid->parameters >> 32;
  }
}

void write_special(const Warp *warp, int special, Row row) {
  bool is_flat_thread = special == 3 * TID && run.grid->block.x == volume(run.grid->block);
  bool differs =
      special / 3 == TID || special == LANE || (special >= MASK_EQ && special <= MASK_GE);
  uint32_t first = special_value(warp, special, 0);
  for (unsigned lane = 0; lane < WARP; lane++) row[lane] = first + (is_flat_thread ? lane : 0);
  if (differs && !is_flat_thread)
    for (unsigned lane = 1; lane < WARP; lane++) row[lane] = special_value(warp, special, lane);
}
