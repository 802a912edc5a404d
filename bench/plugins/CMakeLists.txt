# Peers with headers and libraries of their own. Each is built if it is found, and else its rows are skipped.
set(COASTER_BENCH_PACKAGES "" CACHE STRING "Folders of Python packages that hold RMM, PyTorch and CUDA's runtime")

function(add_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 plugin "" "" "INCLUDE;LINK")
  if("${plugin_INCLUDE};${plugin_LINK}" MATCHES "NOTFOUND")
    message(STATUS "Benchmark peer not found: ${name}")
    return()
  endif()
  add_library(coaster-bench-${name} MODULE ${name}.cpp)
  set_target_properties(coaster-bench-${name} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
  target_include_directories(coaster-bench-${name} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_include_directories(coaster-bench-${name} SYSTEM PRIVATE ${plugin_INCLUDE})
  target_link_libraries(coaster-bench-${name} PRIVATE ${plugin_LINK})
endfunction()

set(starpu STARPU-NOTFOUND)
if(PKG_CONFIG_FOUND)
  pkg_search_module(STARPU QUIET IMPORTED_TARGET starpu-1.4 starpu-1.3)
  if(STARPU_FOUND)
    set(starpu PkgConfig::STARPU)
  endif()
endif()
add_plugin(starpu LINK ${starpu})

set(hints HINTS ${COASTER_BENCH_PACKAGES} /usr/local)
find_path(CUDART_INCLUDE crt/host_defines.h ${hints} PATH_SUFFIXES nvidia/cu13/include cuda/include)
find_library(CUDART_LIBRARY libcudart.so.13 ${hints} PATH_SUFFIXES nvidia/cu13/lib cuda/lib64)

find_path(RMM_INCLUDE rmm/mr/pool_memory_resource.hpp ${hints} PATH_SUFFIXES librmm/include)
find_library(RMM_LIBRARY rmm ${hints} PATH_SUFFIXES librmm/lib64)
find_path(RMM_LOGGER_INCLUDE rapids_logger/logger.hpp ${hints} PATH_SUFFIXES rapids_logger/include)
find_library(RMM_LOGGER_LIBRARY rapids_logger ${hints} PATH_SUFFIXES rapids_logger/lib64)
add_plugin(rmm INCLUDE ${RMM_INCLUDE}/rapids ${RMM_INCLUDE} ${RMM_LOGGER_INCLUDE} ${CUDART_INCLUDE}
           LINK -Wl,--no-as-needed ${RMM_LIBRARY} ${RMM_LOGGER_LIBRARY} ${CUDART_LIBRARY})

find_path(TORCH_INCLUDE c10/cuda/CUDACachingAllocator.h ${hints} PATH_SUFFIXES torch/include)
find_library(TORCH_C10_LIBRARY c10 ${hints} PATH_SUFFIXES torch/lib)
find_library(TORCH_C10_CUDA_LIBRARY c10_cuda ${hints} PATH_SUFFIXES torch/lib)
add_plugin(torch INCLUDE ${TORCH_INCLUDE} ${CUDART_INCLUDE}
           LINK ${TORCH_C10_CUDA_LIBRARY} ${TORCH_C10_LIBRARY} ${CUDART_LIBRARY})
