// The host side of the model. It is linked to unchanged host code with --wrap, and stands between that code
// and the CUDA runtime: it reports an imagined card, and launches a kernel's rewritten twin in its place.
//
// The environment sets it up, so that child processes inherit it:
//   MODEL_CARD    compute capability (100 for 10.0), SMs and shared-memory bytes, separated by spaces
//   MODEL_CUBINS  the twins, one file a line; a kernel in a later file hides one of the same name
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "state.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define WRAPS(name) extern "C" decltype(name) __real_##name, __wrap_##name

WRAPS(cudaDeviceGetAttribute);
WRAPS(cudaFuncGetAttributes);
WRAPS(cudaFuncSetAttribute);
WRAPS(cudaGetDriverEntryPointByVersion);
WRAPS(cudaLaunchKernelExC);
WRAPS(cudaOccupancyMaxActiveClusters);

namespace {

using namespace model;

constexpr int kH100SharedBytes = 232448;

struct Twin {
  cudaKernel_t kernel;
  void* control;
};

struct Machine {
  int sm = 100, sms = 4, shared_bytes = kH100SharedBytes;
  std::map<const void*, std::string> names;
  std::map<const void*, int> shared_limits;
  std::vector<cudaLibrary_t> libraries;
  Control control{};
  int maps_made = 0, launches = 0;
  cudaStream_t side_stream;
  std::string fault;

  Machine() {
    if (const char* card = getenv("MODEL_CARD")) std::istringstream(card) >> sm >> sms >> shared_bytes;
  }
};

// Kernels register themselves before ordinary globals are built.
Machine& machine() {
  static Machine* const instance = new Machine;
  return *instance;
}

#define TRY(call) \
  if (const cudaError_t status = call) return status

cudaError_t refuse(const std::string& why) {
  machine().fault = why;
  return cudaErrorLaunchFailure;
}

cudaError_t power_on() {
  Machine& m = machine();
  TRY(cudaStreamCreateWithFlags(&m.side_stream, cudaStreamNonBlocking));
  TRY(cudaMalloc(reinterpret_cast<void**>(&m.control.ctas), kMaxCtas * sizeof(Cta)));
  TRY(cudaMalloc(reinterpret_cast<void**>(&m.control.tensor_memory),
                 size_t(kMaxCtas) * kColumns * kLanes * 4));
  TRY(cudaHostAlloc(reinterpret_cast<void**>(&m.control.report), sizeof(Report), cudaHostAllocMapped));
  *m.control.report = {};
  std::istringstream cubins(getenv("MODEL_CUBINS") ? getenv("MODEL_CUBINS") : "");
  for (std::string path; std::getline(cubins, path);)
    TRY(cudaLibraryLoadFromFile(&m.libraries.emplace_back(), path.c_str(), nullptr, nullptr, 0, nullptr,
                                nullptr, 0));
  return cudaSuccess;
}

bool find_twin(const std::string& name, Twin& twin) {
  static const cudaError_t status = power_on();
  if (status) return refuse(std::string("the model cannot start: ") + cudaGetErrorString(status)), false;
  for (auto library = machine().libraries.rbegin(); library != machine().libraries.rend(); ++library) {
    size_t bytes;
    if (!cudaLibraryGetKernel(&twin.kernel, *library, name.c_str()))
      return !cudaLibraryGetGlobal(&twin.control, &bytes, *library, "model_control");
    cudaGetLastError();
  }
  return false;
}

bool find_twin(const void* function, Twin& twin) { return find_twin(machine().names[function], twin); }

// The state is prepared on a stream of its own, so that two launches stay neighbours and can overlap.
// Kernels without dynamic shared memory have no use for it, and nothing waits for them.
cudaError_t launch(const Twin& twin, cudaLaunchConfig_t config, void** arguments) {
  Machine& m = machine();
  const size_t ctas = config.dynamicSmemBytes ? config.gridDim.x * config.gridDim.y * config.gridDim.z : 0;
  if (ctas > kMaxCtas) return refuse("the grid is too large for the model");
  if (config.dynamicSmemBytes > size_t(m.shared_bytes)) return refuse("more shared memory than the card has");
  ++m.launches;
  m.control.shared_bytes = (config.dynamicSmemBytes + 15) / 16 * 16;
  if (ctas) {
    config.dynamicSmemBytes = std::min<size_t>(m.control.shared_bytes + 8 * kSpareBarriers, kH100SharedBytes);
    TRY(cudaKernelSetAttributeForDevice(twin.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        config.dynamicSmemBytes, 0));
    TRY(cudaMemsetAsync(m.control.ctas, 0, ctas * sizeof(Cta), m.side_stream));
  }
  TRY(cudaMemcpyAsync(twin.control, &m.control, sizeof m.control, cudaMemcpyHostToDevice, m.side_stream));
  TRY(cudaStreamSynchronize(m.side_stream));
  TRY(__real_cudaLaunchKernelExC(&config, twin.kernel, arguments));
  if (!ctas) return cudaSuccess;

  TRY(cudaStreamSynchronize(config.stream));
  std::vector<Cta> after(ctas);
  TRY(cudaMemcpy(after.data(), m.control.ctas, ctas * sizeof(Cta), cudaMemcpyDeviceToHost));
  for (const Cta& cta : after) {
    if (cta.cursor >> 32 != cta.issued) return refuse("a CTA exited with tcgen05 operations in flight");
    for (const uint32_t allocation : cta.allocation_at) {
      if (allocation) return refuse("a CTA exited without freeing its tensor memory");
    }
  }
  return cudaSuccess;
}

decltype(&cuTensorMapEncodeTiled) driver_encode;

// Notes how many bytes a box has, and turns maps of FP4 elements into maps of bytes.
CUresult encode(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* base,
                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  std::vector<cuuint64_t> byte_sizes(sizes, sizes + rank);
  std::vector<cuuint32_t> byte_box(box, box + rank);
  TensorMap& known = machine().control.tensor_maps[machine().maps_made++ % kTensorMaps];
  known.counts_nibbles = type == CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B;
  if (known.counts_nibbles) type = CU_TENSOR_MAP_DATA_TYPE_UINT8, byte_sizes[0] /= 2, byte_box[0] /= 2;
  constexpr int kElementBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  if (size_t(type) >= std::size(kElementBytes)) return CUDA_ERROR_NOT_SUPPORTED;
  known.box_bytes = kElementBytes[type];
  for (const cuuint32_t extent : byte_box) known.box_bytes *= extent;
  const CUresult status = driver_encode(map, type, rank, base, byte_sizes.data(), strides, byte_box.data(),
                                        steps, interleave, swizzle, promotion, fill);
  memcpy(known.words, map, sizeof known.words);
  return status;
}

}  // namespace

