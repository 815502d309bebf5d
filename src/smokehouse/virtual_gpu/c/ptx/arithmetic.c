/* PTX's arithmetic, logic and moves, as steps of lanes.c. */
#include "decoder.h"

static bool is_base(const char *name) { return !strcmp(decoder.statement.base, name); }
static Type word_for(Type type) { return is_wide(type) ? U64 : U32; }
static Register input(int i, Type type) { return i < OPERANDS ? source(OPERAND(i), type) : 0; }
static void output(Register value, Type type) { assign(target(OPERAND(0), type), value, type); }

static Register shifted_down(Register value, int bits) {
  return bits ? compute("shr", U32, value, constant(bits, U32), 0) : value;
}

static Register packed(Register low, Register high, int bits) {
  return compute("pack", U32, low, high, constant(bits, U32));
}

/* Floats. Those of 16 bits are computed as float32, which rounds to the same result. */

static Register float_input(int i, int half, bool flushes) {
  if (i >= OPERANDS) return 0;
  if (TYPE(0) == F32 && IS_PAIR(0)) {
    Register one = source(OPERAND(i), U64) + half;
    return flushes ? compute("flush", U32, one, 0, 0) : one;
  }
  Type type = TYPE(1) && i < OPERANDS - 1 ? TYPE(1) : TYPE(0); /* as in fma.f32.bf16 */
  Register value = widened(source(OPERAND(i), type), type, half);
  return flushes ? compute("flush", U32, value, 0, 0) : value;
}

static Register extreme(Type type, Register a, Register b, bool keeps_nan) {
  Register result = compute(decoder.statement.base, type, a, b, 0);
  return keeps_nan ? compute("keep_nan", type, result, a, b) : result;
}

static Register float_extreme(Type type, Register a, Register b, Register c, bool keeps_nan,
                              bool of_magnitudes, bool mixes_signs) {
  Register sign = mixes_signs ? compute("xor", U32, a, b, 0) : 0;
  if (of_magnitudes) {
    a = compute("abs", type, a, 0, 0);
    b = compute("abs", type, b, 0, 0);
    if (c) c = compute("abs", type, c, 0, 0);
  }
  Register result = extreme(type, a, b, keeps_nan);
  if (c) result = extreme(type, result, c, keeps_nan);
  return mixes_signs ? compute("copysign", type, sign, result, 0) : result;
}

static void decode_float(void) {
  Type type = TYPE(0), working = type == F64 ? F64 : F32;
  if (decoder.statement.type_count > 2 || (TYPE(1) && IS_PAIR(0))) unsupported();
  int rounding = take_rounding();
  bool flushes = take("ftz") && type != F64, saturates = take("sat"), rectifies = take("relu");
  bool is_extreme = is_base("min") || is_base("max");
  bool keeps_nan = is_extreme && take("NaN"), of_magnitudes = is_extreme && take("abs");
  bool mixes_signs = is_extreme && take("xorsign");
  const char *name = is_base("mad") ? "fma" : decoder.statement.base;
  ignore("approx full");
  decoder.program->computes_with_floats = true;
  Register halves[2];
  for (int half = 0; half <= IS_PAIR(0); half++) {
    Register a = float_input(1, half, flushes), b = float_input(2, half, flushes);
    Register c = float_input(3, half, flushes), result;
    if (rounding > TO_NEAREST) emit_rounding(rounding);
    if (is_extreme)
      result = float_extreme(working, a, b, c, keeps_nan, of_magnitudes, mixes_signs);
    else
      result = compute(name, working, a, b, c);
    if (rounding > TO_NEAREST) emit_rounding(TO_NEAREST);
    if (flushes) result = compute("flush", U32, result, 0, 0);
    if (saturates || rectifies)
      result = compute(saturates ? "saturate" : "relu", working, result, 0, 0);
    halves[half] = narrowed(result, working, type, TO_NEAREST, false);
  }
  if (!IS_PAIR(0)) {
    output(halves[0], type);
  } else if (type != F32) {
    output(packed(halves[0], halves[1], 16), U32);
  } else {
    assign(target(OPERAND(0), U64) + 1, halves[1], U32);
    assign(target(OPERAND(0), U64), halves[0], U32);
  }
}

DECODER(decode_float_only, "fma rcp sqrt rsqrt ex2 lg2 sin cos tanh copysign") { decode_float(); }

/* Integers. */

static void add_with_carry(bool subtracts, Register a, Register b, bool takes_carry) {
  Type word = word_for(TYPE(0));
  Register carry = takes_carry ? decoder.carry : 0;
  Register sum = compute(subtracts ? "subc" : "addc", word, a, b, carry);
  if (take("cc"))
    assign(decoder.carry, compute(subtracts ? "borrow" : "carry", word, a, b, carry), U32);
  output(sum, word);
}

