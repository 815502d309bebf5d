/* Loads, stores and atomics. An instruction's list has a row for each piece of `size` bytes. */
#include "decoder.h"

enum { IS_POLL = 1, SIGNALS_MBARRIER };

#define LOAD_AS(T)                                                      \
  for (int i = 0; i < in->count; i++) {                                 \
    uint32_t *row = warp->rows[in->list[i]];                            \
    if (lanes == ALL_LANES)                                             \
      _Pragma("GCC unroll 32")                                          \
      for (int lane = 0; lane < WARP; lane++) row[lane] = ((T *)places[lane])[i]; \
    else                                                                \
      FOR_LANES(lane, lanes) row[lane] = ((T *)places[lane])[i];        \
  }

/* The commonest load of all. Four lanes' vectors are turned into four pieces of rows at a time. */
static void load_four_words(Row *rows, const Register *list, char *const *places) {
  typedef uint32_t Four __attribute__((vector_size(16)));
  Four *x = (Four *)rows[list[0]], *y = (Four *)rows[list[1]], *z = (Four *)rows[list[2]],
       *w = (Four *)rows[list[3]];
  const Four LOW = {0, 4, 1, 5}, HIGH = {2, 6, 3, 7};
  for (int i = 0; i < WARP / 4; i++, places += 4) {
    Four a = *(Four *)places[0], b = *(Four *)places[1], c = *(Four *)places[2],
         d = *(Four *)places[3];
    Four ac_low = __builtin_shuffle(a, c, LOW), ac_high = __builtin_shuffle(a, c, HIGH);
    Four bd_low = __builtin_shuffle(b, d, LOW), bd_high = __builtin_shuffle(b, d, HIGH);
    x[i] = __builtin_shuffle(ac_low, bd_low, LOW), y[i] = __builtin_shuffle(ac_low, bd_low, HIGH);
    z[i] = __builtin_shuffle(ac_high, bd_high, LOW),
    w[i] = __builtin_shuffle(ac_high, bd_high, HIGH);
  }
}

static Next load(Warp *warp, const Instruction *in, Lanes lanes) {
  char *places[WARP];
  locate_all(warp, in, lanes, in->size * in->count, places);
  switch (in->size == 4 ? U32 : in->type) {
    case U32:
      if (in->count == 4 && lanes == ALL_LANES)
        load_four_words(warp->rows, in->list, places);
      else
        LOAD_AS(uint32_t)
      break;
    case U8: LOAD_AS(uint8_t) break;
    case S8: LOAD_AS(int8_t) break;
    case S16: LOAD_AS(int16_t) break;
    default: LOAD_AS(uint16_t) break;
  }
  run.polls += in->mode == IS_POLL;
  return in->mode == IS_POLL ? YIELD : GO_ON;
}

/* Kernels often load a value in every warp and store it in one, with no barrier between. A real
 * card's warps are near enough in step for that, so ours take turns around a global store. */
static bool waits_to_store(Warp *warp, const Instruction *in) {
  if (in->space != GLOBAL || run.warps == 1) return false;
  warp->has_waited_to_store ^= true;
  warp->next -= warp->has_waited_to_store;
  return warp->has_waited_to_store;
}

#define STORE_AS(T)                                                     \
  FOR_LANES(lane, lanes)                                                \
    for (int i = 0; i < in->count; i++) ((T *)places[lane])[i] = warp->rows[in->list[i]][lane];

static Next store(Warp *warp, const Instruction *in, Lanes lanes) {
  if (waits_to_store(warp, in)) return YIELD;
  char *places[WARP];
  locate_all(warp, in, lanes, in->size * in->count, places);
  if (run.watches_stores && in->space != SHARED && in->space != LOCAL)
    FOR_LANES(lane, lanes)
      for (int i = 0; i < in->count; i++)
        note_store(places[lane] + i * in->size, &warp->rows[in->list[i]][lane], in->size);
  switch (in->size) {
    case 4: STORE_AS(uint32_t) break;
    case 2: STORE_AS(uint16_t) break;
    default: STORE_AS(uint8_t) break;
  }
  if (in->mode == SIGNALS_MBARRIER)
    FOR_LANES(lane, lanes)
      signal_mbarrier(warp, in, warp->rows[in->b][lane], 0, -in->size * in->count);
  return in->space == GLOBAL ? YIELD : GO_ON;
}

/* The rows of a vector's elements, of which a 64-bit one has two. */
typedef struct {
  Register rows[16];
  int count, size;
} Pieces;

static Type moved_type(void) {
  if (!TYPE(0)) unsupported();
  return IS_PAIR(0) ? U32 : TYPE(0);
}

static Pieces pieces_of(Operand values, Register (*resolve)(Operand, Type)) {
  Type type = moved_type();
  Pieces pieces = {.size = is_wide(type) ? 4 : FORMATS[type].bits / 8};
  ignore("v2 v4 v8");
  if (count_of(values) > 8 || !pieces.size) unsupported();
  for (int i = 0; i < count_of(values); i++) {
    Register row = pieces.rows[pieces.count++] = resolve(item(values, i), type);
    if (is_wide(type)) pieces.rows[pieces.count++] = row + 1;
  }
  return pieces;
}

