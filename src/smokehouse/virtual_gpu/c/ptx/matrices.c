/* The tensor cores' products from registers and shared memory: mma, and Hopper's wgmma.
 *
 * A lane is a member of a group of four. The group chooses a fragment's row of A or column of B,
 * and the member its place along K. Products are summed in float32, which is exact for integers.
 */
#include "decoder.h"

typedef struct {
  int m, n, k;
  Type d, a, b, c, scale;
  int a_bits, b_bits;                   /* that an element takes in its register */
  int d_count, a_count, b_count;        /* registers. The list has D, A, B, and then C. */
  int scales, a_selector[2], b_selector[2]; /* blocks along K; the byte and the thread */
  bool saturates, is_a_transposed, is_b_transposed, is_negated;
} Product;

void multiply_row(float *restrict product, const float *restrict a,
                  const float (*restrict b)[WIDEST], int depth, int width) {
  typedef float Eight __attribute__((vector_size(32), aligned(4)));
  for (int n = 0; n < width; n += 8) {
    Eight even = {0}, odd = {0};
    for (int k = 0; k < depth; k += 2) {
      even += a[k] * *(const Eight *)&b[k][n];
      odd += a[k + 1] * *(const Eight *)&b[k + 1][n];
    }
    *(Eight *)&product[n] = even + odd;
  }
}

uint32_t accumulated(uint32_t sum, float product, Type type, bool saturates) {
  if (type == F32) return bits_of_float(float_of(sum) + product);
  if (type == F16) return bits_for((double)float_of_half(sum) + product, F16, TO_NEAREST, false);
  int64_t whole = (int32_t)sum + (int64_t)product;
  if (saturates) whole = whole < INT32_MIN ? INT32_MIN : whole > INT32_MAX ? INT32_MAX : whole;
  return whole;
}

/* One element from each lane's register. */
static void unpack(float *restrict values, const uint32_t *restrict row, Type type, int bits,
                   int i) {
  int shift =
      i * bits + (type == E2M1 && bits == 8 ? 2 : 0); /* In a byte it has the middle bits. */
  if (type == F16)
    for (int lane = 0; lane < WARP; lane++) values[lane] = float_of_half(row[lane] >> shift);
  else if (type == BF16)
    for (int lane = 0; lane < WARP; lane++) values[lane] = float_of(row[lane] >> shift << 16);
  else
    for (int lane = 0; lane < WARP; lane++) values[lane] = value_of(row[lane] >> shift, type);
}

static float a_matrix[16][DEEPEST], b_matrix[DEEPEST][WIDEST], d_matrix[16][WIDEST];

static void read_a(const Warp *warp, const Product *form, const Register *rows) {
  int each = 32 / form->a_bits, bands = form->m == 8 ? 1 : 2;
  float values[WARP];
  for (int r = 0; r < form->a_count; r++)
    for (int i = 0; i < each; i++) {
      unpack(values, warp->rows[rows[r]], form->a, form->a_bits, i);
      float *first = &a_matrix[8 * (r % bands)][4 * each * (r / bands) + i];
      for (int group = 0; group < 8; group++)
        for (int member = 0; member < 4; member++)
          first[group * DEEPEST + member * each] = values[4 * group + member];
    }
}

static void read_b(const Warp *warp, const Product *form, const Register *rows) {
  int each = 32 / form->b_bits;
  float values[WARP];
  for (int r = 0; r < form->b_count; r++)
    for (int i = 0; i < each; i++) {
      unpack(values, warp->rows[rows[r]], form->b, form->b_bits, i);
      for (int member = 0; member < 4; member++)
        for (int group = 0; group < 8; group++)
          b_matrix[(4 * r + member) * each + i][group] = values[4 * group + member];
    }
}

