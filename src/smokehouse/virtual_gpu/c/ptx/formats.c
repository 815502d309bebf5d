/* The formats of numbers, and the conversions of the narrow ones. */
#include "machine.h"

const Format FORMATS[TYPE_COUNT] = {
    [NO_TYPE] = {"", 0, false, 0, 0, 0, false},
    [PRED] = {"pred", 1, false, 0, 0, 0, false},
#define INTEGERS(n) \
  [U##n] = {"u" #n, n, false, 0, 0, 0, false}, [S##n] = {"s" #n, n, true, 0, 0, 0, false}
    INTEGERS(8),
    INTEGERS(16),
    INTEGERS(32),
    INTEGERS(64),
    [F16] = {"f16", 16, true, 5, 10, 0x7BFF, true},
    [BF16] = {"bf16", 16, true, 8, 7, 0x7F7F, true},
    [TF32] = {"tf32", 32, true, 8, 10, 0x3FBFF, true},
    [F32] = {"f32", 32, true, 8, 23, 0x7F7FFFFF, true},
    [F64] = {"f64", 64, true, 11, 52, 0, true},
    [E4M3] = {"e4m3", 8, true, 4, 3, 0x7E, false},
    [E5M2] = {"e5m2", 8, true, 5, 2, 0x7B, true},
    [E2M1] = {"e2m1", 4, true, 2, 1, 0x7, false},
    [E2M3] = {"e2m3", 8, true, 2, 3, 0x1F, false}, /* Six bits, which lie in a byte. */
    [E3M2] = {"e3m2", 8, true, 3, 2, 0x1F, false},
    [UE8M0] = {"ue8m0", 8, false, 8, 0, 0xFE, false},
    [UE4M3] = {"ue4m3", 8, false, 4, 3, 0x7E, false},
};

enum { TF32_DROPS = 13 }; /* the low bits of a float32 */

static double power_of_two(int exponent) { return double_of((uint64_t)(exponent + 1023) << 52); }
static int lowest_exponent(const Format *format) { return 2 - (1 << (format->exponent_bits - 1)); }

static float value_of_narrow(uint32_t bits, const Format *format) {
  uint32_t sign = 1u << (format->exponent_bits + format->mantissa_bits);
  uint32_t magnitude = bits & (sign - 1), unit = 1u << format->mantissa_bits;
  int exponent = lowest_exponent(format) - format->mantissa_bits;
  float value;
  if (magnitude > format->largest)
    value = format->has_infinity && magnitude == format->largest + 1 ? INFINITY : NAN;
  else if (magnitude < unit)
    value = magnitude * power_of_two(exponent);
  else
    value = (unit + magnitude % unit) * power_of_two(exponent + magnitude / unit - 1);
  return format->is_signed && bits & sign ? -value : value;
}

/* Of any type of at most 32 bits, of which tensor cores take the low ones. */
float value_of(uint32_t bits, Type type) {
  switch (type) {
    case U8: return (uint8_t)bits;
    case S8: return (int8_t)bits;
    case F16: return float_of_half(bits);
    case BF16: return float_of(bits << 16);
    case TF32: return float_of(bits >> TF32_DROPS << TF32_DROPS);
    case F32: return float_of(bits);
    case UE8M0: return (uint8_t)bits == 0xFF ? NAN : power_of_two((uint8_t)bits - 127);
    default: return value_of_narrow(bits, &FORMATS[type]);
  }
}

static double rounded(double steps, Rounding rounding) {
  switch (rounding) {
    case TO_NEAREST: return rint(steps);
    case TO_ZERO: return trunc(steps);
    case DOWN: return floor(steps);
    case UP: return ceil(steps);
    default: return round(steps);
  }
}

static uint32_t magnitude_for(double value, Type type, Rounding rounding, bool saturates) {
  const Format *format = &FORMATS[type];
  bool has_subnormals = type != UE8M0;
  int lowest = lowest_exponent(format) - !has_subnormals;
  int exponent = (int)(bits_of_double(value) >> 52 & 0x7FF) - 1023;
  if (exponent < lowest) exponent = lowest;
  if (exponent < 128) {
    double steps = rounded(value * power_of_two(format->mantissa_bits - exponent), rounding);
    uint32_t bits =
        ((uint32_t)(exponent - lowest) << format->mantissa_bits) + (uint32_t)fabs(steps);
    if (bits && !has_subnormals) bits--;
    if (bits <= format->largest) return bits;
  }
  bool rounds_inwards = rounding == TO_ZERO || rounding == (value < 0 ? UP : DOWN);
  return saturates || (rounds_inwards && !isinf(value)) ? format->largest : format->largest + 1;
}

uint32_t bits_for(double value, Type type, Rounding rounding, bool saturates) {
  const Format *format = &FORMATS[type];
  uint32_t sign = 1u << (format->exponent_bits + format->mantissa_bits);
  uint32_t bits = isnan(value) ? sign - 1 : magnitude_for(value, type, rounding, saturates);
  if (format->is_signed && signbit(value) && !isnan(value)) bits |= sign;
  return type == TF32 ? bits << TF32_DROPS : bits;
}
