# cmake -S examples/cpp -B build/examples -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.22)
project(tp_plan_examples LANGUAGES CXX)

if(NOT TARGET tp_plan::tp_plan)
  find_package(tp_plan 0.1 REQUIRED)
endif()

foreach(example custom mlp workflows)
  add_executable(example-${example} ${example}.cpp)
  target_link_libraries(example-${example} PRIVATE tp_plan::tp_plan)
endforeach()
