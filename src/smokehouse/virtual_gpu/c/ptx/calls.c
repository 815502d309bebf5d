/* The two functions that the driver lends a kernel. Their arguments lie in local memory. */
#include "decoder.h"

static uint64_t argument(Warp *warp, const Instruction *in, unsigned lane, int i, size_t size) {
  uint64_t value = 0;
  memcpy(&value, locate(warp, in, lane, LOCAL, warp->rows[in->list[i]][lane], size, size), size);
  return value;
}

static const char *text_at(Warp *warp, const Instruction *in, unsigned lane, uint64_t address) {
  return locate(warp, in, lane, GENERIC, address, 1, 1);
}

/* In the driver's own words, which people search logs for. */
static Next fail_assertion(Warp *warp, const Instruction *in, Lanes lanes) {
  unsigned lane = __builtin_ctz(lanes), line = argument(warp, in, lane, 2, 4);
  const char *message = text_at(warp, in, lane, argument(warp, in, lane, 0, 8));
  const char *file = text_at(warp, in, lane, argument(warp, in, lane, 1, 8));
  const char *function = text_at(warp, in, lane, argument(warp, in, lane, 3, 8));
  Shape block = warp->block->id;
  fprintf(stderr, "%s:%u: %s: block: [%u,%u,%u], thread: [%u,0,0] Assertion `%s` failed.\n", file,
          line, function, block.x, block.y, block.z, warp->number * WARP + lane, message);
  stop(ASSERTION_FAILED, in->line, "its assertion `%s` fails", message);
}

static void print_for(Warp *warp, const Instruction *in, unsigned lane) {
  const char *format = text_at(warp, in, lane, argument(warp, in, lane, 0, 8));
  uint64_t next = argument(warp, in, lane, 1, 8);
  while (*format) {
    if (*format != '%' || *++format == '%') {
      putchar(*format++);
      continue;
    }
    size_t length = strspn(format, "-+ #0123456789.lh");
    char piece[32], kind = format[length];
    if (!kind || !strchr("diouxXcpsfFeEgGaA", kind) || length > 20)
      stop(LACKING, in->line, "this format of printf");
    sprintf(piece, "%%%.*s", (int)length + 1, format);
    bool is_real = strchr("fFeEgGaA", kind);
    size_t size = is_real || strpbrk(piece, "lps") ? 8 : 4;
    uint64_t value = 0;
    next = round_up(next, size);
    memcpy(&value, locate(warp, in, lane, GENERIC, next, size, size), size);
    if (is_real)
      printf(piece, double_of(value));
    else
      printf(piece, kind == 's' ? (uintptr_t)text_at(warp, in, lane, value) : value);
    next += size;
    format += length + 1;
  }
}

static Next print(Warp *warp, const Instruction *in, Lanes lanes) {
  FOR_LANES(lane, lanes) print_for(warp, in, lane);
  fflush(stdout);
  return GO_ON;
}

bool emit_built_in_call(const char *function, Operand arguments) {
  bool prints = !strcmp(function, "vprintf");
  if ((!prints && strcmp(function, "__assertfail")) || arguments.count != (prints ? 2 : 5))
    return false;
  Register *offsets = new_list(emit(prints ? print : fail_assertion), arguments.count);
  for (int i = 0; i < arguments.count; i++) offsets[i] = constant(arguments.items[i].number, U32);
  return true;
}
