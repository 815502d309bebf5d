/* The tensor memory accelerator, which copies a box of a tensor to or from shared memory. */
#include "decoder.h"

/* By the numbers of tensormap.replace. The packed types that follow are not copied. */
static const Type MAP_TYPES[] = {U8, U16, U32, S32, U64, S64, F16, F32, F32, F64, BF16, TF32, TF32};
enum { NO_REDUCTION = 255, GATHERED_ROWS = 4 };

typedef struct {
  Warp *warp;
  const Instruction *in;
  unsigned lane;
  TensorMap map;
  Type type;
  int bytes;       /* of an element */
  uint32_t shared; /* where the next row goes */
} Transfer;

static void move_element(const Transfer *transfer, char *in_shared, char *in_global) {
  const Instruction *in = transfer->in;
  int bytes = transfer->bytes;
  uint64_t value = 0, old = 0;
  if (!in->is_store) {
    if (in_global) memcpy(&value, in_global, bytes);
    if (!in_global && transfer->map.fill) value = UINT64_MAX >> (65 - 8 * bytes); /* a NaN */
    if (transfer->type == TF32) value = bits_for(float_of(value), TF32, TO_NEAREST, false);
    memcpy(in_shared, &value, bytes);
  } else if (in_global) {
    if (run.watches_stores) note_store(in_global, in_shared, bytes);
    memcpy(&value, in_shared, bytes);
    memcpy(&old, in_global, bytes);
    if (in->mode != NO_REDUCTION) value = reduced(in->mode, transfer->type, old, value);
    memcpy(in_global, &value, bytes);
  }
}

static void move_row(Transfer *transfer, const int32_t at[5]) {
  const TensorMap *map = &transfer->map;
  uint64_t row = map->address;
  bool is_inside = true;
  for (int i = 1; i <= map->last_dimension; i++) {
    is_inside &= at[i] >= 0 && (uint32_t)at[i] < map->sizes[i];
    row += at[i] * map->strides[i - 1];
  }
  uint32_t swizzle = 16 << map->swizzle, bytes = transfer->bytes;
  for (int64_t i = 0, column = at[0]; i < map->box[0]; i++, column++) {
    char *in_global = NULL;
    if (is_inside && column >= 0 && column < map->sizes[0])
      in_global = locate(transfer->warp, transfer->in, transfer->lane, GLOBAL, row + column * bytes,
                         bytes, bytes);
    uint32_t address = swizzled(transfer->shared + i * bytes, swizzle);
    move_element(
        transfer,
        locate(transfer->warp, transfer->in, transfer->lane, SHARED, address, bytes, bytes),
        in_global);
  }
  uint32_t length = map->box[0] * bytes;
  transfer->shared += length > swizzle ? length : swizzle;
}

/* Returns the number of rows. */
static int move_box(Transfer *transfer, int32_t at[5], int dimension) {
  if (!dimension) return move_row(transfer, at), 1;
  int rows = 0, start = at[dimension];
  for (uint32_t i = 0; i < transfer->map.box[dimension]; i += transfer->map.steps[dimension]) {
    at[dimension] = start + i;
    rows += move_box(transfer, at, dimension - 1);
  }
  at[dimension] = start;
  return rows;
}

static int move_tensor(Transfer transfer) {
  const Instruction *in = transfer.in;
  int32_t at[5] = {0};
  for (int i = 1; i < in->count; i++) at[i - 1] = transfer.warp->rows[in->list[i]][transfer.lane];
  bool gathers = in->size;
  if (!gathers) return move_box(&transfer, at, transfer.map.last_dimension);
  for (int i = 1; i <= GATHERED_ROWS; i++) move_row(&transfer, (int32_t[5]){at[0], at[i]});
  return GATHERED_ROWS;
}

static TensorMap *map_at(Warp *warp, const Instruction *in, unsigned lane, Space space,
                         uint64_t address) {
  return (TensorMap *)locate(warp, in, lane, space, address, 128, 64);
}

static void require_known_form(const TensorMap *map, const Instruction *in) {
  bool is_known = !map->is_im2col && !map->interleave && map->swizzle <= 3;
  is_known &= map->type < COUNT(MAP_TYPES) && map->last_dimension < 5;
  for (int i = 0; is_known && i <= map->last_dimension; i++) is_known = map->steps[i];
  if (!is_known) stop(LACKING, in->line, "a tensor map that is packed, interleaved or im2col");
}

/* b is the map and c the mbarrier. The list has the blocks that get a copy, then the coordinates.
 * A pair of blocks that work together shares one mbarrier. */
