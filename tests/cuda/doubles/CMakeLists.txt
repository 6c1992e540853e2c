# Stand-ins for the CUDA runtime, cuBLAS and NCCL, behind NVIDIA's own headers.
find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS context)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)
get_filename_component(root ${CMAKE_CURRENT_SOURCE_DIR}/../../.. ABSOLUTE)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=undefined)

file(GLOB sources CONFIGURE_DEPENDS machine/*.cpp runtime/*.cpp kernels/*.cpp libraries/*.cpp nccl/*.cpp)
add_library(tp_plan_cuda_doubles SHARED ${sources})
# include/ comes first, so that its enqueue.cuh hides the backend's.
target_include_directories(tp_plan_cuda_doubles PUBLIC include ${root} ${root}/include)
target_include_directories(tp_plan_cuda_doubles SYSTEM PUBLIC
  ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR} ${CUBLAS_INCLUDE_DIR} ${NVTX_INCLUDE_DIR})
target_link_libraries(tp_plan_cuda_doubles PRIVATE Boost::context fmt::fmt Threads::Threads)
# Span checks its indices with assert. Kernels may hold nvcc's pragmas.
target_compile_options(tp_plan_cuda_doubles
  PUBLIC ${sanitizers} -UNDEBUG INTERFACE -Wno-unknown-pragmas PRIVATE -O1 -fopenmp-simd)
target_link_options(tp_plan_cuda_doubles PUBLIC ${sanitizers})
# These only switch between a kernel's threads and touch none of its memory. With the sanitizers,
# that takes longer than the kernels do.
set_source_files_properties(kernels/block.cpp kernels/device_language.cpp kernels/fiber.cpp PROPERTIES
  COMPILE_OPTIONS "-fno-sanitize=all;-O2;-fno-semantic-interposition")
# As one unit it builds several times faster.
set_target_properties(tp_plan_cuda_doubles PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

file(GLOB checks CONFIGURE_DEPENDS checks/*.cpp)
add_executable(tp-plan-doubles-tests ${checks})
target_link_libraries(tp-plan-doubles-tests PRIVATE
  tp_plan_cuda_doubles tp_plan_test_main Threads::Threads)
add_test(NAME cuda/doubles COMMAND tp-plan-doubles-tests)
