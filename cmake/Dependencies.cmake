set(TP_PLAN_BUNDLE "" CACHE FILEPATH "Take the header-only dependencies from this file of scripts/bundle")

# Unpacks the bundle into `folder`, unless it is there already.
function(tp_plan_unpack_bundle folder)
  get_filename_component(archive ${TP_PLAN_BUNDLE} ABSOLUTE BASE_DIR ${PROJECT_SOURCE_DIR})
  if(NOT EXISTS ${archive} OR IS_DIRECTORY ${archive})
    message(FATAL_ERROR "TP_PLAN_BUNDLE names ${archive}, which is not a file: make bundle writes it")
  endif()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${archive})
  file(SHA256 ${archive} digest)
  if(EXISTS ${folder}/${digest})
    return()
  endif()

  file(REMOVE_RECURSE ${folder})
  file(MAKE_DIRECTORY ${folder})
  # --touch dates the headers now, so that a new bundle rebuilds what includes them.
  execute_process(COMMAND ${CMAKE_COMMAND} -E tar xf ${archive} --touch
    WORKING_DIRECTORY ${folder} RESULT_VARIABLE failed)
  if(failed OR NOT EXISTS ${folder}/include/fmt/format.h)
    message(FATAL_ERROR "${archive} is not a whole bundle: make bundle writes one")
  endif()
  file(TOUCH ${folder}/${digest})
endfunction()

find_package(Threads REQUIRED)

if(TP_PLAN_BUNDLE)
  tp_plan_unpack_bundle(${PROJECT_BINARY_DIR}/bundle)
  set(TP_PLAN_BUNDLE_INCLUDE_DIR ${PROJECT_BINARY_DIR}/bundle/include)
  foreach(target Boost::headers CLI11::CLI11 CURL::headers doctest::doctest Eigen3::Eigen fmt::fmt
      nlohmann_json::nlohmann_json RapidJSON::headers)
    add_library(${target} INTERFACE IMPORTED)
    target_include_directories(${target} INTERFACE ${TP_PLAN_BUNDLE_INCLUDE_DIR})
  endforeach()
  target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY=1)
else()
  find_package(Boost 1.74 CONFIG REQUIRED)
  find_package(CLI11 2.1 REQUIRED)
  find_package(Eigen3 CONFIG REQUIRED)
  find_package(fmt 8 REQUIRED)
  find_package(nlohmann_json 3.10 REQUIRED)
  # Only its Unicode streams are used. Its releases disagree on what their CMake package defines.
  find_path(RAPIDJSON_INCLUDE_DIR rapidjson/encodedstream.h REQUIRED)
  add_library(RapidJSON::headers INTERFACE IMPORTED)
  target_include_directories(RapidJSON::headers INTERFACE ${RAPIDJSON_INCLUDE_DIR})
  # The library itself is loaded only when a config is fetched.
  find_path(CURL_INCLUDE_DIR curl/curl.h REQUIRED)
  add_library(CURL::headers INTERFACE IMPORTED)
  target_include_directories(CURL::headers INTERFACE ${CURL_INCLUDE_DIR})
  if(TP_PLAN_TESTS)
    find_package(doctest 2.4 REQUIRED)
  endif()
endif()

# Every Linux has zlib itself. Without its development package, the headers come from a bundle.
find_path(ZLIB_INCLUDE_DIR zlib.h HINTS ${TP_PLAN_BUNDLE_INCLUDE_DIR} REQUIRED)
find_library(ZLIB_LIBRARY NAMES z libz.so.1 REQUIRED)
add_library(zlib::library INTERFACE IMPORTED)
target_include_directories(zlib::library INTERFACE ${ZLIB_INCLUDE_DIR})
target_link_libraries(zlib::library INTERFACE ${ZLIB_LIBRARY})

# Debian keeps each OpenBLAS build in a folder of its own, and only the pthread one is safe here.
find_library(OPENBLAS_LIBRARY openblas PATH_SUFFIXES openblas-pthread)
find_path(OPENBLAS_INCLUDE_DIR openblas_config.h PATH_SUFFIXES openblas-pthread openblas)
if(OPENBLAS_LIBRARY AND OPENBLAS_INCLUDE_DIR)
  find_library(OPENBLAS_ARCHIVE NAMES libopenblas.a openblas PATH_SUFFIXES openblas-pthread)
  # Whatever is being linked may set TP_PLAN_OPENBLAS to `own` or `none`.
  set(choice $<TARGET_PROPERTY:TP_PLAN_OPENBLAS>)
  add_library(OpenBLAS::OpenBLAS INTERFACE IMPORTED)
  set_target_properties(OpenBLAS::OpenBLAS PROPERTIES
    INTERFACE_LINK_LIBRARIES
      "$<$<STREQUAL:${choice},own>:${OPENBLAS_ARCHIVE}>$<$<STREQUAL:${choice},>:${OPENBLAS_LIBRARY}>"
    INTERFACE_INCLUDE_DIRECTORIES ${OPENBLAS_INCLUDE_DIR})
  set(TP_PLAN_GEMM_SOURCE ${PROJECT_SOURCE_DIR}/backend/cpu/gemm/openblas.cpp)
  set(TP_PLAN_GEMM_LIBRARIES OpenBLAS::OpenBLAS)
elseif(TP_PLAN_BUNDLE)
  message(STATUS "Matrix products on the CPU: a plain loop, right but slow, as OpenBLAS is missing")
  set(TP_PLAN_GEMM_SOURCE ${PROJECT_SOURCE_DIR}/backend/cpu/gemm/plain.cpp)
  set(TP_PLAN_GEMM_LIBRARIES "")
else()
  message(FATAL_ERROR "OpenBLAS is missing: install it (libopenblas-pthread-dev on Debian and "
    "Ubuntu). Only a build with TP_PLAN_BUNDLE does without.")
endif()