/* Each pair of elements lies side by side, and pairs go down before they go right. */
static void write_d(Warp *warp, const Product *form, const Register *d, const Register *c) {
  int each = form->d == F16 ? 2 : 1;
  for (int r = 0; r < form->d_count; r++) {
    const uint32_t *sums = warp->rows[c ? c[r] : 0];
    int element = r * each;
    const float *first = &d_matrix[8 * (element / 2 % 2)][8 * (element / 4) + element % 2];
    float products[2][WARP];
    for (int group = 0; group < 8; group++)
      for (int member = 0; member < 4; member++)
        for (int i = 0; i < each; i++)
          products[i][4 * group + member] = first[group * WIDEST + 2 * member + i];
    Row results;
    if (form->d == F32)
      for (int lane = 0; lane < WARP; lane++)
        results[lane] = bits_of_float(float_of(sums[lane]) + products[0][lane]);
    else
      for (int lane = 0; lane < WARP; lane++) {
        results[lane] = accumulated(sums[lane], products[0][lane], form->d, form->saturates);
        if (each == 2)
          results[lane] |= accumulated(sums[lane] >> 16, products[1][lane], F16, false) << 16;
      }
    memcpy(warp->rows[d[r]], results, sizeof results);
  }
}

/* b and c have the scales of A's rows and of B's columns, one for each block along K. */
static void apply_scales(const Warp *warp, const Instruction *in, const Product *form) {
  for (int k = 0; k < form->k; k++) {
    int block = k * form->scales / form->k;
    for (int m = 0; m < 16; m++) {
      uint32_t bytes = warp->rows[in->b][4 * (m % 8) + 2 * form->a_selector[1] + m / 8];
      a_matrix[m][k] *= value_of(bytes >> 8 * (form->a_selector[0] + block), form->scale);
    }
    for (int n = 0; n < 8; n++) {
      uint32_t bytes = warp->rows[in->c][4 * n + form->b_selector[1]];
      b_matrix[k][n] *= value_of(bytes >> 8 * (form->b_selector[0] + block), form->scale);
    }
  }
}

/* As nearly every product is in a model without weights. */
static bool has_zeros_for_a(const Warp *warp, const Product *form, const Register *rows) {
  uint32_t bits = !run.grid->is_weightless;
  for (int r = 0; r < form->a_count && !bits; r++)
    for (int lane = 0; lane < WARP; lane++) bits |= warp->rows[rows[r]][lane] & 0x7FFF7FFF;
  return !bits;
}

static Next multiply_in_warp(Warp *warp, const Instruction *in, Lanes lanes) {
  const Product *form = in->form;
  const Register *a = in->list + form->d_count, *b = a + form->a_count;
  if (has_zeros_for_a(warp, form, a)) {
    for (int r = 0; r < form->d_count; r++)
      memmove(warp->rows[in->list[r]], warp->rows[b[form->b_count + r]], sizeof(Row));
    return GO_ON;
  }
  read_a(warp, form, a);
  read_b(warp, form, b);
  if (form->scales) apply_scales(warp, in, form);
  for (int m = 0; m < form->m; m++) multiply_row(d_matrix[m], a_matrix[m], b_matrix, form->k, 8);
  write_d(warp, form, in->list, b + form->b_count);
  return GO_ON;
}

static Next multiply_doubles(Warp *warp, const Instruction *in, Lanes lanes) {
  const Product *form = in->form;
  const Register *a = in->list + form->d_count, *b = a + form->a_count, *c = b + form->b_count;
  uint64_t results[4][WARP];
  for (int r = 0; r < form->d_count; r++)
    for (int lane = 0; lane < WARP; lane++) {
      double sum = double_of(wide_value(warp, c[r], lane));
      int column = lane % 4 * 2 + r % 2;
      for (int k = 0; k < form->k; k++) {
        double x =
            double_of(wide_value(warp, a[k / 4 * (form->m / 8) + r / 2], lane / 4 * 4 + k % 4));
        sum = fma(x, double_of(wide_value(warp, b[k / 4], 4 * column + k % 4)), sum);
      }
      results[r][lane] = bits_of_double(sum);
    }
  for (int r = 0; r < form->d_count; r++)
    for (int lane = 0; lane < WARP; lane++)
      for (int half = 0; half < 2; half++)
        warp->rows[in->list[r] + half][lane] = results[r][lane] >> 32 * half;
  return GO_ON;
}

/* On Volta, lanes 4q to 4q + 3 and those 16 further on have a product of their own. */
static float volta_element(const Warp *warp, const Register *rows, bool is_transposed, int quad,
                           int outer, int k) {
  int lane = 4 * quad + 16 * (outer / 4) + (is_transposed ? k : outer % 4),
      i = is_transposed ? outer % 4 : k;
  return float_of_half(warp->rows[rows[i / 2]][lane] >> 16 * (i % 2));
}

