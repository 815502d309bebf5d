/* Kernels that Triton compiled are executed, from the PTX that it made for this card. */
#include "card.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>

static pthread_mutex_t executor_lock = PTHREAD_MUTEX_INITIALIZER;
static const Executor *executor;

static bool contains(Span span, const char *text, size_t length) {
  return span.size && memmem((void *)span.start, span.size, text, length);
}

/* A copy, or NULL for what NVIDIA's compilers made, which is never executed.
 * Triton has ptxas keep the PTX in its cubin, with a zero byte after each line. Its pointers are
 * marked as global from Triton 3.2 on, and before that it is known by its Python source. */
static char *tritons_ptx(const Code *code) {
  if (code->is_from_fatbin) return NULL;
  if (code->is_ptx) return strstr(code->bytes, "NVIDIA NVVM Compiler") ? NULL : strdup(code->bytes);
  Span lines = vg_section_of(code, ".nv_debug_ptx_txt");
  bool is_from_python = contains(vg_section_of(code, ".debug_line"), ".py", sizeof ".py");
  if (!lines.size || !(is_from_python || contains(lines, ".ptr .global", strlen(".ptr .global"))))
    return NULL;
  char *text = memcpy(calloc(1, lines.size + 1), (void *)lines.start, lines.size);
  for (size_t i = 0; i < lines.size; i++)
    if (!text[i]) text[i] = '\n';
  return text;
}

static Status report_lack(const Kernel *kernel, const Outcome *outcome) {
  return vg_unimplemented(NULL, "%s, in the kernel %s", outcome->reason, kernel->name);
}

static Status decode_ptx(Kernel *kernel, const char *ptx) {
  if (!executor) {
    const char *core = vg_library_at(&executor);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s/libexecutor.so", (int)(strrchr(core, '/') - core), core);
    void *library = dlopen(path, RTLD_NOW);
    if (!library) return vg_unimplemented(NULL, "executing PTX for a stack that has no Triton");
    executor = dlsym(library, "ptx_executor");
  }
  Outcome outcome;
  if (!(kernel->program = executor->decode(ptx, kernel->name, &outcome)))
    return report_lack(kernel, &outcome);
  vg_log_work("executed", kernel->name);
  return SUCCESS;
}

static Status decode_once(Kernel *kernel) {
  pthread_mutex_lock(&executor_lock);
  char *ptx = kernel->is_decoded ? NULL : tritons_ptx(&kernel->module->code);
  if (ptx) kernel->decoding = decode_ptx(kernel, ptx);
  kernel->is_decoded = true;
  pthread_mutex_unlock(&executor_lock);
  free(ptx);
  return kernel->decoding;
}

static void report_fault(const Kernel *kernel, const Outcome *outcome) {
  static const Status ERROR_OF[] = {
      [OUTSIDE_MEMORY] = ILLEGAL_ADDRESS, [MISALIGNED] = MISALIGNED_ADDRESS,
      [ASSERTION_FAILED] = ASSERT, [TRAPPED] = LAUNCH_FAILED};
  char place[300], reason[1000];
  if (!vg_find_source(&kernel->module->code, outcome->line, place, sizeof place))
    snprintf(place, sizeof place, "line %d of its PTX", outcome->line);
  snprintf(reason, sizeof reason, "at %s, %s", place, outcome->reason);
  vg_raise_fault(ERROR_OF[outcome->ending], kernel->name, reason);
}

typedef struct {
  const Kernel *kernel;
  Grid grid;
  char parameters[];
} Execution;

static void run_kernel(void *details) {
  const Execution *execution = details;
  const Kernel *kernel = execution->kernel;
  size_t size = executor->size_of_parameters(kernel->program);
  char parameters[size + 1] __attribute__((aligned(128))); /* A tensor map may be among them. */
  Grid grid = execution->grid;
  grid.parameters = memcpy(parameters, execution->parameters, size);
  grid.is_warming_up = grid.is_weightless && vg_is_warming_up();
  Outcome outcome;
  pthread_mutex_lock(&executor_lock);
  executor->run(kernel->program, &grid, &outcome);
  pthread_mutex_unlock(&executor_lock);
  if (outcome.ending == CUT_SHORT)
    vg_log_work(grid.is_warming_up ? "cut_in_warm_up" : "only_launched", kernel->name);
  else if (outcome.ending == LACKING)
    vg_fault = report_lack(kernel, &outcome);
  else if (outcome.ending != FINISHED)
    report_fault(kernel, &outcome);
}

Status vg_execute(Kernel *kernel, const Launch *launch, Shape cluster, void **arguments) {
  Status status = vg_is_answered() ? SUCCESS : decode_once(kernel);
  if (status) return status;
  if (vg_is_answered() || !kernel->program) return vg_only_launch(launch->stream, kernel->name);
  size_t size = executor->size_of_parameters(kernel->program);
  if (size && !arguments) return vg_unimplemented(NULL, "a kernel's arguments in one buffer");
  Execution *execution = calloc(1, sizeof *execution + size);
  execution->kernel = kernel;
  execution->grid = (Grid){launch->grid, launch->block, cluster, launch->shared_memory, NULL,
                           vg_allocation_at, vg_is_weightless(), false};
  executor->pack_parameters(kernel->program, arguments, execution->parameters);
  status = vg_submit(launch->stream, run_kernel, execution, sizeof *execution + size);
  free(execution);
  return status;
}
