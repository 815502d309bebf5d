/* cuBLAS and cuBLASLt. A matrix product is judged by its types, and torch answers for it. */
#include "card.h"

typedef enum { DONE = 0, ARCH_MISMATCH = 8, EXECUTION_FAILED = 13, UNSUPPORTED = 15 } BlasStatus;
enum { FLOAT32 = 0, FLOAT64 = 1, FLOAT16 = 2 };

/* By cudaDataType. Source: the cuBLAS manual, cublasGemmEx and "Narrow Precision Data Types Usage".
 * Before sm80 cuBLAS multiplies bfloat16 without tensor cores. pytorch/pytorch#57773 shows that
 * working on a T4, and refused on a P100. */
static const struct {
  const char *name;
  int lowest_capability;
} TYPES[] = {
    [FLOAT32] = {"float32", 0}, [FLOAT64] = {"float64", 0}, [FLOAT16] = {"float16", 53},
    [3] = {"int8", 61},         [14] = {"bfloat16", 70},    [28] = {"fp8", 89},
    [29] = {"fp8", 89},         [33] = {"fp4", 100},
};

const char *cublasGetStatusName(BlasStatus status) {
  if (status == ARCH_MISMATCH) return "CUBLAS_STATUS_ARCH_MISMATCH";
  if (status == EXECUTION_FAILED) return "CUBLAS_STATUS_EXECUTION_FAILED";
  return status == DONE ? "CUBLAS_STATUS_SUCCESS" : "CUBLAS_STATUS_NOT_SUPPORTED";
}
const char *cublasGetStatusString(BlasStatus) SAME_AS(cublasGetStatusName);
const char *cublasLtGetStatusName(BlasStatus) SAME_AS(cublasGetStatusName);
const char *cublasLtGetStatusString(BlasStatus) SAME_AS(cublasGetStatusName);

static BlasStatus refuse(const char *rule, BlasStatus status, bool is_launch, const char *what,
                         int lowest) {
  char reason[200];
  snprintf(reason, sizeof reason, "%s takes sm%d, and the card is sm%d", what, lowest,
           CARD_CAPABILITY);
  Refusal refusal = {.rule = rule, .library = LIBRARY_PATH, .is_launch = is_launch};
  vg_log_refusal(refusal, cublasGetStatusName(status), reason);
  return status;
}

static BlasStatus judge_type(unsigned type, bool is_launch) {
  if (type >= COUNT(TYPES) || !TYPES[type].name) {
    vg_unimplemented(NULL, "a matrix product in the type %u", type);
    return UNSUPPORTED;
  }
  if (CARD_CAPABILITY >= TYPES[type].lowest_capability) return DONE;
  char what[60];
  snprintf(what, sizeof what, "a matrix product in %s", TYPES[type].name);
  return refuse("type", UNSUPPORTED, is_launch, what, TYPES[type].lowest_capability);
}

static BlasStatus multiply(unsigned a_type, unsigned b_type, Stream *stream) {
  BlasStatus status = judge_type(a_type, true);
  if (!status) status = judge_type(b_type, true);
  if (status) return status;
  vg_count_launch();
  return vg_only_launch(stream, "cuBLAS") ? EXECUTION_FAILED : DONE;
}

typedef struct {
  Stream *stream;
  int math_mode, pointer_mode;
} Handle;

/* Source: the CUDA 13.0 release notes, which drop Maxwell, Pascal and Volta. */
BlasStatus cublasCreate_v2(Handle **handle) {
  if (LIBRARY_VERSION >= 130000 && CARD_CAPABILITY < 75)
    return refuse("image", ARCH_MISMATCH, false, "cuBLAS 13", 75);
  *handle = calloc(1, sizeof **handle);
  return DONE;
}
BlasStatus cublasLtCreate(Handle **) SAME_AS(cublasCreate_v2);

BlasStatus cublasDestroy_v2(void *object) {
  free(object);
  return DONE;
}
BlasStatus cublasLtDestroy(void *) SAME_AS(cublasDestroy_v2);

size_t cublasLtGetVersion(void) { return LIBRARY_VERSION; }

BlasStatus cublasGetVersion_v2(Handle *handle, int *version) {
  *version = LIBRARY_VERSION;
  return DONE;
}

#define SETTING(setter, getter, type, field) \
  BlasStatus setter(Handle *handle, type value) { return handle->field = value, DONE; } \
  BlasStatus getter(Handle *handle, type *value) { return *value = handle->field, DONE; }

