/* Blackwell's tcgen05: tensor memory, and the products that are summed there.
 * An address has a lane in its upper half, and a column of 32 bits in its lower. */
#include "decoder.h"

static uint32_t *cell(Block *block, const Instruction *in, uint32_t address, int lane, int column) {
  unsigned at_lane = (address >> 16) + lane, at_column = (address & 0xFFFF) + column;
  if (at_lane >= TENSOR_LANES || at_column >= block->tensor_columns)
    stop(OUTSIDE_MEMORY, in->line,
         "it accesses lane %u of column %u, which is outside its tensor memory", at_lane,
         at_column);
  return &block->tensor_memory[at_lane][at_column];
}

static Next allocate_columns(Warp *warp, const Instruction *in, Lanes lanes) {
  Block *block = warp->block;
  unsigned lane = __builtin_ctz(lanes), count = warp->rows[in->b][lane];
  if (block->tensor_columns + count > TENSOR_COLUMNS)
    stop(LACKING, in->line, "tensor memory that is freed and used again");
  if (!block->tensor_memory)
    block->tensor_memory = calloc(TENSOR_LANES, sizeof *block->tensor_memory);
  *(uint32_t *)locate(warp, in, lane, SHARED, address_in(warp, in, lane), 4, 4) =
      block->tensor_columns;
  block->tensor_columns += count;
  return GO_ON;
}

/* Between registers and tensor memory. */

enum { SHAPE_32X32, SHAPE_16X64, SHAPE_16X128, SHAPE_16X256, SHAPE_16X32_TWICE };

static void place_of(int shape, int thread, int r, int *lane, int *column) {
  switch (shape) {
    case SHAPE_32X32: *lane = thread, *column = r; break;
    case SHAPE_16X64:
      *lane = thread / 4 + 8 * (thread % 2), *column = thread / 2 % 2 + 2 * r;
      break;
    case SHAPE_16X128: *lane = thread / 4 + 8 * (r % 2), *column = thread % 4 + 4 * (r / 2); break;
    case SHAPE_16X256:
      *lane = thread / 4 + 8 * (r / 2 % 2), *column = thread % 4 * 2 + r % 2 + 8 * (r / 4);
      break;
    default: *lane = thread % 16, *column = r; break;
  }
}

/* A register fills `size` columns. b has how far the upper threads lie from the lower. */
static Next move_columns(Warp *warp, const Instruction *in, Lanes lanes) {
  FOR_LANES(thread, lanes) {
    uint32_t address = address_in(warp, in, thread) + thread / 16 * warp->rows[in->b][thread];
    for (int r = 0, lane, column; r < in->count; r++) {
      place_of(in->mode, thread, r, &lane, &column);
      uint32_t *value = &warp->rows[in->list[r]][thread];
      uint32_t *last = cell(warp->block, in, address, lane, (column + 1) * in->size - 1);
      if (in->size == 1)
        *(in->is_store ? last : value) = *(in->is_store ? value : last);
      else if (in->is_store)
        last[-1] = *value & 0xFFFF, last[0] = *value >> 16;
      else
        *value = (last[-1] & 0xFFFF) | last[0] << 16;
    }
  }
  return GO_ON;
}

static void decode_column_move(bool stores) {
  int shape = take_one_of("32x32b 16x64b 16x128b 16x256b 16x32bx2");
  if (shape < 0) unsupported();
  take_prefix("x");
  Operand values = OPERAND(stores ? OPERANDS - 1 : 0);
  Register *rows = calloc(count_of(values), sizeof *rows);
  for (int i = 0; i < count_of(values); i++)
    rows[i] = (stores ? source : target)(item(values, i), U32);
  Register distance = shape == SHAPE_16X32_TWICE ? source(OPERAND(stores ? 1 : 2), U32) : 0;
  Instruction *in = emit(move_columns);
  set_address(in, OPERAND(!stores), GENERIC);
  in->list = rows, in->count = count_of(values), in->b = distance;
  in->mode = shape, in->is_store = stores, in->needs_whole_warp = true;
  in->size = 1 + take("pack::16b unpack::16b");
}

/* From shared memory, for one block or for the pair that it leads. */

static Layout blackwell_layout(const Instruction *in, uint64_t descriptor, bool is_transposed) {
  static const uint32_t SWIZZLES[] = {16, 0, 128, 0, 64, 0, 32, 0};
  bool has_base_offset = descriptor >> 61 && descriptor >> 49 & 7; /* It only shifts a swizzle. */
  if (!SWIZZLES[descriptor >> 61] || has_base_offset || descriptor >> 52 & 1)
    stop(LACKING, in->line, "a matrix descriptor with a base offset, or with atoms of 32 bytes");
  return layout_of(descriptor, SWIZZLES[descriptor >> 61], is_transposed);
}

static Block *block_of_group(Warp *warp, int blocks, int i) {
  return &warp->block->cluster->blocks[warp->block->rank / blocks * blocks + i];
}

enum { EACH_LANE, PAIRS_02_13, PAIRS_01_23, EACH_WARP };

