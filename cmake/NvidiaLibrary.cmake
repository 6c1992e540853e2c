include_guard(GLOBAL)

# Sets `result` to the folders where python3 may keep NVIDIA's wheel of `name`. PyTorch installs these.
# From CUDA 13 on, the toolkit's own libraries share one folder.
function(tp_plan_nvidia_wheel result name)
  execute_process(
    COMMAND python3 -c "import nvidia; print(*nvidia.__path__, sep=';')"
    OUTPUT_VARIABLE folders OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(wheels "")
  foreach(folder ${folders})
    list(APPEND wheels ${folder}/${name} ${folder}/cuda_${name} ${folder}/cu${CUDAToolkit_VERSION_MAJOR})
  endforeach()
  set(${result} ${wheels} PARENT_SCOPE)
endfunction()

# Finds lib`name`.so.`major` and `name`.h in the CUDA toolkit, the system or a wheel, and makes them
# the imported `target`. The cache entries NAME_LIBRARY and NAME_INCLUDE_DIR choose another copy.
function(tp_plan_import_nvidia_library target name major)
  string(TOUPPER ${name} prefix)
  tp_plan_nvidia_wheel(wheels ${name})
  # A wheel has no unversioned link, and a system's link may lead to another major version.
  find_library(${prefix}_LIBRARY lib${name}.so.${major}
    HINTS ${CUDAToolkit_LIBRARY_DIR} PATHS ${wheels} PATH_SUFFIXES lib)
  set(library ${${prefix}_LIBRARY})
  if(NOT library)
    return()
  endif()

  # Look beside the library first, so that both are of one version.
  get_filename_component(folder ${library} DIRECTORY)
  find_path(${prefix}_INCLUDE_DIR ${name}.h HINTS ${folder}/../include NO_DEFAULT_PATH)
  find_path(${prefix}_INCLUDE_DIR ${name}.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  if(NOT ${prefix}_INCLUDE_DIR)
    # A system may have the library without its header, and a wheel has both.
    find_path(${prefix}_INCLUDE_DIR ${name}.h PATHS ${wheels} PATH_SUFFIXES include NO_DEFAULT_PATH)
    get_filename_component(library ${${prefix}_INCLUDE_DIR}/../lib/lib${name}.so.${major} ABSOLUTE)
    if(NOT ${prefix}_INCLUDE_DIR OR NOT EXISTS ${library})
      return()
    endif()
    set_property(CACHE ${prefix}_LIBRARY PROPERTY VALUE ${library})
  endif()

  add_library(${target} SHARED IMPORTED GLOBAL)
  set_target_properties(${target} PROPERTIES
    IMPORTED_LOCATION ${library}
    IMPORTED_SONAME lib${name}.so.${major}
    INTERFACE_INCLUDE_DIRECTORIES ${${prefix}_INCLUDE_DIR})
endfunction()
