add_subdirectory(cudnn)

# For `make gpu-check`. It loads the real module, which lies beside it. `make test` only builds it,
# so that it does not first fail to link on a GPU's host.
add_executable(tp-plan-gpu-tests parity_test.cpp fused_kernels_test.cpp on_gpus.cpp)
target_link_libraries(tp-plan-gpu-tests PRIVATE
  tp_plan_test_support tp_plan_cli tp_plan_commands tp_plan_coordinator)
add_dependencies(tp-plan-gpu-tests tp_plan_cuda)
add_dependencies(tp-plan-all-tests tp-plan-gpu-tests)

# The doubles need Boost.Context, which no bundle has, and AddressSanitizer, which excludes others.
if(TP_PLAN_BUNDLE OR CMAKE_CXX_FLAGS_RELEASE MATCHES "sanitize=thread")
  return()
endif()
add_subdirectory(doubles)
add_dependencies(tp-plan-all-tests tp-plan-doubles-tests)

# The module's sources, built for the host. Programs beside it load it in the real one's place.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/doubles)
set_source_files_properties(${TP_PLAN_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
tp_plan_module(tp_plan_cuda_on_host ${TP_PLAN_CUDA_SOURCES})
set_target_properties(tp_plan_cuda_on_host PROPERTIES
  OUTPUT_NAME tp_plan_cuda
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
target_include_directories(tp_plan_cuda_on_host BEFORE PRIVATE doubles/include)
target_link_libraries(tp_plan_cuda_on_host PRIVATE tp_plan_cuda_doubles)
target_compile_options(tp_plan_cuda_on_host PRIVATE
  -O1 -fno-strict-aliasing)

add_executable(tp-plan-on-doubles ${PROJECT_SOURCE_DIR}/cli/main.cpp)
target_link_libraries(tp-plan-on-doubles PRIVATE tp_plan_cli tp_plan_commands tp_plan_cuda_doubles)
add_dependencies(tp-plan-on-doubles tp_plan_cuda_on_host)

add_executable(example-mlp-on-doubles ${PROJECT_SOURCE_DIR}/examples/cpp/mlp.cpp)
target_link_libraries(example-mlp-on-doubles PRIVATE tp_plan::tp_plan tp_plan_cuda_doubles)
add_dependencies(example-mlp-on-doubles tp_plan_cuda_on_host)
add_dependencies(tp-plan-all-tests example-mlp-on-doubles)
add_test(NAME cuda/example_mlp COMMAND example-mlp-on-doubles nccl)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
tp_plan_tests(tp-plan-cuda-tests ${sources} on_doubles.cpp)
target_link_libraries(tp-plan-cuda-tests PRIVATE tp_plan_cuda_doubles)
target_compile_definitions(tp-plan-cuda-tests PRIVATE
  TP_PLAN_PROGRAM="$<TARGET_FILE:tp-plan-on-doubles>")
add_dependencies(tp-plan-cuda-tests tp-plan-on-doubles)
set_tests_properties(cuda/parity PROPERTIES COST 1000) # the longest starts first
