cmake_minimum_required(VERSION 3.22)
project(tp_plan VERSION 0.1.0 LANGUAGES CXX)

option(TP_PLAN_TESTS "Build the tests" ON)
option(TP_PLAN_BENCHMARKS "Build the benchmarks" OFF)
option(TP_PLAN_PYTHON "Build the Python package, for which nanobind must be installed" OFF)
option(TP_PLAN_MPI "Build the MPI module, if MPI is found" ON)
option(TP_PLAN_CUDA "Build the CUDA module, if a toolkit is found" ON)
option(TP_PLAN_PROGRAM_ONLY "Build none of the above, and look for none of their dependencies" OFF)
if(TP_PLAN_PROGRAM_ONLY)
  # These variables only hide the cached options, so the user's choices return with a full build.
  foreach(part TESTS BENCHMARKS PYTHON MPI CUDA)
    set(TP_PLAN_${part} OFF)
  endforeach()
endif()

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
  -Werror=switch -Werror=missing-field-initializers # so that tables are complete
  -ffile-prefix-map=${PROJECT_SOURCE_DIR}/=)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")

include(GNUInstallDirs)
include(cmake/CompileTime.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Layers.cmake)

# The folder rules: each library can include only itself and what it USES.
tp_plan_layer(core LINKS fmt::fmt Threads::Threads)
tp_plan_layer(io USES core LINKS nlohmann_json::nlohmann_json)
target_link_libraries(tp_plan_io PRIVATE RapidJSON::headers CURL::headers zlib::library
  ${CMAKE_DL_LIBS})
tp_plan_layer(program USES core)
tp_plan_layer(models USES io program LINKS Boost::headers)
tp_plan_layer(cost USES io program)
tp_plan_layer(simulator USES cost)
tp_plan_layer(planner USES models simulator)
tp_plan_layer(calibration USES planner)
target_link_libraries(tp_plan_calibration PRIVATE Eigen3::Eigen RapidJSON::headers)
tp_plan_layer(backend USES io program EXCEPT cpu/gemm cuda mpi LINKS ${CMAKE_DL_LIBS})
tp_plan_layer(exports USES planner)
tp_plan_layer(commands OBJECTS USES calibration exports backend)
tp_plan_layer(coordinator OBJECTS USES commands)
tp_plan_layer(cli OBJECTS USES commands)
target_link_libraries(tp_plan_cli PRIVATE CLI11::CLI11)
target_include_directories(tp_plan_core PUBLIC include)

target_compile_options(tp_plan_models PRIVATE ${TP_PLAN_WARM_CODE})
# The lowering asks these about every operand.
set_source_files_properties(models/graph.cpp models/rule.cpp PROPERTIES COMPILE_OPTIONS -O2)
foreach(layer calibration exports commands cli)
  target_compile_options(tp_plan_${layer} PRIVATE ${TP_PLAN_COLD_CODE})
endforeach()
# Eigen is slow unless it is inlined.
set_source_files_properties(calibration/fit/least_squares.cpp PROPERTIES
  COMPILE_OPTIONS "${TP_PLAN_WARM_CODE}")
tp_plan_link_first(tp_plan_commands
  tp_plan_planner tp_plan_simulator tp_plan_cost tp_plan_backend tp_plan_models tp_plan_io)

target_sources(tp_plan_backend PRIVATE ${TP_PLAN_GEMM_SOURCE})
target_link_libraries(tp_plan_backend PRIVATE ${TP_PLAN_GEMM_LIBRARIES})
# Lets the CPU kernels' loops vectorise and use fused multiply-adds. Nothing is reordered.
target_compile_options(tp_plan_backend PRIVATE
  -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math -ffp-contract=fast)
target_compile_options(tp_plan_backend PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-stringop-overflow>) # false, in fmt
target_compile_options(tp_plan_backend PRIVATE -ffunction-sections -fdata-sections) # for modules
# Their loops vectorise only at this level.
set_source_files_properties(core/precision.cpp planner/search/strategies/weighted_pass.cpp
  PROPERTIES COMPILE_OPTIONS -O3)
target_compile_definitions(tp_plan_cli PRIVATE TP_PLAN_VERSION="${PROJECT_VERSION}")

add_executable(tp-plan cli/main.cpp)
target_link_libraries(tp-plan PRIVATE tp_plan_cli tp_plan_commands tp_plan_allocator)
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