// ---- What the tests call

EXPORT void model_set_seed(uint32_t seed) { machine().control.seed = seed; }

EXPORT int model_launch_count() { return machine().launches; }

// For kernels that come without host code.
EXPORT int model_launch(const char* name, int grid_x, int grid_y, int threads, int shared_bytes,
                        void** arguments) {
  Twin twin;
  if (!find_twin(std::string(name), twin)) return refuse(std::string("no kernel is called ") + name);
  return launch(twin, {dim3(grid_x, grid_y), dim3(threads), size_t(shared_bytes)}, arguments);
}

// What the model objected to, or "".
EXPORT const char* model_fault() {
  Machine& m = machine();
  if (const Report* report = m.control.report; report && report->text[0]) {
    char place[80];
    snprintf(place, sizeof place, " (%#lx; CTA %u, thread %u)", report->value, report->cta, report->thread);
    m.fault = std::string(report->text) + place;
  }
  return m.fault.c_str();
}

// ---- What the host code calls

extern "C" void __real___cudaRegisterFunction(void**, const char*, char*, const char*, int, void*, void*,
                                              void*, void*, int*);
extern "C" void __wrap___cudaRegisterFunction(void** module, const char* function, char* entry,
                                              const char* name, int limit, void* a, void* b, void* c, void* d,
                                              int* e) {
  machine().names[function] = name;
  __real___cudaRegisterFunction(module, function, entry, name, limit, a, b, c, d, e);
}

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  TRY(__real_cudaDeviceGetAttribute(value, attribute, device));
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = machine().sm / 10;
  if (attribute == cudaDevAttrComputeCapabilityMinor) *value = machine().sm % 10;
  if (attribute == cudaDevAttrMultiProcessorCount) *value = machine().sms;
  if (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin) *value = machine().shared_bytes;
  return cudaSuccess;
}

cudaError_t __wrap_cudaOccupancyMaxActiveClusters(int* clusters, const void*,
                                                  const cudaLaunchConfig_t* config) {
  *clusters = machine().sms / config->attrs[0].val.clusterDim.x;
  return cudaSuccess;
}

cudaError_t __wrap_cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  Twin twin;
  return __real_cudaFuncGetAttributes(
      attributes, find_twin(function, twin) ? static_cast<const void*>(twin.kernel) : function);
}

cudaError_t __wrap_cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  Twin twin;
  if (!find_twin(function, twin)) return __real_cudaFuncSetAttribute(function, attribute, value);
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) machine().shared_limits[function] = value;
  return cudaSuccess;
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                       void** arguments) {
  Twin twin;
  if (!find_twin(function, twin)) return __real_cudaLaunchKernelExC(config, function, arguments);
  if (config->dynamicSmemBytes > size_t(std::max(48 * 1024, machine().shared_limits[function])))
    return refuse("more shared memory than the kernel opted in to");
  return launch(twin, *config, arguments);
}

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                                    unsigned long long flags,
                                                    cudaDriverEntryPointQueryResult* result) {
  TRY(__real_cudaGetDriverEntryPointByVersion(name, function, version, flags, result));
  if (!strcmp(name, "cuTensorMapEncodeTiled")) {
    driver_encode = reinterpret_cast<decltype(driver_encode)>(*function);
    *function = reinterpret_cast<void*>(&encode);
  }
  return cudaSuccess;
}