static Next copy_tensor(Warp *warp, const Instruction *in, Lanes lanes) {
  FOR_LANES(lane, lanes) {
    Transfer transfer = {
        warp, in, lane, *map_at(warp, in, lane, GENERIC, wide_value(warp, in->b, lane)), 0, 0, 0};
    require_known_form(&transfer.map, in);
    transfer.type = MAP_TYPES[transfer.map.type];
    transfer.bytes = FORMATS[transfer.type].bits / 8;
    uint32_t shared = address_in(warp, in, lane), mbarrier = warp->rows[in->c][lane];
    uint32_t multicast = warp->rows[in->list[0]][lane] & 0xFFFF;
    FOR_LANES(rank, multicast ? multicast : 1u << (shared >> RANK_SHIFT)) {
      transfer.shared = in_block(shared, rank);
      int bytes = move_tensor(transfer) * transfer.map.box[0] * transfer.bytes;
      unsigned signalled = in->is_for_pair ? (rank & ~1) | (mbarrier >> RANK_SHIFT & 1) : rank;
      if (!in->is_store)
        signal_mbarrier(warp, in, multicast ? in_block(mbarrier, signalled) : mbarrier, 0, -bytes);
    }
  }
  return GO_ON;
}

void decode_tensor_copy(bool reduces) {
  bool stores = take("bulk_group"), gathers = take("tile::gather4 tile::scatter4");
  bool is_for_pair = take("cta_group::2");
  Operand tensor = OPERAND(!stores);
  if (count_of(tensor) != 2 || count_of(item(tensor, 1)) > 5) unsupported();
  Operand coordinates = item(tensor, 1);
  Register rows[6] = {take("multicast::cluster") ? source(OPERAND(3), U32) : 0};
  for (int i = 0; i < count_of(coordinates); i++) rows[1 + i] = source(item(coordinates, i), U32);
  Register map = address_value(tensor, U64), mbarrier = stores ? 0 : address_value(OPERAND(2), U32);
  Instruction *in = emit(copy_tensor);
  set_address(in, OPERAND(stores), SHARED);
  memcpy(new_list(in, 1 + count_of(coordinates)), rows, (1 + count_of(coordinates)) * sizeof *rows);
  in->b = map, in->c = mbarrier, in->is_store = stores, in->size = gathers;
  in->mode = reduces ? take_reduction() : NO_REDUCTION;
  in->is_for_pair = is_for_pair;
  ignore("1d 2d 3d 4d 5d tile global shared::cta shared::cluster mbarrier::complete_tx::bytes");
  ignore("cta_group::1 L2::cache_hint");
}

/* A kernel can also write a map itself. */

enum { ADDRESS, LAST_DIMENSION, BOX, SIZE, STRIDE, STEP, ELEMENT_TYPE, INTERLEAVE, SWIZZLE, FILL };

static Next replace_field(Warp *warp, const Instruction *in, Lanes lanes) {
  FOR_LANES(lane, lanes) {
    TensorMap *map = map_at(warp, in, lane, in->space, address_in(warp, in, lane));
    uint64_t value = wide_value(warp, in->b, lane);
    switch (in->mode) {
      case ADDRESS: map->address = value; break;
      case LAST_DIMENSION: map->last_dimension = value; break;
      case BOX: map->box[in->size] = value; break;
      case SIZE: map->sizes[in->size] = value; break;
      case STRIDE: map->strides[in->size] = value; break;
      case STEP: map->steps[in->size] = value; break;
      case ELEMENT_TYPE: map->type = value; break;
      case INTERLEAVE: map->interleave = value; break;
      case SWIZZLE: map->swizzle = value; break;
      case FILL: map->fill = value; break;
    }
  }
  return GO_ON;
}

static Next publish_map(Warp *warp, const Instruction *in, Lanes lanes) {
  unsigned lane = __builtin_ctz(lanes);
  TensorMap *written = map_at(warp, in, lane, SHARED, warp->rows[in->b][lane]);
  *map_at(warp, in, lane, GLOBAL, address_in(warp, in, lane)) = *written;
  return GO_ON;
}

DECODER(decode_tensor_map, "tensormap") {
  if (take("cp_fenceproxy")) {
    Register written = address_value(OPERAND(1), U32);
    Instruction *in = emit(publish_map);
    set_address(in, OPERAND(0), GLOBAL);
    in->b = written, in->needs_whole_warp = true;
    return ignore_all();
  }
  int field = take_one_of("global_address rank box_dim global_dim global_stride element_stride "
                          "elemtype interleave_layout swizzle_mode fill_mode");
  int dimension = OPERANDS == 3 ? OPERAND(1).number : 0;
  if (field < 0 || dimension < 0 || dimension > 4 - (field == STRIDE)) unsupported();
  ignore("replace tile b1024");
  Register value = source(OPERAND(OPERANDS - 1), U64);
  Instruction *in = emit(replace_field);
  set_address(in, OPERAND(0), take_space());
  in->b = value, in->mode = field, in->size = dimension;
}
