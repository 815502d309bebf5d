/* Asynchronous copies. Each is done as it is issued, so nothing is left to wait for. */
#include "decoder.h"

/* From the global address in b, plus the constant in c. The list has how many bytes are read. */
static Next copy_to_shared(Warp *warp, const Instruction *in, Lanes lanes) {
  const uint32_t *lengths = warp->rows[in->list[0]];
  Lanes reading = 0;
  FOR_LANES(lane, lanes) reading |= (Lanes)(lengths[lane] != 0) << lane;
  Instruction read = {.a = in->b, .space = GLOBAL, .has_wide_address = true, .line = in->line};
  read.number = (int32_t)warp->rows[in->c][0];
  char *to[WARP], *from[WARP];
  locate_all(warp, in, lanes, in->size, to);
  if (reading) locate_all(warp, &read, reading, in->size, from);
  FOR_LANES(lane, lanes) {
    if (in->size == 16 && lengths[lane] >= 16) {
      memcpy(to[lane], from[lane], 16);
    } else {
      memset(to[lane], 0, in->size);
      if (lengths[lane])
        memcpy(to[lane], from[lane], lengths[lane] < in->size ? lengths[lane] : in->size);
    }
  }
  return GO_ON;
}

static void decode_small_copy(void) {
  bool has_hint = take("L2::cache_hint");
  ignore_ordering();
  ignore("shared shared::cta global");
  Operand from = item(OPERAND(1), 0), length = OPERAND(OPERANDS - has_hint > 3 ? 3 : 2);
  if (from.rows != 2 || OPERAND(2).kind != INTEGER) unsupported();
  Register bytes = source(length, U32);
  if (length.is_predicate) bytes = compute("selp", U32, 0, source(OPERAND(2), U32), bytes);
  Register offset = constant(from.number, U32);
  Instruction *in = emit(copy_to_shared);
  set_address(in, OPERAND(0), SHARED);
  in->b = from.row, in->c = offset, in->size = OPERAND(2).number;
  *new_list(in, 1) = bytes;
}

DECODER(decode_copy, "cp") {
  bool reduces = take("reduce");
  if (!take("async")) unsupported();
  if (take("commit_group wait_group wait_all prefetch")) return ignore_all();
  if (take("bulk") && take("tensor")) return decode_tensor_copy(reduces);
  if (strstr(decoder.statement.opcode, ".bulk")) unsupported();
  if (!take("mbarrier")) return decode_small_copy();
  if (take("noinc")) emit_mbarrier_arrival(OPERAND(0)); /* Otherwise it first adds one, too. */
  ignore("arrive shared shared::cta");
}
