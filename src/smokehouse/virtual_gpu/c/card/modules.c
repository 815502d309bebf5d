/* Modules and their kernels. As with the driver's lazy loading, only what is used is judged. */
#include "card.h"

#include <pthread.h>
#include <search.h>
#include <sys/stat.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* The runtime names a kernel by its function on the host, or by the kernel's own address. */
typedef struct {
  const void *handle;
  Kernel *kernel;
} Name;

static void *names;

static int compare(const void *one, const void *other) {
  uintptr_t a = (uintptr_t)((const Name *)one)->handle;
  uintptr_t b = (uintptr_t)((const Name *)other)->handle;
  return (a > b) - (a < b);
}

static void add_name(const void *handle, Kernel *kernel) {
  Name *name = malloc(sizeof *name);
  *name = (Name){handle, kernel};
  /* A library that was closed may have left the same address behind. */
  (*(Name **)tsearch(name, &names, compare))->kernel = kernel;
}

Kernel *vg_kernel_of(const void *handle) {
  pthread_mutex_lock(&lock);
  Name **found = tfind(&(Name){.handle = handle}, &names, compare);
  Kernel *kernel = found ? (*found)->kernel : NULL;
  pthread_mutex_unlock(&lock);
  return kernel;
}

static Kernel *new_kernel(Module *module, const char *name) {
  Kernel *kernel = malloc(sizeof *kernel);
  *kernel = (Kernel){.module = module, .name = name, .carveout = -1};
  add_name(kernel, kernel);
  return kernel;
}

Module *vg_register_module(const void *image) {
  Module *module = calloc(1, sizeof *module);
  module->image = image;
  return module;
}

void vg_register_kernel(Module *module, const void *host_function, const char *name) {
  pthread_mutex_lock(&lock);
  add_name(host_function, new_kernel(module, name));
  pthread_mutex_unlock(&lock);
}

/* Not under the lock: this opens libraries, and one that is being opened registers its kernels. */
static void load(Module *module) {
  if (module->is_loaded) return;
  char reason[600] = "";
  Code code = {0};
  if (!module->library) module->library = vg_library_at(module->image);
  module->status = vg_choose_code(module->image, &code, reason, sizeof reason);
  module->code = code;
  module->reason = strdup(reason);
  __atomic_store_n(&module->is_loaded, true, __ATOMIC_RELEASE);
}

static Status verdict_on(const Module *module, const char *kernel, bool is_launch) {
  if (module->status == SUCCESS || module->status == NOT_SUPPORTED) return module->status;
  const char *rule = module->status == UNSUPPORTED_PTX_VERSION ? "ptx" : "image";
  Refusal refusal = {rule, module->library, kernel, is_launch};
  return vg_refuse(refusal, module->status, "%s", module->reason);
}

Status vg_load_kernel(Kernel *kernel, bool is_launch) {
  if (kernel->is_loaded) return SUCCESS;
  Module *module = kernel->module;
  load(module);
  Status status = verdict_on(module, kernel->name, is_launch);
  if (status) return status;
  const char *compiler = vg_lazy_command(&module->code);
  if (compiler && !kernel->compiling) kernel->compiling = vg_compile_kernel(kernel, compiler);
  if (kernel->compiling) return kernel->compiling;

  const Code *code = &kernel->module->code;
  Demands *demands = &kernel->demands;
  Refusal refusal = {"image", module->library, kernel->name, is_launch};
  if (!(code->is_ptx ? vg_demands_in_ptx : vg_demands_in_cubin)(code, kernel->name, demands))
    return vg_refuse(refusal, NOT_FOUND, "the file's code for sm%d leaves this kernel out",
                     code->architecture);
  /* Source: CUDA Compatibility, "Minor Version Compatibility", which ends at a major version. */
  refusal.rule = "driver";
  if (demands->toolkit / 1000 > DRIVER_CUDA / 1000)
    return vg_refuse(refusal, INVALID_IMAGE, "CUDA %d compiled it, and driver %s is for CUDA %d",
                     demands->toolkit / 1000, DRIVER_NAME, DRIVER_CUDA / 1000);
  int by_default = vg_attribute(DEVICE_MAX_SHARED_MEMORY_PER_BLOCK) - demands->shared_memory;
  kernel->most_dynamic_shared_memory = by_default > 0 ? by_default : 0;
  kernel->is_loaded = true;
  return SUCCESS;
}