static Instruction *emit_access(Execute *execute, Operand address, Pieces pieces) {
  ignore_ordering();
  Instruction *in = emit(execute);
  set_address(in, address, take_space());
  memcpy(new_list(in, pieces.count), pieces.rows, pieces.count * sizeof(Register));
  in->size = pieces.size;
  in->type = moved_type();
  return in;
}

DECODER(decode_load, "ld ldu") {
  bool is_poll = take("volatile acquire relaxed cv");
  Type type = moved_type();
  emit_access(load, OPERAND(1), pieces_of(OPERAND(0), target))->mode = is_poll ? IS_POLL : 0;
  for (int i = 0; i < count_of(OPERAND(0)); i++) {
    Operand loaded = item(OPERAND(0), i);
    if (loaded.rows == 2 && !is_wide(type))
      assign(loaded.row, compute("extend", FORMATS[type].is_signed ? S32 : U32, loaded.row, 0, 0),
             U64);
  }
}

DECODER(decode_store, "st") {
  bool signals = take("async") && take("mbarrier::complete_tx::bytes");
  Register mbarrier = signals ? source(OPERAND(2), U32) : 0;
  Instruction *in = emit_access(store, OPERAND(0), pieces_of(OPERAND(1), source));
  in->mode = signals ? SIGNALS_MBARRIER : 0;
  in->b = mbarrier;
}

/* Atomics. */

static uint64_t float_sum(uint64_t old, uint64_t given, Type type) {
  if (type == F64) return bits_of_double(double_of(old) + double_of(given));
  return bits_for((double)value_of(old, type) + value_of(given, type), type, TO_NEAREST, false);
}

static bool is_less(uint64_t a, uint64_t b, Type type) {
  int unused = 64 - FORMATS[type].bits;
  if (is_float(type)) return value_of(a, type) < value_of(b, type);
  if (FORMATS[type].is_signed) return (int64_t)(a << unused) < (int64_t)(b << unused);
  return a << unused < b << unused;
}

uint64_t reduced(Reduction reduction, Type type, uint64_t old, uint64_t given) {
  switch (reduction) {
    case ADD: return is_float(type) ? float_sum(old, given, type) : old + given;
    case MIN: return is_less(given, old, type) ? given : old;
    case MAX: return is_less(old, given, type) ? given : old;
    case AND: return old & given;
    case OR: return old | given;
    case XOR: return old ^ given;
    case INCREMENT: return old >= given ? 0 : old + 1;
    case DECREMENT: return old == 0 || old > given ? given : old - 1;
    default: return given;
  }
}

int take_reduction(void) { return take_one_of("add min max and or xor inc dec exch cas"); }

/* The list has the rows that are given, and then as many for the old values. */
static Next atomic(Warp *warp, const Instruction *in, Lanes lanes) {
  if (waits_to_store(warp, in)) return YIELD;
  int count = in->count / 2, bytes = FORMATS[in->type].bits / 8, total = count * in->size;
  char *places[WARP], given[64], old[64];
  locate_all(warp, in, lanes, total, places);
  FOR_LANES(lane, lanes) {
    for (int i = 0; i < count; i++)
      memcpy(given + i * in->size, &warp->rows[in->list[i]][lane], in->size);
    if (run.watches_stores && in->space != SHARED) note_store(places[lane], given, total);
    memcpy(old, places[lane], total);
    uint64_t expected = is_wide(in->type) ? wide_value(warp, in->b, lane) : warp->rows[in->b][lane];
    for (int at = 0; at < total; at += bytes) {
      uint64_t before = 0, operand = 0;
      memcpy(&before, old + at, bytes);
      memcpy(&operand, given + at, bytes);
      if (in->mode == COMPARE_AND_SWAP && memcmp(&before, &expected, bytes)) continue;
      uint64_t after = reduced(in->mode, in->type, before, operand);
      memcpy(places[lane] + at, &after, bytes);
    }
    for (int i = 0; i < count; i++)
      memcpy(&warp->rows[in->list[count + i]][lane], old + i * in->size, in->size);
  }
  run.polls++;
  return YIELD;
}

DECODER(decode_atomic, "atom red") {
  bool has_result = !strcmp(decoder.statement.base, "atom");
  int reduction = take_reduction();
  if (reduction < 0) unsupported();
  ignore("noftz");
  bool compares = reduction == COMPARE_AND_SWAP;
  Register expected = compares ? source(OPERAND(2), TYPE(0)) : 0;
  Pieces pieces = pieces_of(OPERAND(has_result + 1 + compares), source);
  Pieces results = has_result ? pieces_of(OPERAND(0), target) : (Pieces){0};
  if (pieces.count > 8) unsupported();
  for (int i = 0; i < pieces.count; i++)
    pieces.rows[pieces.count + i] = has_result ? results.rows[i] : new_register(1, ORDINARY);
  pieces.count *= 2;
  Instruction *in = emit_access(atomic, OPERAND(has_result), pieces);
  in->type = TYPE(0);
  in->mode = reduction;
  in->b = expected;
}
