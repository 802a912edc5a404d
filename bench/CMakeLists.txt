cmake_minimum_required(VERSION 3.18)
project(coaster_bench LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
# Plugins are found beside the program, and LD_LIBRARY_PATH can choose another libcoaster.
set(CMAKE_BUILD_RPATH "$ORIGIN")
add_link_options(LINKER:--enable-new-dtags)
add_compile_options(-Wall -Wextra -Werror)

find_package(coaster REQUIRED)
find_package(Threads REQUIRED)
find_package(OpenMP)
find_package(PkgConfig)

file(GLOB sources CONFIGURE_DEPENDS harness/*.cpp groups/*.cpp peers/*.cpp)
add_executable(coaster-bench ${sources})
target_include_directories(coaster-bench PRIVATE . ../c-tests/support)
target_precompile_headers(coaster-bench PRIVATE harness/bench.hpp harness/team.hpp <random>)
target_link_libraries(coaster-bench PRIVATE coaster::coaster Threads::Threads ${CMAKE_DL_LIBS}
                                            $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)

add_subdirectory(plugins)

# The traces are unpacked beside the program.
find_program(XZ xz REQUIRED)
file(GLOB packed_traces CONFIGURE_DEPENDS traces/*.trace.xz)
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/traces")
foreach(packed IN LISTS packed_traces)
  get_filename_component(name "${packed}" NAME_WLE)
  add_custom_command(OUTPUT traces/${name} COMMAND "${XZ}" -dc "${packed}" > traces/${name} DEPENDS "${packed}" VERBATIM)
  target_sources(coaster-bench PRIVATE "${PROJECT_BINARY_DIR}/traces/${name}")
endforeach()

add_library(coaster-torch-allocator MODULE python/torch_allocator.cpp)
set_target_properties(coaster-torch-allocator PROPERTIES PREFIX "")
target_link_libraries(coaster-torch-allocator PRIVATE coaster::coaster)

enable_testing()
add_test(NAME quick COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/smoke" $<TARGET_FILE:coaster-bench>)
