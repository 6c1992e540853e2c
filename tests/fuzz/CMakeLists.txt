option(TP_PLAN_FUZZER "Build the fuzzer, for which the preset `fuzz` has the flags" OFF)

add_library(tp_plan_fuzz_targets OBJECT targets.cpp samples.cpp)
target_include_directories(tp_plan_fuzz_targets PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(tp_plan_fuzz_targets PRIVATE TP_PLAN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(tp_plan_fuzz_targets PUBLIC tp_plan_commands)

if(TP_PLAN_FUZZER)
  add_executable(tp-plan-fuzzer fuzzer.cpp json_mutation.cpp)
  target_link_libraries(tp-plan-fuzzer PRIVATE tp_plan_commands) # its objects are not passed on
  target_link_options(tp-plan-fuzzer PRIVATE -fsanitize=fuzzer)
else()
  target_compile_options(tp_plan_fuzz_targets PRIVATE -O0) # builds sooner
  # Listed for the linter.
  add_library(tp-plan-fuzzer OBJECT EXCLUDE_FROM_ALL fuzzer.cpp json_mutation.cpp)
endif()
target_link_libraries(tp-plan-fuzzer PRIVATE tp_plan_fuzz_targets)