SETTING(cublasSetStream_v2, cublasGetStream_v2, Stream *, stream)
SETTING(cublasSetMathMode, cublasGetMathMode, int, math_mode)
SETTING(cublasSetPointerMode_v2, cublasGetPointerMode_v2, int, pointer_mode)

BlasStatus cublasSgemm_v2(Handle *handle) { return multiply(FLOAT32, FLOAT32, handle->stream); }
BlasStatus cublasSgemv_v2(Handle *) SAME_AS(cublasSgemm_v2);
BlasStatus cublasSgemmStridedBatched(Handle *) SAME_AS(cublasSgemm_v2);
BlasStatus cublasSdot_v2(Handle *) SAME_AS(cublasSgemm_v2);
BlasStatus cublasDgemm_v2(Handle *handle) { return multiply(FLOAT64, FLOAT64, handle->stream); }
BlasStatus cublasDgemmStridedBatched(Handle *) SAME_AS(cublasDgemm_v2);
BlasStatus cublasDgemv_v2(Handle *) SAME_AS(cublasDgemm_v2);
BlasStatus cublasDdot_v2(Handle *) SAME_AS(cublasDgemm_v2);
BlasStatus cublasHgemm(Handle *handle) { return multiply(FLOAT16, FLOAT16, handle->stream); }

BlasStatus cublasDotEx(Handle *handle, int n, void *x, unsigned x_type, int x_step, void *y,
                       unsigned y_type) {
  return multiply(x_type, y_type, handle->stream);
}

BlasStatus cublasGemmEx(Handle *handle, int a_form, int b_form, int m, int n, int k, void *alpha,
                        void *a, unsigned a_type, int a_rows, void *b, unsigned b_type) {
  return multiply(a_type, b_type, handle->stream);
}
BlasStatus cublasSgemmEx(Handle *, int, int, int, int, int, void *, void *, unsigned, int, void *,
                         unsigned) SAME_AS(cublasGemmEx);

BlasStatus cublasGemmStridedBatchedEx(Handle *handle, int a_form, int b_form, int m, int n, int k,
                                      void *alpha, void *a, unsigned a_type, int a_rows,
                                      long long a_stride, void *b, unsigned b_type) {
  return multiply(a_type, b_type, handle->stream);
}

/* cuBLASLt. Of all its descriptors, only a matrix's type bears on the verdict. */

typedef struct {
  unsigned type;
} Descriptor;

BlasStatus cublasLtMatrixLayoutCreate(Descriptor **layout, unsigned type) {
  *layout = malloc(sizeof **layout);
  (*layout)->type = type;
  return DONE;
}

BlasStatus cublasLtMatrixLayoutSetAttribute(Descriptor *layout, int attribute, unsigned *value) {
  enum { TYPE = 0 };
  if (attribute == TYPE) layout->type = *value;
  return DONE;
}

BlasStatus cublasLtMatmulDescCreate(Descriptor **made) {
  return cublasLtMatrixLayoutCreate(made, 0);
}
BlasStatus cublasLtMatmulPreferenceCreate(Descriptor **) SAME_AS(cublasLtMatmulDescCreate);
BlasStatus cublasLtMatrixLayoutDestroy(void *) SAME_AS(cublasDestroy_v2);
BlasStatus cublasLtMatmulDescDestroy(void *) SAME_AS(cublasDestroy_v2);
BlasStatus cublasLtMatmulPreferenceDestroy(void *) SAME_AS(cublasDestroy_v2);

typedef struct {
  uint64_t algorithm[8];
  size_t workspace;
  BlasStatus status;
  float waves;
  int reserved[4];
} Heuristic;

BlasStatus cublasLtMatmulAlgoGetHeuristic(Handle *handle, Descriptor *product, Descriptor *a,
                                          Descriptor *b, Descriptor *c, Descriptor *d,
                                          Descriptor *preference, int wanted, Heuristic *results,
                                          int *count) {
  BlasStatus status = judge_type(a->type, false);
  if (!status) status = judge_type(b->type, false);
  *count = status ? 0 : 1;
  results[0] = (Heuristic){.status = status, .waves = 1};
  return status;
}

BlasStatus cublasLtMatmul(Handle *handle, Descriptor *product, void *alpha, void *a,
                          Descriptor *a_layout, void *b, Descriptor *b_layout, void *beta, void *c,
                          Descriptor *c_layout, void *d, Descriptor *d_layout, void *algorithm,
                          void *workspace, size_t workspace_size, Stream *stream) {
  return multiply(a_layout->type, b_layout->type, stream);
}
