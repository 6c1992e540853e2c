# The package's compiled part holds the whole program. `cmake --install --component python` lays the
# package out, for a wheel and for the tests alike.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS core.cpp)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF)
# The package also provides the `tp-plan` program, which is why it links the command line.
target_link_libraries(_core PRIVATE tp_plan_commands tp_plan_cli)
# A RUNPATH would hide a conda environment's newer C++ runtime, which its other packages then lack.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL LINKER:--disable-new-dtags)
target_compile_definitions(_core PRIVATE TP_PLAN_VERSION="${PROJECT_VERSION}")
# Ranks set OpenBLAS to one thread, which must not be the copy that NumPy uses.
set_target_properties(_core PROPERTIES TP_PLAN_OPENBLAS own INSTALL_RPATH $ORIGIN)
add_dependencies(_core tp-plan-modules)

set(into_package DESTINATION tp_plan COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY tp_plan/ ${into_package} PATTERN __pycache__ EXCLUDE)
install(TARGETS _core RUNTIME_DEPENDENCY_SET bundled LIBRARY ${into_package})
install(RUNTIME_DEPENDENCY_SET bundled
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so"
  LIBRARY ${into_package})
# MPI and CUDA must be the machine's own, to match its launcher and its driver.
get_property(modules GLOBAL PROPERTY TP_PLAN_MODULES)
if(modules)
  install(TARGETS ${modules} LIBRARY ${into_package})
endif()

foreach(package libboost1.74-dev libcli11-dev libcurl4-openssl-dev libeigen3-dev libfmt-dev
    libopenblas-pthread-dev nlohmann-json3-dev rapidjson-dev zlib1g-dev)
  install(FILES /usr/share/doc/${package}/copyright RENAME ${package} OPTIONAL
    DESTINATION tp_plan/licenses COMPONENT python EXCLUDE_FROM_ALL)
endforeach()
file(GLOB_RECURSE nanobind_licence ${nanobind_ROOT}/../../nanobind-*.dist-info/LICENSE)
install(FILES ${nanobind_licence} RENAME nanobind
  DESTINATION tp_plan/licenses COMPONENT python EXCLUDE_FROM_ALL)
