/* Our declarations of a vendor's calls, constants and structures against its own header. It only has to compile, and is
 * C++ because C cannot take a function's type apart. */
#include <type_traits>

#include "backend/gpu/hip.h"

template <class T> constexpr bool is_whole = std::is_integral_v<T> || std::is_enum_v<T>;

/* Whether one type may stand for the other. Handles and device addresses are untyped words on our side. */
template <class Ours, class Theirs> constexpr bool alike() {
    using OurTarget = std::remove_pointer_t<Ours>;
    if constexpr (std::is_pointer_v<Ours> && !std::is_void_v<OurTarget>)
        return std::is_pointer_v<Theirs> && alike<OurTarget, std::remove_pointer_t<Theirs>>();
    else if constexpr (std::is_class_v<Ours>) return std::is_class_v<Theirs> && sizeof(Ours) == sizeof(Theirs);
    else return (is_whole<Theirs> || std::is_pointer_v<Theirs>)&&sizeof(Ours) == sizeof(Theirs);
}

template <class Result, class... Ours, class... Theirs>
constexpr bool same_call(int (*)(Ours...), Result (*)(Theirs...)) {
    return alike<int, Result>() && (alike<Ours, Theirs>() && ...);
}

#define SAME_CALL(type, symbol) static_assert(same_call((type) nullptr, (decltype(&symbol))nullptr), #symbol);
#define SAME(ours, theirs) static_assert((size_t)(ours) == (size_t)(theirs), #ours " is not " #theirs)
#define SAME_PLACE(ours, our_field, theirs, their_field) SAME(offsetof(ours, our_field), offsetof(theirs, their_field))
#define DECLARED_CALL(name, symbol, parameters) SAME_CALL(int(*) parameters, symbol)

#ifdef CHECK_CUDA
#include <cuda.h>

KQ_DRIVER_CALLS(DECLARED_CALL)

SAME(KQ_CU_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
SAME(KQ_CU_MULTIPROCESSORS, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
SAME(KQ_CU_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME(KQ_CU_CAPABILITY_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
SAME(KQ_CU_MOST_SHARED_MEMORY, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
SAME(KQ_CU_FUNCTION_STATIC_SHARED, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
SAME(KQ_CU_FUNCTION_DYNAMIC_SHARED, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
SAME(KQ_CU_FUNCTION_CARVEOUT, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT);
SAME(KQ_CU_LAUNCH_EARLY, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
SAME(KQ_CU_STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING);
SAME(KQ_CU_EVENT_UNTIMED, CU_EVENT_DISABLE_TIMING);
SAME(KQ_CU_CAPTURE_THIS_THREAD, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
SAME(KQ_CU_MEMORY_PINNED, CU_MEM_ALLOCATION_TYPE_PINNED);
SAME(KQ_CU_LOCATION_DEVICE, CU_MEM_LOCATION_TYPE_DEVICE);
SAME(KQ_CU_ACCESS_READ_WRITE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
SAME(0, CU_MEM_ALLOC_GRANULARITY_MINIMUM);

SAME(sizeof(kq_cu_launch_attribute), sizeof(CUlaunchAttribute));
SAME_PLACE(kq_cu_launch_attribute, flag, CUlaunchAttribute, value.programmaticStreamSerializationAllowed);
SAME_PLACE(kq_cu_launch, grid, CUlaunchConfig, gridDimX);
SAME_PLACE(kq_cu_launch, block, CUlaunchConfig, blockDimX);
SAME_PLACE(kq_cu_launch, shared_bytes, CUlaunchConfig, sharedMemBytes);
SAME_PLACE(kq_cu_launch, stream, CUlaunchConfig, hStream);
SAME_PLACE(kq_cu_launch, attributes, CUlaunchConfig, attrs);
SAME_PLACE(kq_cu_launch, attribute_count, CUlaunchConfig, numAttrs);
SAME_PLACE(kq_cu_memory_properties, type, CUmemAllocationProp, type);
SAME_PLACE(kq_cu_memory_properties, location_type, CUmemAllocationProp, location.type);
SAME_PLACE(kq_cu_memory_properties, device, CUmemAllocationProp, location.id);
SAME_PLACE(kq_cu_access, location_type, CUmemAccessDesc, location.type);
SAME_PLACE(kq_cu_access, device, CUmemAccessDesc, location.id);
SAME_PLACE(kq_cu_access, flags, CUmemAccessDesc, flags);

#else
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>

#define RENAMED_CALL(name, symbol) SAME_CALL(decltype(kq_driver::name), symbol)
KQ_HIP_SAME_CALLS(RENAMED_CALL)
KQ_HIP_OWN_CALLS(DECLARED_CALL)

SAME(KQ_HIP_NO_DEVICE, hipErrorNoDevice);
SAME(KQ_HIP_INTEGRATED, hipDeviceAttributeIntegrated);
SAME(KQ_HIP_MULTIPROCESSORS, hipDeviceAttributeMultiprocessorCount);
SAME(KQ_HIP_MOST_SHARED_MEMORY, hipDeviceAttributeMaxSharedMemoryPerBlock);
SAME(KQ_CU_OUT_OF_MEMORY, hipErrorOutOfMemory);
SAME(KQ_CU_FUNCTION_STATIC_SHARED, HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
SAME(KQ_CU_STREAM_NON_BLOCKING, hipStreamNonBlocking);
SAME(KQ_CU_EVENT_UNTIMED, hipEventDisableTiming);
SAME(KQ_CU_CAPTURE_THIS_THREAD, hipStreamCaptureModeThreadLocal);
SAME(0, hipHostMallocDefault);

SAME_PLACE(kq_hip_properties, architecture, hipDeviceProp_t, gcnArchName);

#endif
