/* Operands: as they are written, and as the registers that instructions read and write. */
#include "decoder.h"

#include <ctype.h>

static Operand number_in(const char *text) {
  char form = text[0] == '0' ? tolower(text[1]) : 0;
  if (form == 'f') {
    uint32_t bits = strtoul(text + 2, NULL, 16);
    return (Operand){.kind = REAL, .real = float_of(bits), .number = bits, .is_float32 = true};
  }
  if (form == 'd') return (Operand){.kind = REAL, .real = double_of(strtoull(text + 2, NULL, 16))};
  if (form == 'b') return (Operand){.kind = INTEGER, .number = strtoull(text + 2, NULL, 2)};
  if (form != 'x' && strpbrk(text, ".e")) return (Operand){.kind = REAL, .real = atof(text)};
  return (Operand){.kind = INTEGER, .number = strtoull(text, NULL, 0)};
}

/* `a<2>` declares a0 and a1, and leaves `a` free. */
Name *name_of_range(const Name *name, size_t stem) {
  char text[stem + 1];
  memcpy(text, name->text, stem);
  text[stem] = '<';
  return name_for(text, stem + 1);
}

static Operand meaning_of(const Name *name) {
  if (name->symbol) return name->symbol->meaning;
  size_t length = strlen(name->text), stem = length;
  while (stem && isdigit((unsigned char)name->text[stem - 1])) stem--;
  const Symbol *range = stem < length ? name_of_range(name, stem)->symbol : NULL;
  int number = atoi(name->text + stem);
  while (range && number >= range->range) range = range->hidden;
  if (range) {
    Operand one = range->meaning;
    one.row += number * one.rows;
    return one;
  }
  if (!strcmp(name->text, "_")) return (Operand){.kind = SINK};
  if (!strcmp(name->text, "WARP_SZ")) return (Operand){.kind = INTEGER, .number = WARP};
  Register special = special_register(name->text);
  return (Operand){.kind = special ? REGISTER : FUNCTION, .row = special, .rows = 1, .name = name};
}

static Operand read_group(const char *closing) {
  LIST(Operand) items = {0};
  while (!is(decoder.at, closing)) {
    APPEND(items, read_operand());
    if (is(decoder.at, ",")) decoder.at++;
  }
  decoder.at++;
  Operand group = {.kind = GROUP, .count = items.count};
  group.items = scratch((items.count + 1) * sizeof(Operand));
  if (items.count) memcpy(group.items, items.items, items.count * sizeof(Operand));
  free(items.items);
  return group;
}

static Operand read_term(void) {
  const Name *name = decoder.at++->name;
  Operand term;
  switch (name->text[0]) {
    case '[': return read_group("]");
    case '{': return read_group("}");
    case '(': return read_group(")");
    case '!':
      term = read_term();
      term.is_negated = true;
      return term;
    case '-':
      term = read_term();
      term.number = term.is_float32 ? term.number ^ 0x80000000 : (int64_t)-(uint64_t)term.number;
      term.real = -term.real;
      return term;
    case '0' ... '9': return number_in(name->text);
    case 'a' ... 'z': case 'A' ... 'Z': case '_': case '$': case '%': return meaning_of(name);
    default: unsupported();
  }
}

Operand read_operand(void) {
  Operand operand = read_term();
  while (is(decoder.at, "+") || is(decoder.at, "-")) {
    decoder.at += is(decoder.at, "+");
    Operand offset = read_term();
    if (offset.kind != INTEGER) unsupported();
    operand.number += offset.number;
  }
  if (!is(decoder.at, "|")) return operand;
  decoder.at++;
  Operand pair = {.kind = GROUP, .count = 2, .items = scratch(2 * sizeof(Operand))};
  pair.items[0] = operand;
  pair.items[1] = read_term();
  return pair;
}

static Register real_constant(Operand operand, Type type) {
  if (is_wide(type)) return constant(bits_of_double(operand.real), type);
  if (FORMATS[type].bits != 32) unsupported();
  return constant(operand.is_float32 ? operand.number : bits_of_float(operand.real), type);
}

Register source(Operand operand, Type type) {
  switch (operand.kind) {
    case INTEGER: return constant(type == PRED ? -(operand.number != 0) : operand.number, type);
    case REAL: return real_constant(operand, type);
    case VARIABLE:
      return compute("add", is_wide(type) ? U64 : U32, operand.row, constant(operand.number, type),
                     0);
    case REGISTER:
      if (operand.is_negated) return compute("not", U32, operand.row, 0, 0);
      if (is_wide(type) && operand.rows < 2) return compute("extend", U32, operand.row, 0, 0);
      return operand.row;
    case GROUP:
      if (operand.count == 1) return source(operand.items[0], type);
      unsupported();
    case FUNCTION: stop(LACKING, decoder.statement.line, "%s in PTX", operand.name->text);
    default: unsupported();
  }
}

Register target(Operand operand, Type type) {
  if (count_of(operand) != 1) unsupported();
  operand = item(operand, 0);
  if (operand.kind == SINK) return new_register(2, ORDINARY);
  if (operand.kind != REGISTER || operand.rows < 1 + is_wide(type)) unsupported();
  return operand.row;
}

void set_address(Instruction *in, Operand address, Space space) {
  Operand base = item(address, 0);
  if (base.kind != REGISTER && base.kind != VARIABLE && base.kind != INTEGER) unsupported();
  in->space = base.kind == VARIABLE ? base.space : space;
  in->a = base.row;
  in->number = base.number;
  in->has_wide_address = base.rows == 2;
}

Register address_value(Operand address, Type type) {
  Operand base = item(address, 0);
  if (base.kind != REGISTER || !base.number) return source(base, type);
  return compute("add", type, source(base, type), constant(base.number, type), 0);
}
