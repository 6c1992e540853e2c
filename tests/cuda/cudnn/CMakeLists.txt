if(NOT TP_PLAN_HAS_CUDNN)
  return()
endif()

add_executable(tp-plan-cudnn-tests graphs_test.cpp)
target_link_libraries(tp-plan-cudnn-tests PRIVATE tp_plan_fused_attention CUDA::cudart tp_plan_test_main)
add_test(NAME cuda/cudnn/graphs COMMAND tp-plan-cudnn-tests)
add_dependencies(tp-plan-all-tests tp-plan-cudnn-tests)
