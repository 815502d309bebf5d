/* A module's declarations and scopes. A function is decoded into each place that calls it. */
#include "decoder.h"

static LIST(Name *) declared; /* in the open scopes, the innermost last */
static int depth_of_calls;

static void misread(void) {
  stop(LACKING, decoder.at->line, "PTX that has `%s` there", decoder.at->name->text);
}

static bool accept(const char *text) { return is(decoder.at, text) && decoder.at++; }

static void expect(const char *text) {
  if (!accept(text)) misread();
}

static void skip_to(const char *text) {
  for (; !is(decoder.at, text); decoder.at++)
    if (is(decoder.at, "")) misread();
}

static int64_t read_integer(void) { return strtoll(decoder.at++->name->text, NULL, 0); }

static void declare(Name *name, Operand meaning, int range) {
  Symbol *symbol = scratch(sizeof *symbol);
  *symbol = (Symbol){meaning, range, name->symbol};
  name->symbol = symbol;
  APPEND(declared, name);
}

static void close_scope(size_t outer) {
  while (declared.count > outer) {
    Name *name = declared.items[--declared.count];
    name->symbol = name->symbol->hidden;
  }
}

int new_label(void) { return APPEND(decoder.labels, 0) - decoder.labels.items; }

/* Declarations. */

typedef struct {
  size_t size, alignment;
  Name *name;
  size_t count;
} Declaration;

/* From after the state space up to the name. */
static Declaration read_attributes(void) {
  Declaration found = {.count = 1};
  bool is_pointer = false, is_pair;
  while (decoder.at->name->text[0] == '.') {
    const char *word = decoder.at++->name->text + 1;
    Type type = type_named(word, &is_pair);
    is_pointer |= !strncmp(word, "ptr", 3);
    if (type) found.size = round_up(FORMATS[type].bits << is_pair, 8) / 8;
    if (!strcmp(word, "b128")) found.size = 16;
    if (word[0] == 'v') misread();
    if (strcmp(word, "align")) continue;
    int64_t alignment = read_integer();
    if (!is_pointer) found.alignment = alignment; /* A pointer's is that of what it points at. */
  }
  if (!found.size) misread();
  if (!found.alignment) found.alignment = found.size;
  return found;
}

static Declaration read_variable(void) {
  Declaration found = read_attributes();
  found.name = decoder.at++->name;
  while (accept("[")) {
    found.count *= is(decoder.at, "]") ? 0 : read_integer();
    expect("]");
  }
  return found;
}

static size_t place_in(size_t *used, Declaration variable) {
  size_t offset = round_up(*used, variable.alignment);
  *used = offset + variable.size * variable.count;
  return offset;
}

static void declare_registers(void) {
  bool is_predicate = is(decoder.at, ".pred");
  int rows = read_attributes().size > 4 ? 2 : 1;
  do {
    Name *name = decoder.at++->name;
    int range = accept("<") ? read_integer() : 0;
    if (range) expect(">");
    Operand first = {.kind = REGISTER, .row = new_register(rows, ORDINARY), .rows = rows};
    first.is_predicate = is_predicate;
    for (int i = 1; i < range; i++) new_register(rows, ORDINARY);
    declare(range ? name_of_range(name, strlen(name->text)) : name, first, range);
  } while (accept(","));
}

/* The arguments of a call are kept in local memory too. */
static void declare_local(void) {
  Declaration variable = read_variable();
  size_t offset = place_in(&decoder.program->local_bytes, variable);
  declare(variable.name, (Operand){.kind = VARIABLE, .space = LOCAL, .number = offset}, 0);
}

static void declare_shared(void) {
  Declaration variable = read_variable();
  Operand place = {.kind = VARIABLE, .space = SHARED, .rows = 1};
  place.row = special_register(variable.count ? "shared" : "dynamic_shared");
  if (variable.count) place.number = place_in(&decoder.program->shared_bytes, variable);
  declare(variable.name, place, 0);
}

static void declare_global(void) {
  Declaration variable = read_variable();
  size_t size = variable.size * variable.count;
  char *bytes = memset(aligned_alloc(256, round_up(size + 1, 256)), 0, size + 1);
  APPEND(decoder.program->variables, (Span){(uintptr_t)bytes, size});
  if (accept("=")) {
    Operand values = read_operand();
    if ((size_t)count_of(values) > variable.count) misread();
    for (int i = 0; i < count_of(values); i++) {
      Operand value = item(values, i);
      if (value.kind == REAL && !value.is_float32) value.number = bits_of_double(value.real);
      if (value.kind != INTEGER && value.kind != REAL) misread();
      memcpy(bytes + i * variable.size, &value.number, variable.size);
    }
  }
  declare(variable.name, (Operand){.kind = VARIABLE, .space = GLOBAL, .number = (intptr_t)bytes},
          0);
}

static bool read_declaration(void) {
  if (accept(".reg"))
    declare_registers();
  else if (accept(".local") || accept(".param"))
    declare_local();
  else if (accept(".shared"))
    declare_shared();
  else if (accept(".global") || accept(".const"))
    declare_global();
  else if (accept(".pragma"))
    skip_to(";");
  else
    return false;
  expect(";");
  return true;
}

