# Stand-ins for the drivers. Each is alone in its folder, which a test puts in LD_LIBRARY_PATH.
enable_language(CXX)
find_package(Threads REQUIRED)

add_library(fake_controls INTERFACE)
target_include_directories(fake_controls INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(fake_controls INTERFACE ${CMAKE_DL_LIBS})

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Werror)

# Makes only the versioned name, like a driver installed without its development package.
function(add_fake_driver target name)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SUFFIX .so.1 LINKER_LANGUAGE CXX
                        LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${target}")
  target_link_libraries(${target} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic)
endfunction()

add_library(fake_cuda_objects OBJECT
  cuda/builtin_kernels.cpp cuda/calls.cpp cuda/capture.cpp cuda/contexts.cpp cuda/controls.cpp cuda/devices.cpp
  cuda/graphs.cpp cuda/kernels.cpp cuda/memory.cpp cuda/schedule.cpp cuda/streams.cpp cuda/transfers.cpp)

function(add_fake_cuda target hidden_symbol)
  add_fake_driver(${target} cuda $<TARGET_OBJECTS:fake_cuda_objects>)
  configure_file(cuda/exports.map.in ${target}.map @ONLY)
  target_link_options(${target} PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/${target}.map")
endfunction()

add_fake_cuda(fake_cuda "")
add_fake_cuda(fake_cuda_incomplete "cuMemAlloc_v2;")

find_library(SYSTEM_OPENCL_LOADER libOpenCL.so.1 REQUIRED)
add_fake_driver(fake_opencl OpenCL opencl/calls.cpp opencl/ledger.cpp opencl/loader.cpp)
target_compile_definitions(fake_opencl PRIVATE "SYSTEM_OPENCL_LOADER=\"${SYSTEM_OPENCL_LOADER}\"")