DECODER(decode_with_carry, "addc subc") {
  add_with_carry(is_base("subc"), input(1, TYPE(0)), input(2, TYPE(0)), true);
}

DECODER(decode_plain, "add sub neg abs min max div rem") {
  Type type = TYPE(0);
  if (is_float(type)) return decode_float();
  bool is_sum = is_base("add") || is_base("sub");
  Register a = input(1, type), b = input(2, type);
  if (is_sum && decoder.statement.modifier_count)
    return add_with_carry(is_base("sub"), a, b, false);
  Type working = is_sum || is_base("neg") ? word_for(type) : type;
  Register result = compute(decoder.statement.base, working, a, b, 0);
  if (IS_PAIR(0)) {
    Register high_a = shifted_down(a, 16), high_b = shifted_down(b, 16);
    result = packed(result, compute(decoder.statement.base, working, high_a, high_b, 0), 16);
  } else if (take("relu")) {
    result = compute("max", type, result, 0, 0);
  }
  output(result, type);
}

DECODER(decode_product, "mul mad madc") {
  Type type = TYPE(0);
  if (is_float(type)) return decode_float();
  Register a = input(1, type), b = input(2, type);
  if (take("wide")) {
    Type twice = FORMATS[type].bits == 32 ? U64 : U32;
    return output(compute("mad_wide", type, a, b, input(3, twice)), twice);
  }
  bool is_high = take("hi");
  if (!is_high && !take("lo")) unsupported();
  if (is_base("mad") && !is_high && !decoder.statement.modifier_count)
    return output(compute("mad_lo", word_for(type), a, b, input(3, type)), type);
  Register product =
      is_high ? compute("mul_hi", type, a, b, 0) : compute("mul_lo", word_for(type), a, b, 0);
  if (is_base("mul")) return output(product, type);
  add_with_carry(false, product, input(3, type), is_base("madc"));
}

DECODER(decode_dot_product, "dp4a dp2a") {
  int count = is_base("dp4a") ? 4 : 2, first_byte = take_one_of("lo hi") == 1 ? 2 : 0;
  Register a = input(1, U32), b = input(2, U32), sum = input(3, U32), eight = constant(8, U32);
  for (int i = 0; i < count; i++) {
    Register x =
        compute("bfe", TYPE(0), a, constant(i * 32 / count, U32), constant(32 / count, U32));
    Register y = compute("bfe", TYPE(1), b, constant(8 * (first_byte + i), U32), eight);
    sum = compute("mad_lo", U32, x, y, sum);
  }
  output(sum, U32);
}

/* Bits. */

DECODER(decode_logic, "and or xor not brev") {
  Type type = TYPE(0);
  output(compute(decoder.statement.base, word_for(type), input(1, type), input(2, type), 0), type);
}

DECODER(decode_count, "popc clz") {
  output(compute(decoder.statement.base, TYPE(0), input(1, TYPE(0)), 0, 0), U32);
}

DECODER(decode_highest_bit, "bfind") {
  Type type = TYPE(0), word = word_for(type);
  Register value = input(1, type), last = constant(FORMATS[type].bits - 1, U32);
  if (FORMATS[type].is_signed)
    value = compute("xor", word, value, compute("shr", type, value, last, 0), 0);
  Register zeros = compute("clz", word, value, 0, 0), place = compute("sub", U32, last, zeros, 0);
  if (take("shiftamt")) place = compute("or", U32, zeros, compute("eq", word, value, 0, 0), 0);
  output(place, U32);
}

DECODER(decode_shift, "shl shr") {
  output(compute(decoder.statement.base, TYPE(0), input(1, TYPE(0)), input(2, U32), 0), TYPE(0));
}

DECODER(decode_funnel_shift, "shf") {
  const char *name = take_one_of("l r") ? "shf_r" : "shf_l";
  bool clamps = take_one_of("wrap clamp");
  Register count =
      compute(clamps ? "min" : "and", U32, input(3, U32), constant(31 + clamps, U32), 0);
  output(compute(name, U32, input(1, U32), input(2, U32), count), U32);
}

DECODER(decode_extract, "bfe prmt") {
  Type type = TYPE(0);
  output(compute(decoder.statement.base, type, input(1, type), input(2, U32), input(3, U32)), type);
}

DECODER(decode_insert, "bfi") {
  Type type = TYPE(0);
  Register start = compute("extend", U8, input(3, U32), 0, 0);
  Register field = compute("field", type, 0, start, input(4, U32));
  output(
      compute("blend", type, compute("shl", type, input(1, type), start, 0), input(2, type), field),
      type);
}