/* Bodies. */

/* A label may be used before its line. Returns the token after the closing brace. */
static const Token *end_of_scope(const Token *at, bool declares_labels) {
  for (int depth = 1; depth; at++) {
    char first = at->name->text[0];
    if (!first) misread();
    depth += (first == '{') - (first == '}');
    if (declares_labels && depth == 1 && at[1].name->text[0] == ':')
      declare(at->name, (Operand){.kind = LABEL, .number = new_label()}, 0);
  }
  return at;
}

static void read_label(void) {
  Operand *label = &decoder.at->name->symbol->meaning;
  decoder.statement = (Statement){.line = decoder.at->line, .opcode = ".branchtargets"};
  decoder.at += 2;
  if (!accept(".branchtargets")) {
    emit_label(label->number);
    return;
  }
  int count = 1;
  for (const Token *at = decoder.at; !is(at, ";") && !is(at, ""); at++) count += is(at, ",");
  *label = (Operand){.kind = GROUP, .count = count, .items = scratch(count * sizeof(Operand))};
  for (int i = 0; i < count; i++, decoder.at++) label->items[i] = read_operand();
}

static void read_body(void) {
  size_t outer = declared.count;
  expect("{");
  end_of_scope(decoder.at, true);
  while (!accept("}")) {
    if (is(decoder.at, "{"))
      read_body();
    else if (is(decoder.at + 1, ":"))
      read_label();
    else if (!accept(";") && !read_declaration())
      decode_statement();
  }
  close_scope(outer);
}

static void bind_parameters(Operand given) {
  if (!accept("(")) return;
  for (int i = 0; !accept(")"); i++, accept(",")) {
    expect(".param");
    if (i >= given.count) misread();
    declare(read_variable().name, given.items[i], 0);
  }
}

static void inline_call(const Token *definition, Operand results, Operand arguments) {
  enum { DEEPEST_CALL = 32 };
  if (++depth_of_calls > DEEPEST_CALL) stop(LACKING, definition->line, "recursion in PTX");
  const Token *after_call = decoder.at;
  int outer_return = decoder.return_label;
  size_t outer = declared.count;
  decoder.return_label = new_label();
  if (decoder.statement.guard) {
    decoder.statement.is_guard_negated ^= true;
    emit_branch(decoder.return_label);
  }
  decoder.at = definition;
  if (is(decoder.at, "(")) bind_parameters(results);
  decoder.at++;
  bind_parameters(arguments);
  skip_to("{");
  read_body();
  decoder.statement.guard = 0;
  emit_label(decoder.return_label);
  close_scope(outer);
  decoder.at = after_call;
  decoder.return_label = outer_return;
  depth_of_calls--;
}

DECODER(decode_call, "call") {
  ignore("uni");
  bool has_results = OPERAND(0).kind == GROUP;
  Operand function = OPERAND(has_results), arguments = OPERAND(has_results + 1);
  if (function.kind != FUNCTION) unsupported();
  if (function.definition)
    inline_call(function.definition, OPERAND(0), arguments);
  else if (!emit_built_in_call(function.name->text, arguments))
    stop(LACKING, decoder.statement.line, "the device function %s", function.name->text);
}

/* The module. */

/* Notes where a function or a kernel is defined, and goes past it. */
static void read_function(void) {
  const Token *start = decoder.at;
  if (is(decoder.at, "(")) skip_to(")");
  accept(")");
  Name *name = decoder.at->name;
  while (!is(decoder.at, ";") && !is(decoder.at, "{"))
    if (is(decoder.at++, "")) misread();
  if (accept(";")) return;
  declare(name, (Operand){.kind = FUNCTION, .name = name, .definition = start}, 0);
  decoder.at = end_of_scope(decoder.at + 1, false);
}

static void declare_parameters(void) {
  Program *program = decoder.program;
  if (!accept("(")) return;
  for (; !accept(")"); accept(",")) {
    expect(".param");
    Declaration parameter = read_variable();
    size_t offset = place_in(&program->parameter_bytes, parameter);
    APPEND(program->parameters, (Parameter){offset, parameter.size * parameter.count});
    Operand place = {.kind = VARIABLE, .space = GLOBAL, .number = offset, .rows = 2};
    place.row = special_register("parameters");
    declare(parameter.name, place, 0);
  }
}

void decode_kernel(const Token *tokens, const char *kernel) {
  declared.count = depth_of_calls = 0;
  for (decoder.at = tokens; !is(decoder.at, "");) {
    if (accept(".func") || accept(".entry"))
      read_function();
    else if (!read_declaration())
      decoder.at++; /* a version, a target, or how far a name is visible */
  }
  const Symbol *entry = name_for(kernel, strlen(kernel))->symbol;
  if (!entry || !entry->meaning.definition) stop(LACKING, 0, "a kernel that its PTX leaves out");
  decoder.at = entry->meaning.definition + 1;
  declare_parameters();
  skip_to("{");
  read_body();
  decoder.statement.guard = 0;
  emit_exit();
}
