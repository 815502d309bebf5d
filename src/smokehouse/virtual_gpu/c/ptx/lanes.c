/* The operations in which each lane goes by itself. The compiler turns them into vector code.
 * They run on inactive lanes too, so none may crash on any value. */
#include "decoder.h"

typedef uint8_t u8;
typedef int8_t s8;
typedef uint16_t u16;
typedef int16_t s16;
typedef uint32_t u32;
typedef int32_t s32;
typedef uint64_t u64;
typedef int64_t s64;
typedef float f32;
typedef double f64;

#define ACCESS(T, from_bits, to_bits)                                                     \
  static inline T get_##T(const u32 *row, int i) {                                        \
    return sizeof(T) < 8 ? from_bits(row[i]) : from_bits(row[i] | (u64)row[i + WARP] << 32); \
  }                                                                                       \
  static inline void put_##T(u32 *row, int i, T value) {                                  \
    row[i] = to_bits(value);                                                              \
    if (sizeof(T) == 8) row[i + WARP] = (u64)to_bits(value) >> 32;                        \
  }
ACCESS(u8, (u8), ) ACCESS(s8, (s8), ) ACCESS(u16, (u16), ) ACCESS(s16, (s16), )
ACCESS(u32, (u32), ) ACCESS(s32, (s32), ) ACCESS(u64, (u64), ) ACCESS(s64, (s64), )
ACCESS(f32, float_of, bits_of_float) ACCESS(f64, double_of, bits_of_double)

/* `name` for the type T gives a D, from a of that type, b of the type B and c of the type C. */
#define MIXED(name, T, D, B, C, expression)                                                     \
  static void name##_##T(u32 *d, const u32 *row_a, const u32 *row_b, const u32 *row_c) {        \
    _Pragma("GCC ivdep") for (int i = 0; i < WARP; i++) {                                       \
      __attribute__((unused)) T a = get_##T(row_a, i);                                          \
      __attribute__((unused)) B b = get_##B(row_b, i);                                          \
      __attribute__((unused)) C c = get_##C(row_c, i);                                          \
      put_##D(d, i, expression);                                                                \
    }                                                                                           \
  }                                                                                             \
  static const Operation operation_##name##_##T IN_TABLE("operations") =                        \
      {#name, #T, #D, name##_##T};
#define PLAIN(name, T, expression) MIXED(name, T, T, T, T, expression)
#define TEST(name, T, condition) MIXED(name, T, u32, T, T, -(u32)(condition))
#define BITS(T) (8 * sizeof(T))

/* Integers. The build makes signed ones wrap. */

#define ORDERED(T)                                                  \
  TEST(eq, T, a == b) TEST(lt, T, a < b) TEST(le, T, a <= b)        \
  TEST(gt, T, a > b) TEST(ge, T, a >= b) TEST(ne, T, a < b || a > b)

/* A float64 divides 32 bits exactly, and as vector code. */
#define QUOTIENT(T, Twice) (sizeof(T) < 8 ? (T)((f64)a / (b + !b)) : (T)((Twice)a / (b + !b)))

#define ANY_INTEGER(T, Twice)                                       \
  ORDERED(T)                                                        \
  PLAIN(min, T, a < b ? a : b)                                      \
  PLAIN(max, T, a > b ? a : b)                                      \
  PLAIN(mul_hi, T, (Twice)a * b >> BITS(T))                         \
  PLAIN(div, T, QUOTIENT(T, Twice) | (T)-(b == 0))                  \
  PLAIN(rem, T, a - QUOTIENT(T, Twice) * b)

/* Those that are the same with a sign and without are kept once. */
#define UNSIGNED(T, Twice)                                          \
  ANY_INTEGER(T, Twice)                                             \
  MIXED(shl, T, T, u32, u32, b < BITS(T) ? a << b : 0)              \
  MIXED(shr, T, T, u32, u32, b < BITS(T) ? a >> b : 0)

#define SIGNED(T, Twice)                                            \
  ANY_INTEGER(T, Twice)                                             \
  PLAIN(abs, T, a < 0 ? -a : a)                                     \
  MIXED(shr, T, T, u32, u32, a >> (b < BITS(T) ? b : BITS(T) - 1))

UNSIGNED(u16, u32) UNSIGNED(u32, u64) UNSIGNED(u64, unsigned __int128)
SIGNED(s16, s32) SIGNED(s32, s64) SIGNED(s64, __int128)

static inline u64 low_bits(u32 count) { return count < 64 ? (1ULL << count) - 1 : ~0ULL; }

static inline u64 reversed(u64 bits) {
  bits = (bits & 0x5555555555555555) << 1 | (bits >> 1 & 0x5555555555555555);
  bits = (bits & 0x3333333333333333) << 2 | (bits >> 2 & 0x3333333333333333);
  return __builtin_bswap64((bits & 0x0F0F0F0F0F0F0F0F) << 4 | (bits >> 4 & 0x0F0F0F0F0F0F0F0F));
}

/* The low bits of these do not depend on the high ones, so 32 bits also serve for 16. */
#define WORD(T)                                                                              \
  PLAIN(copy, T, a) PLAIN(not, T, ~a) PLAIN(neg, T, -a)                                      \
  PLAIN(and, T, a & b) PLAIN(or, T, a | b) PLAIN(xor, T, a ^ b)                              \
  PLAIN(add, T, a + b) PLAIN(sub, T, a - b) PLAIN(mul_lo, T, a * b) PLAIN(mad_lo, T, a * b + c) \
  MIXED(selp, T, T, T, u32, c ? a : b)                                                       \
  MIXED(popc, T, u32, T, T, __builtin_popcountll(a))                                         \
  MIXED(clz, T, u32, T, T, a ? __builtin_clzll(a) - (64 - BITS(T)) : BITS(T))                \
  PLAIN(brev, T, reversed(a) >> (64 - BITS(T)))                                              \
  MIXED(bfe, T, T, u8, u8, b < BITS(T) ? a >> b & low_bits(c) : 0)                           \
  MIXED(field, T, T, u8, u8, b < BITS(T) ? low_bits(c) << b : 0)                             \
  PLAIN(blend, T, (a & c) | (b & ~c))                                                        \
  MIXED(addc, T, T, T, u32, a + b + c)                                                       \
  MIXED(subc, T, T, T, u32, a - b - c)                                                       \
  MIXED(carry, T, u32, T, u32, c ? (T)(a + b) < a || (T)(a + b) == (T)-1 : (T)(a + b) < a)   \
  MIXED(borrow, T, u32, T, u32, c ? a <= b : a < b)
WORD(u32) WORD(u64)

static inline s64 signed_field(s64 value, u8 start, u8 length) {
  if (!length) return 0;
  value >>= start < 64 ? start : 63;
  return length < 64 ? (s64)((u64)value << (64 - length)) >> (64 - length) : value;
}
MIXED(bfe, s32, s32, u8, u8, signed_field(a, b, c))
MIXED(bfe, s64, s64, u8, u8, signed_field(a, b, c))

#define WIDENING(T, Twice) MIXED(mad_wide, T, Twice, T, Twice, (Twice)a * b + c)
WIDENING(u16, u32) WIDENING(s16, s32) WIDENING(u32, u64) WIDENING(s32, s64)

static inline u32 permuted(u64 bytes, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, selectors >>= 4) {
    u8 byte = bytes >> 8 * (selectors & 7);
    result |= (u32)(selectors & 8 ? (u8)((s8)byte >> 7) : byte) << 8 * i;
  }
  return result;
}

