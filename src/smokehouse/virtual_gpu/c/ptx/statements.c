/* One instruction's text, and what its decoder makes instructions with. */
#include "decoder.h"

Decoder decoder;
extern const Opcode __start_opcodes[], __stop_opcodes[];
extern const Operation __start_operations[], __stop_operations[];

void unsupported(void) {
  stop(LACKING, decoder.statement.line, "the PTX instruction %s", decoder.statement.opcode);
}

static int place_among(const char *words, const char *word) {
  size_t length = strlen(word);
  for (int place = 0; *words; place++) {
    size_t own = strcspn(words, " ");
    if (own == length && !strncmp(words, word, length)) return place;
    words += own + (words[own] == ' ');
  }
  return -1;
}

/* Untyped bits count as unsigned. */
Type type_named(const char *word, bool *is_pair) {
  size_t length = strlen(word);
  *is_pair = length > 2 && !strcmp(word + length - 2, "x2");
  length -= 2 * *is_pair;
  for (Type type = PRED; type < TYPE_COUNT; type++) {
    const char *name = FORMATS[type].name;
    bool starts_alike = word[0] == name[0] || (word[0] == 'b' && name[0] == 'u');
    if (starts_alike && strlen(name) == length && !strncmp(word + 1, name + 1, length - 1))
      return type;
  }
  return NO_TYPE;
}

static void split_opcode(Statement *statement) {
  char *words = strcpy(scratch(strlen(statement->opcode) + 1), statement->opcode);
  statement->base = strsep(&words, ".");
  for (char *word; (word = strsep(&words, "."));) {
    if (statement->type_count == COUNT(statement->types)) unsupported();
    if (statement->modifier_count == COUNT(statement->modifiers)) unsupported();
    Type type = type_named(word, &statement->is_pair[statement->type_count]);
    if (type)
      statement->types[statement->type_count++] = type;
    else
      statement->modifiers[statement->modifier_count++] = word;
  }
}

void decode_statement(void) {
  Statement *statement = &decoder.statement;
  *statement = (Statement){.line = decoder.at->line, .opcode = decoder.at->name->text};
  if (is(decoder.at, "@")) {
    decoder.at++;
    Operand guard = read_operand();
    statement->is_guard_negated = guard.is_negated;
    guard.is_negated = false;
    statement->guard = source(guard, PRED);
  }
  statement->opcode = decoder.at++->name->text;
  split_opcode(statement);
  while (!is(decoder.at, ";")) {
    if (statement->operand_count == COUNT(statement->operands)) unsupported();
    statement->operands[statement->operand_count++] = read_operand();
    if (is(decoder.at, ",")) decoder.at++;
  }
  decoder.at++;
  const Opcode *opcode = __start_opcodes;
  while (opcode < __stop_opcodes && place_among(opcode->bases, statement->base) < 0) opcode++;
  if (opcode == __stop_opcodes) unsupported();
  opcode->decode();
  if (statement->modifier_count) unsupported();
}

static void drop_modifier(int i) {
  Statement *statement = &decoder.statement;
  char **at = &statement->modifiers[i];
  memmove(at, at + 1, (--statement->modifier_count - i) * sizeof *at);
}

int take_one_of(const char *modifiers) {
  for (int i = 0; i < decoder.statement.modifier_count; i++) {
    int place = place_among(modifiers, decoder.statement.modifiers[i]);
    if (place < 0) continue;
    drop_modifier(i);
    return place;
  }
  return -1;
}

bool take(const char *modifier) { return take_one_of(modifier) >= 0; }

const char *take_prefix(const char *prefix) {
  for (int i = 0; i < decoder.statement.modifier_count; i++) {
    const char *word = decoder.statement.modifiers[i];
    if (strncmp(word, prefix, strlen(prefix))) continue;
    drop_modifier(i);
    return word + strlen(prefix);
  }
  return NULL;
}

void ignore(const char *modifiers) {
  while (take(modifiers)) continue;
}

void ignore_all(void) { decoder.statement.modifier_count = 0; }

/* Every access is done at once, and there are no caches. */
void ignore_ordering(void) {
  ignore(
      "weak relaxed acquire release acq_rel volatile cta cluster gpu sys nc ca cg cs lu cv wb wt");
  while (take_prefix("L1::") || take_prefix("L2::")) continue;
}

Space take_space(void) {
  if (take("global const param param::entry param::func")) return GLOBAL;
  if (take("shared shared::cta shared::cluster")) return SHARED;
  return take("local") ? LOCAL : GENERIC;
}

/* The pointer holds until the next instruction is made. */
Instruction *emit(Execute *execute) {
  enum { LONGEST_PROGRAM = 4 << 20 };
  const Statement *statement = &decoder.statement;
  if (decoder.program->code.count == LONGEST_PROGRAM)
    stop(LACKING, statement->line, "a kernel of more than %d instructions", LONGEST_PROGRAM);
  Instruction in = {.execute = execute, .line = statement->line, .guard = statement->guard};
  in.is_guard_negated = statement->is_guard_negated;
  return APPEND(decoder.program->code, in);
}

Register *new_list(Instruction *in, int count) {
  in->count = count;
  return in->list = calloc(count, sizeof(Register));
}

static const Operation *operation_named(const char *name, Type type) {
  const char *wanted = FORMATS[type].name;
  for (const Operation *each = __start_operations; each < __stop_operations; each++)
    if (*each->name == *name && !strcmp(each->name, name) && !strcmp(each->type, wanted))
      return each;
  unsupported();
}

/* One step of lanes.c, into a register of its own. */
Register compute(const char *name, Type type, Register a, Register b, Register c) {
  const Operation *operation = operation_named(name, type == PRED ? U32 : type);
  Instruction *in = emit(NULL);
  in->compute = operation->compute;
  in->has_wide_result = strstr(operation->result, "64");
  in->a = a, in->b = b, in->c = c;
  return in->d = new_register(1 + in->has_wide_result, TEMPORARY);
}

/* A result that was just computed is written to its place at once, and may not be used again. */
void assign(Register to, Register from, Type type) {
  Program *program = decoder.program;
  bool is_fresh = decoder.rows.items[from] == TEMPORARY;
  Instruction *last = is_fresh ? &program->code.items[program->code.count - 1] : NULL;
  if (!last || !last->compute || last->d != from || last->has_wide_result != is_wide(type))
    compute("copy", is_wide(type) ? U64 : U32, from, 0, 0);
  program->code.items[program->code.count - 1].d = to;
}