/* A library's refusal waits until one of its kernels is asked for. A module's comes at once. */
Status vg_load_library(Module **module, const void *image, const void *caller) {
  *module = vg_register_module(image);
  (*module)->library = vg_library_at(caller);
  load(*module);
  return SUCCESS;
}

static Status load_module(Module **module, const void *image, const void *caller) {
  vg_load_library(module, image, caller);
  return verdict_on(*module, NULL, false);
}

Status vg_cuLibraryLoadData(Module **module, const void *image) {
  return vg_load_library(module, image, CALLER);
}

Status vg_cuModuleLoadData(Module **module, const void *image) {
  return load_module(module, image, CALLER);
}
Status vg_cuModuleLoadDataEx(Module **, const void *) SAME_AS(vg_cuModuleLoadData);
Status vg_cuModuleLoadFatBinary(Module **, const void *) SAME_AS(vg_cuModuleLoadData);

Status vg_cuModuleLoad(Module **module, const char *path) {
  struct stat about;
  FILE *file = stat(path, &about) ? NULL : fopen(path, "rbe");
  if (!file) return FILE_NOT_FOUND;
  char *image = calloc(1, about.st_size + sizeof(uint32_t));
  bool is_read = fread(image, 1, about.st_size, file) == (size_t)about.st_size;
  fclose(file);
  *module = vg_register_module(image);
  (*module)->library = strdup(path);
  load(*module);
  free(image);
  return is_read ? verdict_on(*module, NULL, false) : FILE_NOT_FOUND;
}
Status vg_cuLibraryLoadFromFile(Module **, const char *) SAME_AS(vg_cuModuleLoad);

Status vg_cuLibraryGetKernel(Kernel **kernel, Module *module, const char *name) {
  pthread_mutex_lock(&lock);
  Kernel *found = module->fetched;
  while (found && strcmp(found->name, name)) found = found->next;
  if (!found) {
    found = new_kernel(module, strdup(name));
    found->next = module->fetched;
    module->fetched = found;
  }
  pthread_mutex_unlock(&lock);
  *kernel = found;
  return vg_load_kernel(found, false);
}
Status vg_cuModuleGetFunction(Kernel **, Module *, const char *) SAME_AS(vg_cuLibraryGetKernel);

Status vg_cuLibraryGetKernelCount(unsigned *count, Module *module) {
  Status status = verdict_on(module, NULL, false);
  if (status) return status;
  if (module->code.is_ptx) return vg_unimplemented(CALLER, "listing the kernels of PTX");
  for (*count = 0; vg_kernel_in_cubin(&module->code, *count);) ++*count;
  return SUCCESS;
}

Status vg_cuLibraryEnumerateKernels(Kernel **kernels, unsigned room, Module *module) {
  unsigned count = 0;
  Status status = vg_cuLibraryGetKernelCount(&count, module);
  for (unsigned i = 0; !status && i < count && i < room; i++)
    status = vg_cuLibraryGetKernel(&kernels[i], module, vg_kernel_in_cubin(&module->code, i));
  return status;
}

Status vg_cuKernelGetName(const char **name, Kernel *kernel) {
  *name = kernel->name;
  return SUCCESS;
}
Status vg_cuFuncGetName(const char **, Kernel *) SAME_AS(vg_cuKernelGetName);

/* With one context, a library is its module and a kernel is its function. */
Status vg_cuLibraryGetModule(Module **module, Module *library) {
  *module = library;
  return verdict_on(library, NULL, false);
}

Status vg_cuKernelGetFunction(Kernel **function, Kernel *kernel) {
  *function = kernel;
  return vg_load_kernel(kernel, false);
}
