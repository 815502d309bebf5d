/* cuDNN's graph interface, through which torch convolves a picture. The real library picks among
 * kernels of its own, which are not judged: every graph gets one engine, with no workspace.
 * Source: cudnn_graph.h. */
#include "card.h"

typedef enum { DONE = 0 } DnnStatus;

typedef struct {
  Stream *stream;
} Object; /* a handle, or a descriptor, whose attributes are not kept */

size_t cudnnGetVersion(void) { return LIBRARY_VERSION; }
size_t cudnnGetCudartVersion(void) { return DRIVER_CUDA; }

/* Its major version, minor version or patch level. */
DnnStatus cudnnGetProperty(unsigned property, int *value) {
  int version = LIBRARY_VERSION, unit = version < 90000 ? 1000 : 10000;
  int parts[] = {version / unit, version % unit / 100, version % 100};
  *value = parts[property % COUNT(parts)];
  return DONE;
}

const char *cudnnGetErrorString(DnnStatus status) {
  return status == DONE ? "CUDNN_STATUS_SUCCESS" : "CUDNN_STATUS_NOT_SUPPORTED";
}

void cudnnGetLastErrorString(char *text, size_t room) { snprintf(text, room, "%s", ""); }

DnnStatus cudnnCreate(Object **made) {
  *made = calloc(1, sizeof **made);
  return DONE;
}

DnnStatus cudnnBackendCreateDescriptor(int type, Object **made) { return cudnnCreate(made); }

DnnStatus cudnnDestroy(Object *object) {
  free(object);
  return DONE;
}
DnnStatus cudnnBackendDestroyDescriptor(Object *) SAME_AS(cudnnDestroy);

DnnStatus cudnnSetStream(Object *handle, Stream *stream) { return handle->stream = stream, DONE; }
DnnStatus cudnnGetStream(Object *handle, Stream **stream) { return *stream = handle->stream, DONE; }

/* A number is 0, a list of descriptors has the one that the caller made, and any other is empty. */
DnnStatus cudnnBackendGetAttribute(Object *descriptor, int attribute, int type, int64_t room,
                                   int64_t *count, void *values) {
  enum { NUMBER = 3, DESCRIPTOR = 15 };
  if (count) *count = type == NUMBER || type == DESCRIPTOR;
  if (type == NUMBER && room && values) *(int64_t *)values = 0;
  return DONE;
}

DnnStatus cudnnBackendExecute(Object *handle) {
  vg_only_launch(handle->stream, "cuDNN");
  vg_count_launch();
  return DONE;
}
