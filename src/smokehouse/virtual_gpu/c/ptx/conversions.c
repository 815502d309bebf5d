/* cvt, between any two types. */
#include "decoder.h"

#include <fenv.h>

int take_rounding(void) { return take_one_of("rn rz rm rp rna"); }

static Next set_rounding(Warp *warp, const Instruction *in, Lanes lanes) {
  fesetround((int[]){FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD}[in->mode]);
  return GO_ON;
}

void emit_rounding(int rounding) {
  if (rounding == TIES_AWAY) unsupported();
  emit(set_rounding)->mode = rounding;
}

/* A narrow float, or one half of a pair of them, as a float32. Any other type stays as it is. */
Register widened(Register value, Type type, int half) {
  if (!is_float(type) || FORMATS[type].bits >= 32) return value;
  Register start = constant(half * FORMATS[type].bits, U32);
  if (type == F16 || type == BF16)
    return compute(type == F16 ? "from_f16" : "from_bf16", U32, value, start, 0);
  return compute("from_any", U32, value, start, constant(type, U32));
}

/* From a float32 or a float64. */
Register narrowed(Register value, Type from, Type to, int rounding, bool saturates) {
  if (from == to) return value;
  if (to == F64) return compute("to_f64", from, value, 0, 0);
  if (rounding <= TO_NEAREST && !saturates) {
    if (to == F32) return compute("to_f32", from, value, 0, 0);
    if (from == F32 && to == F16) return compute("to_f16", U32, value, 0, 0);
    if (from == F32 && to == BF16) return compute("to_bf16", U32, value, 0, 0);
  }
  Register how = constant((rounding < 0 ? TO_NEAREST : rounding) | 8 * saturates, U32);
  return compute("to_any", from, value, how, constant(to, U32));
}

static Register to_64_bits(Register value, Type type) {
  if (FORMATS[type].bits < 32) value = compute("extend", type, value, 0, 0);
  return is_wide(type) ? value
                       : compute("extend", FORMATS[type].is_signed ? S32 : U32, value, 0, 0);
}

static Register clamped(Register value, Type from, Type to) {
  Type wide = FORMATS[from].is_signed ? S64 : U64;
  int magnitude_bits = FORMATS[to].bits - FORMATS[to].is_signed;
  uint64_t most = magnitude_bits < 64 ? (1ULL << magnitude_bits) - 1 : UINT64_MAX;
  if (wide == S64 && most > INT64_MAX) most = INT64_MAX;
  value = compute("min", wide, to_64_bits(value, from), constant(most, U64), 0);
  if (wide == U64) return value;
  return compute("max", wide, value, constant(FORMATS[to].is_signed ? ~most : 0, U64), 0);
}

static Register between_integers(Register value, Type from, Type to) {
  if (take("sat")) return clamped(value, from, to);
  if (is_wide(to)) return to_64_bits(value, from);
  Type narrower = FORMATS[from].bits < FORMATS[to].bits ? from : to;
  if (FORMATS[narrower].bits < 32) value = compute("extend", narrower, value, 0, 0);
  if (narrower != to && FORMATS[to].bits < 32) value = compute("extend", to, value, 0, 0);
  return value;
}

static Register from_integer(Register value, Type from, Type to) {
  int rounding = take_rounding();
  ignore("ftz");
  if (to != F32 && to != F64)
    return narrowed(compute("to_f64", from, value, 0, 0), F64, to, rounding, false);
  if (rounding > TO_NEAREST) emit_rounding(rounding);
  value = compute(to == F32 ? "to_f32" : "to_f64", from, value, 0, 0);
  if (rounding > TO_NEAREST) emit_rounding(TO_NEAREST);
  return value;
}

typedef struct {
  int rounding, to_whole;
  bool flushes, saturates, stays_finite, rectifies;
} Conversion;

static Register from_float(Register value, Type from, Type to, Conversion how) {
  static const char *const TO_WHOLE[] = {"rni", "rzi", "rmi", "rpi"};
  Type working = from == F64 ? F64 : F32;
  if (how.flushes && from == F32) value = compute("flush", U32, value, 0, 0);
  if (how.to_whole >= 0) value = compute(TO_WHOLE[how.to_whole], working, value, 0, 0);
  if (!is_float(to)) {
    char name[16];
    sprintf(name, "to_%s", FORMATS[to].name);
    return compute(name, working, value, 0, 0);
  }
  if (how.saturates || how.rectifies)
    value = compute(how.saturates ? "saturate" : "relu", working, value, 0, 0);
  value = narrowed(value, working, to, how.rounding, how.stays_finite);
  return how.flushes && to == F32 ? compute("flush", U32, value, 0, 0) : value;
}

/* A pair comes from one pair, or from two float32 of which the upper half is named first. */
static Register from_floats(Type from, Type to) {
  Conversion how = {take_rounding(), take_one_of("rni rzi rmi rpi"), take("ftz"),
                    take("sat"),     take("satfinite"),              take("relu")};
  if (OPERANDS != 2 + (IS_PAIR(0) && !IS_PAIR(1))) unsupported();
  Register halves[2];
  for (int half = 0; half <= IS_PAIR(0); half++) {
    Operand given = OPERAND(OPERANDS == 3 ? 2 - half : 1);
    halves[half] =
        from_float(widened(source(given, from), from, IS_PAIR(1) && half), from, to, how);
  }
  if (!IS_PAIR(0)) return halves[0];
  return compute("pack", U32, halves[0], halves[1], constant(FORMATS[to].bits, U32));
}

DECODER(decode_conversion, "cvt") {
  Type to = TYPE(0), from = TYPE(1);
  if (decoder.statement.type_count != 2) unsupported();
  Register result;
  if (is_float(from))
    result = from_floats(from, to);
  else if (is_float(to))
    result = from_integer(source(OPERAND(1), from), from, to);
  else
    result = between_integers(source(OPERAND(1), from), from, to);
  /* An integer fills a register that is wider than its type. */
  if (!is_float(to) && !is_wide(to) && item(OPERAND(0), 0).rows == 2) {
    result = to_64_bits(result, to);
    to = U64;
  }
  assign(target(OPERAND(0), to), result, to);
}
