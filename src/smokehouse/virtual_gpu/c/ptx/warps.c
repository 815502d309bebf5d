/* What the lanes of a warp do together. */
#include "decoder.h"

static Instruction *emit_for_warp(Execute *execute, Register a, Register b, Register c) {
  ignore("sync aligned");
  Instruction *in = emit(execute);
  in->needs_whole_warp = true;
  in->a = a, in->b = b, in->c = c;
  return in;
}

/* `d|p` leaves the predicate in the list. */
static void set_results(Instruction *in, Operand results) {
  in->d = target(item(results, 0), U32);
  if (count_of(results) > 1) *new_list(in, 1) = target(item(results, 1), PRED);
}

enum { SHUFFLE_UP, SHUFFLE_DOWN, BUTTERFLY, BY_INDEX };

static Next shuffle(Warp *warp, const Instruction *in, Lanes lanes) {
  const uint32_t *b = warp->rows[in->b], *c = warp->rows[in->c], *values = warp->rows[in->a];
  Row results, is_inside;
  for (int lane = 0; lane < WARP; lane++) {
    int distance = b[lane] & 31, segment = c[lane] >> 8 & 31;
    int first = lane & segment, bound = first | (c[lane] & 31 & ~segment);
    int from = first | (distance & ~segment);
    if (in->mode == SHUFFLE_UP) from = lane - distance;
    if (in->mode == SHUFFLE_DOWN) from = lane + distance;
    if (in->mode == BUTTERFLY) from = lane ^ distance;
    is_inside[lane] = -(in->mode == SHUFFLE_UP ? from >= bound : from <= bound);
    results[lane] = is_inside[lane] ? from : lane;
  }
  for (int lane = 0; lane < WARP; lane++) results[lane] = values[results[lane]];
  if (lanes == ALL_LANES)
    memcpy(warp->rows[in->d], results, sizeof results);
  else
    FOR_LANES(lane, lanes) warp->rows[in->d][lane] = results[lane];
  if (in->count) FOR_LANES(lane, lanes) warp->rows[in->list[0]][lane] = is_inside[lane];
  return GO_ON;
}

DECODER(decode_shuffle, "shfl") {
  Register value = source(OPERAND(1), U32);
  Instruction *in = emit_for_warp(shuffle, value, source(OPERAND(2), U32), source(OPERAND(3), U32));
  in->mode = take_one_of("up down bfly idx");
  set_results(in, OPERAND(0));
}

enum { ALL_AGREE, ANY_AGREES, ALL_ALIKE, BALLOT };

static Next vote(Warp *warp, const Instruction *in, Lanes lanes) {
  Lanes ayes = lanes_where(warp->rows[in->a]);
  FOR_LANES(lane, lanes) {
    Lanes members = lanes & warp->rows[in->b][lane], own = ayes & members;
    uint32_t results[] = {-(own == members), -(own != 0), -(!own || own == members), own};
    warp->rows[in->d][lane] = results[in->mode];
  }
  return GO_ON;
}

DECODER(decode_vote, "vote") {
  int mode = take_one_of("all any uni ballot");
  if (mode < 0) unsupported();
  Instruction *in = emit_for_warp(vote, source(OPERAND(1), PRED), source(OPERAND(2), U32), 0);
  in->mode = mode;
  set_results(in, OPERAND(0));
}

DECODER(decode_active_mask, "activemask") {
  Register all = constant(ALL_LANES, U32);
  Instruction *in = emit_for_warp(vote, all, all, 0);
  in->needs_whole_warp = false;
  in->mode = BALLOT;
  set_results(in, OPERAND(0));
}

static Next elect(Warp *warp, const Instruction *in, Lanes lanes) {
  FOR_LANES(lane, lanes) {
    unsigned leader = __builtin_ctz((lanes & warp->rows[in->a][lane]) | 1u << lane);
    warp->rows[in->d][lane] = leader;
    warp->rows[in->list[0]][lane] = -(lane == leader);
  }
  return GO_ON;
}

DECODER(decode_elect, "elect") {
  if (count_of(OPERAND(0)) != 2) unsupported();
  set_results(emit_for_warp(elect, source(OPERAND(1), U32), 0, 0), OPERAND(0));
}

