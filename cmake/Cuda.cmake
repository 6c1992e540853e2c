# Builds the module tp_plan_cuda, if there is a toolkit, and NCCL and cuBLAS.
find_package(CUDAToolkit 12 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "No CUDA module: there is no CUDA toolkit of version 12 or later")
  return()
endif()
include(${CMAKE_CURRENT_LIST_DIR}/Nccl.cmake)
if(NOT NCCL_FOUND)
  message(STATUS "No CUDA module: NCCL 2.18 or later is not in the CUDA toolkit, the system or python3's packages")
  return()
endif()
tp_plan_import_nvidia_library(CUBLAS::CUBLAS cublas ${CUDAToolkit_VERSION_MAJOR})
if(TARGET CUBLAS::CUBLAS) # cuBLASLt ships with it, and must be of the same release
  get_filename_component(cublas_folder ${CUBLAS_LIBRARY} DIRECTORY)
  find_library(CUBLASLT_LIBRARY libcublasLt.so.${CUDAToolkit_VERSION_MAJOR}
    HINTS ${cublas_folder} NO_DEFAULT_PATH)
  tp_plan_import_nvidia_library(CUBLAS::LT cublasLt ${CUDAToolkit_VERSION_MAJOR})
endif()
tp_plan_nvidia_wheel(nvtx_wheels nvtx)
find_path(NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h
  HINTS ${CUDAToolkit_INCLUDE_DIRS} PATHS ${nvtx_wheels} PATH_SUFFIXES include)
if(NOT TARGET CUBLAS::CUBLAS OR NOT TARGET CUBLAS::LT OR NOT NVTX_INCLUDE_DIR)
  message(STATUS "No CUDA module: cuBLAS or NVTX is not in the CUDA toolkit, the system or python3's packages")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
if(NOT CMAKE_CUDA_HOST_COMPILER)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
endif()
# Code for sm_80 serves all of 8.x, and the driver compiles sm_90's PTX for later GPUs.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
# CMake before 3.25.2 does not know how to ask nvcc for C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
include(${CMAKE_CURRENT_LIST_DIR}/Cudnn.cmake)

file(GLOB host_sources CONFIGURE_DEPENDS
  ${PROJECT_SOURCE_DIR}/backend/cuda/*.cpp ${PROJECT_SOURCE_DIR}/backend/cuda/kernels/*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/backend/cuda/kernels/*.cu)
set(TP_PLAN_CUDA_SOURCES ${host_sources} ${kernel_sources}) # the tests compile these for the host
tp_plan_cuda_unity(kernel_units ${kernel_sources})
tp_plan_module(tp_plan_cuda ${host_sources} ${kernel_units})
set_target_properties(tp_plan_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Shared)
# The toolkit's headers come first, as a wheel's folder may hold those of another release.
target_include_directories(tp_plan_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NVTX_INCLUDE_DIR})
target_link_libraries(tp_plan_cuda PRIVATE
  tp_plan_fused_attention NCCL::NCCL CUBLAS::CUBLAS CUBLAS::LT CUDA::cudart)
#  NDEBUG leaves Span's bounds checks to the host build.
set(nvcc_options --expt-relaxed-constexpr -DNDEBUG -lineinfo -Xptxas=--warn-on-spills)
target_compile_options(tp_plan_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
tp_plan_ship_module(tp_plan_cuda)