DECODER(decode_truth_table, "lop3") {
  if (OPERAND(4).kind != INTEGER) unsupported();
  Register b = input(2, U32), c = input(3, U32);
  Register where_set = compute("lookup", U32, b, constant(OPERAND(4).number >> 4, U32), c);
  Register elsewhere = compute("lookup", U32, b, constant(OPERAND(4).number & 15, U32), c);
  output(compute("blend", U32, where_set, elsewhere, input(1, U32)), U32);
}

/* Comparisons. */

static const char *take_comparison(void) {
  static const char *const UNSIGNED_NAMES[] = {"lt", "le", "gt", "ge"};
  int alias = take_one_of("lo ls hi hs");
  if (alias >= 0) return UNSIGNED_NAMES[alias];
  const char *first = take_prefix("");
  if (!first) unsupported();
  return first;
}

/* The second result is for the upper half of a pair, or else the opposite of the first. */
static void compare(Type type, bool is_pair, Register results[2], int wanted) {
  static const char *const JOINS[] = {"and", "or", "xor"};
  bool flushes = take("ftz") && type == F32;
  int join = take_one_of("and or xor");
  const char *name = take_comparison();
  Register a = input(1, type), b = input(2, type);
  for (int half = 0; half < wanted; half++) {
    Register x = widened(a, type, half && is_pair), y = widened(b, type, half && is_pair);
    if (flushes) x = compute("flush", U32, x, 0, 0), y = compute("flush", U32, y, 0, 0);
    Register result = compute(name, is_float(type) && type != F64 ? F32 : type, x, y, 0);
    if (half && !is_pair) result = compute("not", U32, result, 0, 0);
    results[half] = join < 0 ? result : compute(JOINS[join], U32, result, input(3, PRED), 0);
  }
}

DECODER(decode_set_predicate, "setp") {
  Register results[2];
  int count = count_of(OPERAND(0)) > 1 ? 2 : 1;
  compare(TYPE(0), IS_PAIR(0), results, count);
  while (count--) assign(target(item(OPERAND(0), count), PRED), results[count], PRED);
}

DECODER(decode_set, "set") {
  Register results[2];
  compare(TYPE(1), IS_PAIR(1), results, 1 + IS_PAIR(1));
  Register yes = constant(is_float(TYPE(0)) ? bits_for(1, TYPE(0), TO_NEAREST, false) : ~0u, U32);
  Register value = compute("and", U32, results[0], yes, 0);
  if (IS_PAIR(1)) value = packed(value, compute("and", U32, results[1], yes, 0), 16);
  output(value, U32);
}

DECODER(decode_test, "testp") {
  output(compute(take_comparison(), TYPE(0), input(1, TYPE(0)), 0, 0), PRED);
}

DECODER(decode_select, "selp") {
  Type type = TYPE(0);
  output(compute("selp", word_for(type), input(1, type), input(2, type), input(3, PRED)), type);
}

/* Moves, which also join and split. */

static void join_parts(Operand parts, Type type) {
  int bits = FORMATS[type].bits / parts.count, in_word = bits < 32 ? 32 / bits : 1;
  if (in_word > parts.count) in_word = parts.count;
  Register whole = target(OPERAND(0), type);
  for (int first = 0; first < parts.count; first += in_word) {
    Register word = source(parts.items[first], U32);
    for (int i = 1; i < in_word; i++)
      word = packed(word, source(parts.items[first + i], U32), i * bits);
    assign(whole + first / in_word, word, U32);
  }
}

static void split_into(Operand parts, Type type) {
  int bits = FORMATS[type].bits / parts.count;
  Register whole = input(1, type);
  for (int i = 0; i < parts.count; i++)
    assign(target(parts.items[i], U32), shifted_down(whole + i * bits / 32, i * bits % 32), U32);
}

static Next read_clock(Warp *warp, const Instruction *in, Lanes lanes) {
  static uint64_t ticks;
  ticks += 1000;
  FOR_LANES(lane, lanes) warp->rows[in->d][lane] = ticks, warp->rows[in->d + 1][lane] = ticks >> 32;
  return GO_ON;
}

static bool is_a_clock(Operand operand) {
  if (operand.kind != FUNCTION) return false;
  const char *name = operand.name->text;
  return !strcmp(name, "%clock") || !strcmp(name, "%clock64") || !strcmp(name, "%globaltimer");
}

DECODER(decode_move, "mov") {
  Type type = IS_PAIR(0) ? U32 : TYPE(0);
  if (!type) unsupported();
  if (count_of(OPERAND(0)) > 1) return split_into(OPERAND(0), type);
  if (count_of(OPERAND(1)) > 1) return join_parts(OPERAND(1), type);
  if (!is_a_clock(OPERAND(1))) return output(input(1, type), type);
  Register time = emit(read_clock)->d = new_register(2, ORDINARY);
  output(time, type);
}