/* `size` is the number of blocks, and c that of the columns. */
static Next copy_columns(Warp *warp, const Instruction *in, Lanes lanes) {
  FOR_LANES(thread, lanes) {
    Layout layout = blackwell_layout(in, wide_value(warp, in->b, thread), false);
    for (int i = 0; i < in->size; i++)
      for (int lane = 0; lane < TENSOR_LANES; lane++) {
        Block *block = block_of_group(warp, in->size, i);
        int row = (int[]){lane, lane % 64, lane / 64 * 32 + lane % 32, lane % 32}[in->mode];
        for (uint32_t column = 0; column < warp->rows[in->c][0]; column++)
          *cell(block, in, address_in(warp, in, thread), lane, column) =
              element_at(block, in, layout, 32, row, column);
      }
  }
  return GO_ON;
}

static void decode_column_copy(int blocks) {
  int shape = take_one_of("128x256b 128x128b 64x128b 32x128b");
  if (shape < 0) unsupported();
  Register descriptor = source(OPERAND(1), U64), columns = constant(shape ? 4 : 8, U32);
  Instruction *in = emit(copy_columns);
  set_address(in, OPERAND(0), GENERIC);
  in->b = descriptor, in->c = columns, in->size = blocks;
  in->mode = 1 + take_one_of("warpx2::02_13 warpx2::01_23 warpx4");
}

/* Products. Source: "Instruction descriptor" and "Data Path Layout Organization". */

enum { KIND_F16, KIND_TF32, KIND_F8F6F4, KIND_I8, KIND_MXF8F6F4, KIND_MXF4, KIND_MXF4NVF4 };
enum { A_OPERAND, B_OPERAND, DESCRIPTION, ADDS, A_SCALES, B_SCALES, OPERAND_COUNT };

typedef struct {
  int kind, blocks, scales;
  bool is_a_in_tensor_memory;
} Family;

typedef struct {
  Type type, scale;
  int bits, first_scale;
  bool is_transposed;
  float sign;
} Factor;

static Factor factor_in(uint32_t description, int kind, bool is_b, const Instruction *in) {
  static const Type TYPES[][8] = {
      [KIND_F16] = {F16, BF16}, [KIND_TF32] = {[2] = TF32}, [KIND_I8] = {U8, S8},
      [KIND_F8F6F4] = {E4M3, E5M2, [5] = E2M1}, [KIND_MXF8F6F4] = {E4M3, E5M2, [5] = E2M1},
      [KIND_MXF4] = {[1] = E2M1}, [KIND_MXF4NVF4] = {[1] = E2M1},
  };
  Type type = TYPES[kind][description >> (is_b ? 10 : 7) & 7];
  if (!type || description & 4) stop(LACKING, in->line, "a sparse product, or one of 6-bit floats");
  return (Factor){
      .type = type,
      .scale = description >> 23 & 1 ? UE8M0 : UE4M3,
      .bits = FORMATS[type].bits,
      .first_scale = description >> (is_b ? 4 : 29) & 3,
      .is_transposed = description >> (15 + is_b) & 1,
      .sign = description >> (13 + is_b) & 1 ? -1 : 1,
  };
}

/* Beside 8-bit floats, each 16 elements of 4 bits are followed by as many bits of padding. */
static float shared_element(const Block *block, const Instruction *in, Layout layout, Factor factor,
                            int row, int k) {
  int *along = factor.is_transposed ? &row : &k;
  if (factor.type == E2M1 && ((const Family *)in->form)->kind < KIND_MXF4)
    *along += *along / 16 * 16;
  return value_of(element_at(block, in, layout, factor.bits, row, k), factor.type);
}

static float scale_of(Block *block, const Instruction *in, uint32_t address, Factor factor, int row,
                      int k, int depth) {
  int scales = ((const Family *)in->form)->scales;
  if (!scales) return factor.sign;
  uint32_t bytes = *cell(block, in, address & 0xFFFF, row % 32, row / 32);
  return factor.sign *
         value_of(bytes >> 8 * (factor.first_scale + k * scales / depth), factor.scale);
}

