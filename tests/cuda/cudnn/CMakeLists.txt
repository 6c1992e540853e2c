if(NOT TP_PLAN_HAS_CUDNN)
  return()
endif()

# cuDNN opens the driver by its name, and finds this library loaded under it.
add_library(tp_plan_absent_driver SHARED driver.cpp)
set_target_properties(tp_plan_absent_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

add_executable(tp-plan-cudnn-tests graphs_test.cpp kernels_test.cpp)
target_link_options(tp-plan-cudnn-tests PRIVATE LINKER:--no-as-needed)
target_link_libraries(tp-plan-cudnn-tests PRIVATE
  tp_plan_absent_driver tp_plan_fused_attention tp_plan_cost CUDA::cudart tp_plan_test_main)
add_test(NAME cuda/cudnn COMMAND tp-plan-cudnn-tests)
add_dependencies(tp-plan-all-tests tp-plan-cudnn-tests)
