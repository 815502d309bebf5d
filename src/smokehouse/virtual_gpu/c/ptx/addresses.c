/* From a kernel's address to the host's memory. Every access is checked here. */
#include "decoder.h"

static bool holds(Span span, uint64_t address, size_t size) {
  return size <= span.size && address - span.start <= span.size - size;
}

static Span find_allocation(uint64_t address) {
  Span parameters = {(uintptr_t)run.grid->parameters, run.program->parameter_bytes};
  if (holds(parameters, address, 1)) return parameters;
  for (size_t i = 0; i < run.program->variables.count; i++)
    if (holds(run.program->variables.items[i], address, 1)) return run.program->variables.items[i];
  return run.grid->allocation_at(address);
}

static Span allocation_at(uint64_t address) {
  for (unsigned i = 0; i < run.known_count && i < COUNT(run.known); i++)
    if (address - run.known[i].start < run.known[i].size) return run.known[i];
  return run.known[run.known_count++ % COUNT(run.known)] = find_allocation(address);
}

/* Memory that was mapped piece by piece is several allocations in a row. */
static bool is_allocated(uint64_t address, size_t size) {
  for (uint64_t end = address + size; address < end;) {
    Span span = allocation_at(address);
    if (!span.size) return false;
    address = span.start + span.size;
  }
  return address >= size;
}

uint64_t address_in(const Warp *warp, const Instruction *in, unsigned lane) {
  return (in->has_wide_address ? wide_value(warp, in->a, lane) : warp->rows[in->a][lane]) +
         in->number;
}

static void __attribute__((noreturn)) refuse_access(const Warp *warp, const Instruction *in,
                                                    unsigned lane, Ending ending,
                                                    const char *memory, uint64_t address,
                                                    size_t size) {
  Shape block = warp->block->id;
  stop(ending, in->line, "thread %u of block (%u, %u, %u) accesses %zu bytes at 0x%lx, %s %s",
       warp->number * WARP + lane, block.x, block.y, block.z, size, address,
       ending == MISALIGNED ? "which is not aligned, in" : "which is outside", memory);
}

char *locate(Warp *warp, const Instruction *in, unsigned lane, Space space, uint64_t address,
             size_t size, size_t alignment) {
  if (space == GENERIC) {
    uint64_t window = address >> 32 << 32;
    space = window == SHARED_WINDOW ? SHARED : window == LOCAL_WINDOW ? LOCAL : GLOBAL;
  }
  char *place = NULL;
  const char *memory = "the card's allocated memory";
  if (space == SHARED) {
    memory = "its shared memory";
    address = (uint32_t)address;
    uint32_t rank = address >> RANK_SHIFT, offset = address & ((1 << RANK_SHIFT) - 1);
    if (rank < run.blocks && offset + size <= run.shared_bytes)
      place = warp->block->cluster->blocks[rank].shared + offset;
  } else if (space == LOCAL) {
    memory = "its local memory";
    address = (uint32_t)address;
    if (address + size <= run.program->local_bytes)
      place = warp->local + lane * run.program->local_bytes + address;
  } else if (is_allocated(address, size)) {
    place = (char *)address;
  }
  if (!place) refuse_access(warp, in, lane, OUTSIDE_MEMORY, memory, address, size);
  if (address & (alignment - 1)) refuse_access(warp, in, lane, MISALIGNED, memory, address, size);
  return place;
}

/* Nearly always the lanes stay within one piece of memory, and their addresses differ only in the
 * low half. They are then checked all at once. */
void locate_all(Warp *warp, const Instruction *in, Lanes lanes, size_t size,
                char **restrict places) {
  const uint32_t *restrict low = warp->rows[in->a];
  const uint32_t *restrict high =
      warp->rows[in->has_wide_address && in->space != SHARED ? in->a + 1 : 0];
  unsigned first = __builtin_ctz(lanes);
  uint64_t address = address_in(warp, in, first);
  Span span = {0};
  if (in->space == GLOBAL) span = allocation_at(address);
  if (in->space == SHARED) {
    span = (Span){(uintptr_t)warp->block->shared, run.shared_bytes};
    address = span.start + (uint32_t)address - (warp->block->rank << RANK_SHIFT);
  }
  if (holds(span, address, size) && !(address & (size - 1))) {
    uint64_t before = address - span.start, after = span.size - size - before;
    uint32_t own = low[first], own_high = high[first], unaligned = size - 1;
    uint32_t least = before < own ? own - before : 0,
             most = after < UINT32_MAX - own ? own + after : UINT32_MAX;
    Row is_stray;
    for (int lane = 0; lane < WARP; lane++)
      is_stray[lane] = -((low[lane] - least > most - least) |
                         (((high[lane] ^ own_high) | ((low[lane] ^ own) & unaligned)) != 0));
    for (int lane = 0; lane < WARP; lane++) places[lane] = (char *)(address - own + low[lane]);
    if (!(lanes_where(is_stray) & lanes)) return;
  }
  FOR_LANES(lane, lanes)
    places[lane] = locate(warp, in, lane, in->space, address_in(warp, in, lane), size, size);
}

/* For a store to global memory that is about to be made. A float's zero may have a sign. */
void note_store(const void *place, const void *bytes, size_t size) {
  uint8_t old = 0, new = 0;
  for (size_t i = 0; i < size; i++)
    old |= ((const uint8_t *)place)[i], new |= ((const uint8_t *)bytes)[i];
  run.has_overwritten |= old & 0x7F;
  ++*(new & 0x7F ? &run.others_stored : &run.zeros_stored);
}

DECODER(decode_address_conversion, "cvta") {
  bool is_from_generic = take("to");
  Space space = take_space();
  Register address = source(OPERAND(1), TYPE(0));
  if (space != GLOBAL && TYPE(0) == U64) {
    address = compute("extend", U32, address, 0, 0);
    if (!is_from_generic)
      address = compute("or", U64, address,
                        constant(space == SHARED ? SHARED_WINDOW : LOCAL_WINDOW, U64), 0);
  }
  assign(target(OPERAND(0), TYPE(0)), address, TYPE(0));
}

/* The same place in another block's shared memory. */
DECODER(decode_peer_address, "mapa") {
  ignore("shared::cluster");
  Type type = TYPE(0);
  Register rank = compute("shl", type, source(OPERAND(2), type), constant(RANK_SHIFT, U32), 0);
  Register field = constant(0xFFu << RANK_SHIFT, type);
  assign(target(OPERAND(0), type), compute("blend", type, rank, source(OPERAND(1), type), field),
         type);
}