static Next multiply_on_volta(Warp *warp, const Instruction *in, Lanes lanes) {
  const Product *form = in->form;
  const Register *a = in->list + 8, *b = a + 2, *c = b + 2;
  Row results[8];
  for (int r = 0; r < 8; r++)
    for (int lane = 0; lane < WARP; lane++) {
      int m = (lane & 1) + (r & 2) + lane / 16 * 4, n = (r & 5) + (lane & 2), quad = lane / 4 % 4;
      float sum = float_of(warp->rows[c[r]][lane]);
      for (int k = 0; k < 4; k++)
        sum += volta_element(warp, a, form->is_a_transposed, quad, m, k) *
               volta_element(warp, b, form->is_b_transposed, quad, n, k);
      results[r][lane] = bits_of_float(sum);
    }
  for (int r = 0; r < 8; r++) memcpy(warp->rows[in->list[r]], results[r], sizeof(Row));
  return GO_ON;
}

static Product *take_product(void) {
  Product *form = calloc(1, sizeof *form);
  const char *shape = take_prefix("m");
  if (!shape || sscanf(shape, "%dn%dk%d", &form->m, &form->n, &form->k) != 3) unsupported();
  if (decoder.statement.type_count < 3 || form->k > DEEPEST || form->n > WIDEST) unsupported();
  form->d = TYPE(0), form->a = TYPE(1), form->b = TYPE(2), form->c = TYPE(3), form->scale = TYPE(4);
  form->saturates = take("satfinite");
  form->d_count = count_of(OPERAND(0));
  ignore("sync aligned");
  decoder.program->computes_with_floats = true;
  return form;
}

/* The list has the registers of the first operands. */
static Instruction *emit_product(Execute *execute, const Product *form, int operands) {
  LIST(Register) rows = {0};
  for (int i = 0; i < operands; i++)
    for (int j = 0; j < count_of(OPERAND(i)); j++)
      APPEND(rows, (i ? source : target)(item(OPERAND(i), j), form->d == F64 ? F64 : F32));
  Instruction *in = emit(execute);
  in->list = rows.items, in->count = rows.count, in->form = form, in->needs_whole_warp = true;
  return in;
}

static void take_scales(Product *form) {
  const char *count = take_prefix("scale_vec::");
  form->scales = count ? atoi(count) : form->k / 32;
  if (OPERANDS != 8 || count_of(OPERAND(5)) != 2 || count_of(OPERAND(7)) != 2) unsupported();
  for (int i = 0; i < 2; i++) {
    if (item(OPERAND(5), i).kind != INTEGER || item(OPERAND(7), i).kind != INTEGER) unsupported();
    form->a_selector[i] = item(OPERAND(5), i).number & (i ? 1 : 3);
    form->b_selector[i] = item(OPERAND(7), i).number & 3;
  }
}

DECODER(decode_warp_product, "mma") {
  Product *form = take_product();
  form->is_a_transposed = take_one_of("row col") == 1;
  form->is_b_transposed = take_one_of("row col") == 0;
  form->a_count = count_of(OPERAND(1)), form->b_count = count_of(OPERAND(2));
  form->a_bits = form->a_count * WARP * 32 / (form->m * form->k);
  form->b_bits = form->b_count * WARP * 32 / (form->n * form->k);
  take_prefix("kind::");
  if (take("block_scale")) take_scales(form);
  Execute *execute = form->d == F64 ? multiply_doubles : multiply_in_warp;
  if (form->k == 4 && form->a == F16) execute = multiply_on_volta;
  if (form->c != form->d || (execute == multiply_on_volta && form->d != F32)) unsupported();
  Register a_scales = form->scales ? source(OPERAND(4), U32) : 0;
  Register b_scales = form->scales ? source(OPERAND(6), U32) : 0;
  Instruction *in = emit_product(execute, form, 4);
  in->b = a_scales, in->c = b_scales;
}

/* Matrices in shared memory. Source: "Shared Memory Matrix Layout". */

Layout layout_of(uint64_t descriptor, uint32_t swizzle, bool is_transposed) {
  return (Layout){(descriptor & 0x3FFF) << 4, (descriptor >> 16 & 0x3FFF) << 4,
                  (descriptor >> 32 & 0x3FFF) << 4, swizzle, is_transposed};
}

