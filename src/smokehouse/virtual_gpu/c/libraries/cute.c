/* What the CuTe DSL's library does with its own CUDA runtime, beside the calls that it exports.
 *
 * Source: tvm_ffi_provider.py and cuda_jit_executor.py of the DSL, which call these.
 */
#include "card.h"

Status cuda_dialect_init_library_once(Module **library, Status (*load)(Module **),
                                      Status (*load_to_device)(Module **, int),
                                      void (*set_error)(const char *kind, const char *text)) {
  if (*library) return SUCCESS;
  Module *loaded = NULL;
  Status status = load(&loaded);
  for (int device = 0; !status && device < vg_visible_devices(); device++)
    status = load_to_device(&loaded, device);
  if (status)
    set_error("RuntimeError", vg_error(status)->text);
  else
    *library = loaded;
  return status;
}

void cuda_dialect_unload_library_once(Module **library) { *library = NULL; }