/* b has the truth table's four bits for a and c. */
#define IF_BIT(n, bits) (-(b >> n & 1) & (bits))
PLAIN(lookup, u32, IF_BIT(0, ~a & ~c) | IF_BIT(1, ~a & c) | IF_BIT(2, a & ~c) | IF_BIT(3, a & c))
PLAIN(prmt, u32, permuted(a | (u64)b << 32, c))
PLAIN(shf_l, u32, (a | (u64)b << 32) << (c & 63) >> 32)
PLAIN(shf_r, u32, (a | (u64)b << 32) >> (c & 63))
PLAIN(pack, u32, (a & ((1u << (c & 31)) - 1)) | b << (c & 31)) /* a has c bits */

/* Floats. What PTX only approximates is computed in full. */

#define FLOAT(T, f)                                                                \
  ORDERED(T)                                                                       \
  TEST(equ, T, !(a < b || a > b)) TEST(neu, T, a != b) TEST(ltu, T, !(a >= b))     \
  TEST(leu, T, !(a > b)) TEST(gtu, T, !(a <= b)) TEST(geu, T, !(a < b))            \
  TEST(num, T, !isunordered(a, b)) TEST(nan, T, isunordered(a, b))                 \
  TEST(finite, T, isfinite(a) != 0) TEST(infinite, T, isinf(a) != 0)               \
  TEST(number, T, !isnan(a)) TEST(notanumber, T, isnan(a) != 0)                    \
  TEST(normal, T, isnormal(a) || a == 0)                                           \
  TEST(subnormal, T, fpclassify(a) == FP_SUBNORMAL)                                \
  PLAIN(add, T, a + b) PLAIN(sub, T, a - b) PLAIN(mul, T, a * b) PLAIN(div, T, a / b) \
  PLAIN(fma, T, fma##f(a, b, c)) PLAIN(neg, T, -a) PLAIN(abs, T, fabs##f(a))       \
  PLAIN(rcp, T, 1 / a) PLAIN(sqrt, T, sqrt##f(a)) PLAIN(rsqrt, T, 1 / sqrt(a))     \
  PLAIN(copysign, T, copysign##f(b, a))                                            \
  PLAIN(min, T, (a < b) | (b != b) | ((a == b) & (copysign##f(1, a) < 0)) ? a : b) \
  PLAIN(max, T, (a > b) | (b != b) | ((a == b) & (copysign##f(1, b) < 0)) ? a : b) \
  PLAIN(keep_nan, T, isunordered(b, c) ? NAN : a)                                  \
  PLAIN(saturate, T, a > 1 ? 1 : a > 0 ? a : 0) PLAIN(relu, T, a <= 0 ? 0 : a)     \
  PLAIN(rni, T, rint##f(a)) PLAIN(rzi, T, trunc##f(a))                             \
  PLAIN(rmi, T, floor##f(a)) PLAIN(rpi, T, ceil##f(a))
FLOAT(f32, f) FLOAT(f64, )

PLAIN(ex2, f32, exp2f(a)) PLAIN(lg2, f32, log2f(a)) PLAIN(tanh, f32, tanhf(a))
PLAIN(sin, f32, sinf(a)) PLAIN(cos, f32, cosf(a))
PLAIN(flush, u32, a & 0x7F800000 ? a : a & 0x80000000)

/* Conversions. */

#define FROM_INTEGER(T, Widest) \
  MIXED(extend, T, Widest, T, T, a) MIXED(to_f32, T, f32, T, T, a) MIXED(to_f64, T, f64, T, T, a)
FROM_INTEGER(u8, u32) FROM_INTEGER(s8, s32) FROM_INTEGER(u16, u32) FROM_INTEGER(s16, s32)
FROM_INTEGER(u32, u64) FROM_INTEGER(s32, s64) FROM_INTEGER(u64, u64) FROM_INTEGER(s64, s64)

/* They saturate. A NaN gives zero, or the sign bit alone from a float64 or into 64 bits. */
#define TO_INTEGER(T, D, least, most)                                                      \
  MIXED(to_##D, T, D, T, T,                                                                \
        a != a ? (D)(sizeof(T) == 8 || sizeof(D) == 8 ? 1ULL << (BITS(D) - 1) : 0)         \
        : a <= (T)(least) ? (D)(least) : a >= (T)(most) ? (D)(most) : (D)a)
#define TO_INTEGERS(T)                                                                     \
  TO_INTEGER(T, u8, 0, UINT8_MAX) TO_INTEGER(T, s8, INT8_MIN, INT8_MAX)                    \
  TO_INTEGER(T, u16, 0, UINT16_MAX) TO_INTEGER(T, s16, INT16_MIN, INT16_MAX)               \
  TO_INTEGER(T, u32, 0, UINT32_MAX) TO_INTEGER(T, s32, INT32_MIN, INT32_MAX)               \
  TO_INTEGER(T, u64, 0, UINT64_MAX) TO_INTEGER(T, s64, INT64_MIN, INT64_MAX)
TO_INTEGERS(f32) TO_INTEGERS(f64)

/* Adding a half leaves the bits of a subnormal float16 at the end of a float32, rounded. */
static inline u32 half_of(u32 bits) {
  u32 magnitude = bits & 0x7FFFFFFF, is_small = -(u32)(magnitude < 113u << 23);
  u32 subnormal = bits_of_float(float_of(magnitude) + 0.5f) - bits_of_float(0.5f);
  u32 normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  u32 half = (subnormal & is_small) | ((normal < 0x7C00 ? normal : 0x7C00) & ~is_small);
  return (half | (bits >> 16 & 0x8000)) | (-(u32)(magnitude > 0x7F800000) & 0x7FFF);
}

MIXED(to_f64, f32, f64, f32, f32, a) MIXED(to_f32, f64, f32, f64, f64, a)
PLAIN(to_f16, u32, half_of(a))
PLAIN(to_bf16, u32, (a & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : (a + 0x7FFF + (a >> 16 & 1)) >> 16)
MIXED(from_f16, u32, f32, u32, u32, float_of_half(a >> (b & 31))) /* b is where it starts */
PLAIN(from_bf16, u32, a >> (b & 31) << 16)

/* Any other format, which c names. For `to_any`, b has the rounding, and 8 if it saturates. */
MIXED(from_any, u32, f32, u32, u32, value_of(a >> (b & 31), c))
MIXED(to_any, f32, u32, u32, u32, bits_for(a, c, b & 7, b & 8))
MIXED(to_any, f64, u32, u32, u32, bits_for(a, c, b & 7, b & 8))
