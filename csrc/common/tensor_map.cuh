// Tensor maps for TMA. The driver's encoder is looked up at run time, so nothing links to libcuda.
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "common/launch.cuh"

namespace tcgen::cuda {

struct Axis {
  int64_t size;          // in elements
  int64_t stride_bytes;  // of the first axis: the element's size
  int box;
};

// Axes go from the innermost out. Reads past `size` give zeros, and such writes are dropped.
// `dtype` matters only to copies that add.
inline CUtensorMap tensor_map(const void* base, std::initializer_list<Axis> axes, CUtensorMapSwizzle swizzle,
                              Dtype dtype = Dtype::kBf16) {
  static const auto encode = [] {
    void* function;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "finding the driver's tensor map encoder");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t sizes[5], strides[5];
  cuuint32_t box[5], steps[5], rank = 0;
  for (const Axis& axis : axes) {
    sizes[rank] = axis.size, strides[rank] = axis.stride_bytes, box[rank] = axis.box, steps[rank++] = 1;
  }
  const auto type = strides[0] == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : strides[0] == 2 ? (dtype == Dtype::kBf16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                                               : CU_TENSOR_MAP_DATA_TYPE_FLOAT16)
                                      : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  CUtensorMap map;
  const CUresult status = encode(&map, type, rank, const_cast<void*>(base), sizes, strides + 1, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("tcgen_ops: encoding a tensor map failed with error " + std::to_string(status));
  }
  return map;
}

}  // namespace tcgen::cuda
