/* Tensor maps, which only kernels read. Source: the Driver API, cuTensorMapEncodeTiled. */
#include "card.h"

static Status start_map(TensorMap *map, const void *caller) {
  if (!vg_attribute(DEVICE_TENSOR_MAP_ACCESS_SUPPORTED))
    return vg_refuse((Refusal){.rule = "feature", .library = vg_library_at(caller)}, NOT_SUPPORTED,
                     "a tensor map takes sm90, and the card is sm%d", CARD_CAPABILITY);
  memset(map, 0, 128);
  return SUCCESS;
}

Status vg_cuTensorMapEncodeTiled(TensorMap *map, unsigned type, unsigned rank, uint64_t address,
                                 const uint64_t *sizes, const uint64_t *strides,
                                 const uint32_t *box, const uint32_t *steps, int interleave,
                                 int swizzle, int promotion, int fill) {
  static const uint8_t AS_IN_PTX[] = {0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 8, 11, 12, 13, 14, 15};
  Status status = start_map(map, CALLER);
  if (status) return status;
  if (!rank || rank > COUNT(map->sizes) || type >= COUNT(AS_IN_PTX)) return INVALID_VALUE;
  *map = (TensorMap){.address = address, .last_dimension = rank - 1, .type = AS_IN_PTX[type],
                     .interleave = interleave, .swizzle = swizzle, .fill = fill};
  for (unsigned i = 0; i < rank; i++) {
    map->sizes[i] = sizes[i], map->box[i] = box[i], map->steps[i] = steps[i];
    if (i) map->strides[i - 1] = strides[i - 1];
  }
  return SUCCESS;
}

Status vg_cuTensorMapEncodeIm2col(TensorMap *map) {
  Status status = start_map(map, CALLER);
  if (!status) map->is_im2col = true;
  return status;
}