/* `row` counts along M or N. The element is in the low bits. */
uint32_t element_at(const Block *block, const Instruction *in, Layout layout, int bits, int row,
                    int k) {
  uint32_t width = layout.swizzle, along = (layout.is_transposed ? row : k) * bits;
  uint32_t across = layout.is_transposed ? k : row, byte = along / 8;
  uint32_t next_piece = layout.leading, next_eight = layout.stride;
  if (layout.is_transposed && width == 16) next_piece = layout.stride, next_eight = layout.leading;
  if (!layout.is_transposed && width > 16) next_piece = width;
  uint32_t address = layout.start + across % 8 * width + across / 8 * next_eight;
  address =
      swizzled(address + (byte & (width - 1)) + (byte >> __builtin_ctz(width)) * next_piece, width);
  if (address >= run.shared_bytes)
    stop(OUTSIDE_MEMORY, in->line,
         "a tensor core reads at 0x%x, which is outside its shared memory", address);
  uint32_t element;
  memcpy(&element, block->shared + address, sizeof element);
  return element >> along % 8;
}

static Layout hopper_layout(const Warp *warp, const Instruction *in, Register row,
                            bool is_transposed) {
  uint64_t descriptor = wide_value(warp, row, 0);
  if (descriptor >> 49 & 7) stop(LACKING, in->line, "a matrix descriptor with a base offset");
  return layout_of(descriptor, (uint32_t[]){16, 128, 64, 32}[descriptor >> 62], is_transposed);
}

/* Each of four warps has 16 rows. a and b are descriptors, and c says whether D is added. */
static Next multiply_in_warp_group(Warp *warp, const Instruction *in, Lanes lanes) {
  const Product *form = in->form;
  if (form->a_count) {
    read_a(warp, form, in->list + form->d_count);
  } else {
    Layout a = hopper_layout(warp, in, in->a, form->is_a_transposed);
    for (int m = 0; m < 16; m++)
      for (int k = 0; k < form->k; k++)
        a_matrix[m][k] = value_of(
            element_at(warp->block, in, a, form->a_bits, warp->number % 4 * 16 + m, k), form->a);
  }
  bool adds = warp->rows[in->c][0], is_zero = run.grid->is_weightless;
  for (int m = 0; m < 16 && is_zero; m++)
    for (int k = 0; k < form->k; k++) is_zero &= a_matrix[m][k] == 0;
  if (is_zero) {
    for (int r = 0; r < form->d_count && !adds; r++)
      memset(warp->rows[in->list[r]], 0, sizeof(Row));
    return GO_ON;
  }
  Layout b = hopper_layout(warp, in, in->b, form->is_b_transposed);
  float sign = form->is_negated ? -1 : 1;
  for (int k = 0; k < form->k; k++)
    for (int n = 0; n < form->n; n++)
      b_matrix[k][n] = sign * value_of(element_at(warp->block, in, b, form->b_bits, n, k), form->b);
  for (int m = 0; m < 16; m++) multiply_row(d_matrix[m], a_matrix[m], b_matrix, form->k, form->n);
  write_d(warp, form, in->list, adds ? in->list : NULL);
  return GO_ON;
}

DECODER(decode_warp_group_product, "wgmma") {
  if (take("wait_group")) emit_pause();
  if (!take("mma_async")) return ignore_all();
  Product *form = take_product();
  bool is_in_registers = count_of(OPERAND(1)) > 1;
  form->a_count = is_in_registers ? count_of(OPERAND(1)) : 0;
  form->a_bits = FORMATS[form->a].bits, form->b_bits = FORMATS[form->b].bits;
  form->is_negated = OPERANDS > 5 && OPERAND(4).number != OPERAND(5).number;
  form->is_a_transposed = OPERANDS == 8 && OPERAND(6).number;
  form->is_b_transposed = OPERANDS > 6 && OPERAND(OPERANDS - 1).number;
  Register a = is_in_registers ? 0 : source(OPERAND(1), U64), b = source(OPERAND(2), U64);
  Register adds = source(OPERAND(3), PRED);
  Instruction *in = emit_product(multiply_in_warp_group, form, 1 + is_in_registers);
  in->a = a, in->b = b, in->c = adds;
}