static uint32_t reduced_over(const Instruction *in, const uint32_t *values, Lanes members) {
  uint32_t result = values[__builtin_ctz(members)];
  bool keeps_nan = in->number;
  FOR_LANES(lane, members & (members - 1)) {
    if (in->type == F32 && isnan(float_of(keeps_nan ? values[lane] : result)))
      result = values[lane];
    else
      result = reduced(in->mode, in->type, result, values[lane]);
  }
  return result;
}

static Next reduce_over_warp(Warp *warp, const Instruction *in, Lanes lanes) {
  Row values;
  memcpy(values, warp->rows[in->a], sizeof values);
  for (Lanes left = lanes; left;) {
    unsigned first = __builtin_ctz(left);
    Lanes members = (lanes & warp->rows[in->b][first]) | 1u << first;
    uint32_t result = reduced_over(in, values, members);
    FOR_LANES(lane, members) warp->rows[in->d][lane] = result;
    left &= ~members;
  }
  return GO_ON;
}

DECODER(decode_warp_reduction, "redux") {
  Register value = source(OPERAND(1), TYPE(0));
  if (take("abs")) value = compute("abs", F32, value, 0, 0);
  Instruction *in = emit_for_warp(reduce_over_warp, value, source(OPERAND(2), U32), 0);
  in->type = TYPE(0);
  in->mode = take_reduction();
  in->number = take("NaN");
  set_results(in, OPERAND(0));
}

/* ldmatrix and stmatrix. Each of the first lanes gives the address of a row of 16 bytes. */

enum { BY_ROWS, HALVES_BY_COLUMNS, BYTES_16_BY_16, BYTES_16_BY_8 };

/* Where a byte of a lane's register lies. */
static inline char *byte_of_fragment(char *const *rows, int mode, int matrix, int lane, int byte) {
  int group = lane / 4, member = lane % 4;
  if (mode == HALVES_BY_COLUMNS)
    return rows[8 * matrix + 2 * member + byte / 2] + 2 * group + byte % 2;
  if (mode == BYTES_16_BY_16)
    return rows[16 * (matrix / 2) + 4 * member + byte] + group + 8 * (matrix % 2);
  return rows[8 * matrix + 2 * member + byte % 2] + group + 8 * (byte / 2);
}

static Next move_matrices(Warp *warp, const Instruction *in, Lanes lanes) {
  bool stores = in->is_store;
  char *rows[WARP];
  locate_all(warp, in, ALL_LANES >> (WARP - 8 * in->count), 16, rows);
  for (int matrix = 0; matrix < in->count; matrix++) {
    char *fragment = (char *)warp->rows[in->list[matrix]];
    int piece = in->mode == BY_ROWS ? 16 : in->mode == HALVES_BY_COLUMNS ? 2 : 1;
#define MOVE(size, place)                                       \
  for (int at = 0; at < (int)sizeof(Row); at += size)           \
    memcpy(stores ? place : fragment + at, stores ? fragment + at : place, size);
    if (piece == 16) MOVE(16, rows[8 * matrix + at / 16])
    if (piece == 2) MOVE(2, byte_of_fragment(rows, HALVES_BY_COLUMNS, matrix, at / 4, at % 4))
    if (piece == 1) MOVE(1, byte_of_fragment(rows, in->mode, matrix, at / 4, at % 4))
  }
  return GO_ON;
}

DECODER(decode_matrix_move, "ldmatrix stmatrix") {
  bool stores = decoder.statement.base[0] == 's', transposes = take("trans");
  int shape = take_one_of("m8n8 m16n16 m16n8");
  Operand fragments = OPERAND(stores);
  Register rows[4];
  if (shape < 0 || (shape && !transposes) || count_of(fragments) > 4) unsupported();
  ignore("x1 x2 x4");
  for (int i = 0; i < count_of(fragments); i++)
    rows[i] = (stores ? source : target)(item(fragments, i), U32);
  Instruction *in = emit_for_warp(move_matrices, 0, 0, 0);
  set_address(in, OPERAND(!stores), take_space());
  in->mode = shape ? HALVES_BY_COLUMNS + shape : transposes;
  in->is_store = stores;
  memcpy(new_list(in, count_of(fragments)), rows, count_of(fragments) * sizeof *rows);
}
