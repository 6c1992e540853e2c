cmake_minimum_required(VERSION 3.22)
project(tp_plan VERSION 0.1.0 LANGUAGES CXX)

option(TP_PLAN_TESTS "Build the tests" ON)
option(TP_PLAN_BENCHMARKS "Build the benchmarks" OFF)
option(TP_PLAN_PYTHON "Build the Python package, for which nanobind must be installed" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(cxx_options -fno-semantic-interposition -Wall -Wextra -Wpedantic
  -ffile-prefix-map=${PROJECT_SOURCE_DIR}/=)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Layers.cmake)

# The folder rules: each library can include only itself and what it USES.
tp_plan_layer(core LINKS fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
tp_plan_layer(models USES core LINKS Boost::headers)
tp_plan_layer(cost USES core)
tp_plan_layer(simulator USES core cost)
tp_plan_layer(planner USES core models cost simulator)
tp_plan_layer(backend USES core EXCEPT cpu/gemm cuda mpi LINKS Threads::Threads ${CMAKE_DL_LIBS})
tp_plan_layer(exports USES planner)
tp_plan_layer(api USES planner exports backend)
tp_plan_layer(report USES api)
tp_plan_layer(cli USES api report LINKS CLI11::CLI11)
tp_plan_layer(library OBJECTS USES cli)
target_include_directories(tp_plan_core PUBLIC include)

target_sources(tp_plan_backend PRIVATE ${TP_PLAN_GEMM_SOURCE})
target_link_libraries(tp_plan_backend PRIVATE ${TP_PLAN_GEMM_LIBRARIES})
# Lets the CPU kernels' loops vectorise and use fused multiply-adds. Nothing is reordered.
target_compile_options(tp_plan_backend PRIVATE
  -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math -ffp-contract=fast)
target_compile_options(tp_plan_backend PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-stringop-overflow>) # false, in fmt
target_compile_options(tp_plan_backend PRIVATE -ffunction-sections -fdata-sections) # for modules
set_source_files_properties(core/precision.cpp PROPERTIES COMPILE_OPTIONS -O3)
target_compile_definitions(tp_plan_cli PRIVATE TP_PLAN_VERSION="${PROJECT_VERSION}")

add_executable(tp-plan cli/main.cpp)
target_link_libraries(tp-plan PRIVATE tp_plan_cli tp_plan_allocator)
# A search spends a quarter of its time in glibc's malloc. Sanitizers bring their own.
add_library(tp_plan_allocator INTERFACE)
if(NOT CMAKE_CXX_FLAGS_RELEASE MATCHES "sanitize")
  find_library(MIMALLOC_LIBRARY mimalloc)
  if(MIMALLOC_LIBRARY)
    target_link_libraries(tp_plan_allocator INTERFACE ${MIMALLOC_LIBRARY})
  else()
    message(STATUS "No mimalloc, so searches will take about a quarter longer")
  endif()
endif()
include(cmake/Library.cmake)
include(cmake/Modules.cmake)
if(TP_PLAN_PYTHON)
  add_subdirectory(python)
endif()

if(TP_PLAN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(TP_PLAN_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