static void multiply_once(Warp *warp, const Instruction *in, unsigned thread) {
  static float a[DEEPEST], b[DEEPEST][WIDEST], products[WIDEST];
  const Family *family = in->form;
  uint32_t given[OPERAND_COUNT];
  for (int i = 0; i < OPERAND_COUNT; i++) given[i] = warp->rows[in->list[i]][thread];
  uint32_t description = given[DESCRIPTION], d = address_in(warp, in, thread);
  Factor of_a = factor_in(description, family->kind, false, in),
         of_b = factor_in(description, family->kind, true, in);
  Type sum = family->scales ? F32 : (Type[]){F16, F32, S32, S32}[description >> 4 & 3];
  int blocks = family->blocks, width = (description >> 17 & 63) * 8,
      height = (description >> 24 & 31) * 16 / blocks;
  int depth = (int[]){16, 8, 32, 32, 32, 64, 64}[family->kind];
  if (width > WIDEST || description >> 31) stop(LACKING, in->line, "a product of this shape");

  Layout b_layout =
      blackwell_layout(in, wide_value(warp, in->list[B_OPERAND], thread), of_b.is_transposed);
  for (int n = 0; n < width; n++) {
    Block *holder = block_of_group(warp, blocks, n / (width / blocks));
    for (int k = 0; k < depth; k++)
      b[k][n] = shared_element(holder, in, b_layout, of_b, n % (width / blocks), k) *
                scale_of(warp->block, in, given[B_SCALES], of_b, n, k, depth);
  }
  Layout a_layout = {0};
  if (!family->is_a_in_tensor_memory)
    a_layout =
        blackwell_layout(in, wide_value(warp, in->list[A_OPERAND], thread), of_a.is_transposed);
  /* 64 rows use half of each warp's lanes. In a pair of blocks they use all, for half the columns.
   */
  bool is_sparse = height == 64 && blocks == 1, is_folded = height == 64 && blocks == 2;
  for (int row = 0; row < blocks * height; row++) {
    Block *block = block_of_group(warp, blocks, row / height);
    int m = row % height, lane = is_sparse ? m / 16 * 32 + m % 16 : m;
    for (int k = 0; k < depth; k++) {
      if (family->is_a_in_tensor_memory)
        a[k] = value_of(
            *cell(block, in, given[A_OPERAND], lane, k * of_a.bits / 32) >> k * of_a.bits % 32,
            of_a.type);
      else
        a[k] = shared_element(block, in, a_layout, of_a, m, k);
      a[k] *= scale_of(block, in, given[A_SCALES], of_a, m, k, depth);
    }
    multiply_row(products, a, b, depth, width);
    int columns = is_folded ? width / 2 : width;
    for (int part = 0; part < width / columns; part++) {
      uint32_t *sums = cell(block, in, d, lane + 64 * part, columns - 1) - (columns - 1);
      for (int n = 0; n < columns; n++)
        sums[n] = accumulated(given[ADDS] ? sums[n] : 0, products[part * columns + n], sum,
                              description & 8);
    }
  }
}

static Next multiply_into_tensor_memory(Warp *warp, const Instruction *in, Lanes lanes) {
  FOR_LANES(thread, lanes) multiply_once(warp, in, thread);
  return GO_ON;
}

static void decode_tensor_product(int blocks) {
  Family *family = calloc(1, sizeof *family);
  family->blocks = blocks;
  family->kind = take_one_of(
      "kind::f16 kind::tf32 kind::f8f6f4 kind::i8 kind::mxf8f6f4 kind::mxf4 kind::mxf4nvf4");
  family->is_a_in_tensor_memory = OPERAND(1).kind == GROUP;
  if (take("block_scale")) {
    family->scales = family->kind == KIND_MXF8F6F4 ? 1 : 2;
    if (take("scale_vec::4X block16")) family->scales = 4;
    ignore("scale_vec::1X scale_vec::2X block32");
  }
  if (family->kind < 0 || OPERANDS != (family->scales ? 7 : 5)) unsupported();
  Register rows[OPERAND_COUNT] = {
      [A_OPERAND] =
          family->is_a_in_tensor_memory ? address_value(OPERAND(1), U32) : source(OPERAND(1), U64),
      [B_OPERAND] = source(OPERAND(2), U64),
      [DESCRIPTION] = source(OPERAND(3), U32),
      [ADDS] = source(OPERAND(OPERANDS - 1), PRED),
      [A_SCALES] = family->scales ? address_value(OPERAND(4), U32) : 0,
      [B_SCALES] = family->scales ? address_value(OPERAND(5), U32) : 0,
  };
  Instruction *in = emit(multiply_into_tensor_memory);
  set_address(in, OPERAND(0), GENERIC);
  memcpy(new_list(in, OPERAND_COUNT), rows, sizeof rows);
  in->form = family;
  decoder.program->computes_with_floats = true;
}

/* The products are done already. b has the blocks whose mbarriers are told. */
static Next commit(Warp *warp, const Instruction *in, Lanes lanes) {
  FOR_LANES(thread, lanes) {
    uint32_t address = address_in(warp, in, thread), multicast = warp->rows[in->b][thread] & 0xFFFF;
    if (!multicast) signal_mbarrier(warp, in, address, 1, 0);
    FOR_LANES(rank, multicast) signal_mbarrier(warp, in, in_block(address, rank), 1, 0);
  }
  return YIELD;
}

DECODER(decode_tcgen05, "tcgen05") {
  if (take_prefix("wait::") || take_prefix("fence::") || take("dealloc relinquish_alloc_permit"))
    return ignore_all();
  int blocks = take("cta_group::2") ? 2 : 1;
  ignore("sync aligned cta_group::1 shared::cta shared::cluster mbarrier::arrive::one");
  int action = take_one_of("ld st cp mma alloc commit");
  if (action < 0) unsupported();
  if (action < 2) return decode_column_move(action);
  if (action == 2) return decode_column_copy(blocks);
  if (action == 3) return decode_tensor_product(blocks);
  ignore("multicast::cluster");
  Register second = OPERANDS > 1 ? source(OPERAND(1), U32) : 0;
  Instruction *in = emit(action == 4 ? allocate_columns : commit);
  set_address(in, OPERAND(0), SHARED);
  in->b = second;
}
