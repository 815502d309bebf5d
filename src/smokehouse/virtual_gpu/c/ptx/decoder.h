/* From the text of PTX to instructions. Whatever is not understood stops the decoding. */
#pragma once
#include "machine.h"

/* tokens.c */

typedef struct Symbol Symbol;

/* Each word has one, so that words compare and resolve at once. */
typedef struct {
  Symbol *symbol;
  char text[];
} Name;

typedef struct {
  Name *name;
  int line;
} Token;

void *scratch(size_t size); /* zeroed, and freed by `forget_text` */
Name *name_for(const char *text, size_t length);
Token *read_tokens(const char *ptx); /* The last is empty. */
void forget_text(void);

static inline bool is(const Token *token, const char *text) {
  return !strcmp(token->name->text, text);
}

/* operands.c */

typedef enum { REGISTER, INTEGER, REAL, VARIABLE, LABEL, FUNCTION, GROUP, SINK } Kind;

typedef struct Operand {
  Kind kind;
  Register row;   /* A variable's address is this register's value, plus `number`. */
  int rows;       /* that the register takes */
  int64_t number; /* also a label's, or the bits of a float32 */
  double real;
  Space space;
  bool is_negated, is_predicate, is_float32;
  int count; /* of a group in any kind of brackets, or of `a|b` */
  struct Operand *items;
  const Name *name;
  const Token *definition;
} Operand;

struct Symbol {
  Operand meaning;
  int range; /* of %r<100> */
  Symbol *hidden;
};

Name *name_of_range(const Name *name, size_t stem);
Operand read_operand(void);
Register source(Operand operand, Type type);
Register target(Operand operand, Type type);
void set_address(Instruction *in, Operand address, Space space);
Register address_value(Operand address, Type type);

static inline int count_of(Operand operand) { return operand.kind == GROUP ? operand.count : 1; }
static inline Operand item(Operand operand, int i) {
  return operand.kind == GROUP ? operand.items[i] : operand;
}

/* statements.c: the instruction that is being decoded. A modifier that no decoder takes is one
 * whose meaning would be lost, so the instruction is then refused. */

typedef struct {
  const char *opcode, *base;
  char *modifiers[16];
  int line, modifier_count, type_count, operand_count;
  Type types[6];
  bool is_pair[6]; /* as in f16x2 */
  Operand operands[12];
  Register guard;
  bool is_guard_negated;
} Statement;

typedef struct {
  const Token *at;
  Program *program;
  Statement statement;
  LIST(uint8_t) rows; /* what each is, before registers.c gives it its place */
  LIST(int64_t) labels;
  int return_label; /* of the function that is being inlined, or -1 */
  Register carry;
} Decoder;

extern Decoder decoder;

#define OPERAND(i) (decoder.statement.operands[i])
#define OPERANDS (decoder.statement.operand_count)
#define TYPE(i) (decoder.statement.types[i])
#define IS_PAIR(i) (decoder.statement.is_pair[i])

void unsupported(void) __attribute__((noreturn));
Type type_named(const char *word, bool *is_pair);
void decode_statement(void);
bool take(const char *modifier);
int take_one_of(const char *modifiers); /* its place among those words, or -1 */
const char *take_prefix(const char *prefix); /* the rest of that modifier, or NULL */
void ignore(const char *modifiers);
void ignore_all(void);
void ignore_ordering(void);
Space take_space(void);
Instruction *emit(Execute *execute);
Register *new_list(Instruction *in, int count);
Register compute(const char *operation, Type type, Register a, Register b, Register c);
void assign(Register to, Register from, Type type);

/* Tables that the linker gathers, so that each entry stands beside its code. */
#define IN_TABLE(name) __attribute__((used, section(name), aligned(8)))

typedef struct {
  const char *bases; /* the opcodes, without their modifiers */
  void (*decode)(void);
} Opcode;

#define DECODER(function, bases)                                                  \
  static void function(void);                                                     \
  static const Opcode opcode_##function IN_TABLE("opcodes") = {bases, function}; \
  static void function(void)

typedef struct {
  const char *name, *type, *result;
  Compute *compute;
} Operation;

/* registers.c */

enum { ORDINARY, TEMPORARY, PRESET, UPPER_HALF };

Register new_register(int rows, int role);
Register constant(uint64_t value, Type type);
Register special_register(const char *name); /* or 0 */
void place_registers(void);

/* module.c */

int new_label(void);
void decode_kernel(const Token *tokens, const char *kernel);

/* control.c */

void emit_label(int label);
void emit_branch(int label);
void emit_exit(void);
void emit_pause(void); /* The other warps get their turn. */
bool jumps_to(const Instruction *in, int64_t **targets, int *count);

/* conversions.c */

int take_rounding(void); /* or -1 */
void emit_rounding(int rounding);
Register widened(Register packed, Type type, int half);
Register narrowed(Register value, Type from, Type to, int rounding, bool saturates);

/* memory.c */

int take_reduction(void); /* or -1 */

/* barriers.c */

void emit_mbarrier_arrival(Operand address);

/* tensor_maps.c */

void decode_tensor_copy(bool reduces);

/* calls.c */

bool emit_built_in_call(const char *function, Operand arguments);
