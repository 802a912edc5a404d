cmake_minimum_required(VERSION 3.21)

file(STRINGS Cargo.toml version_line REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" cargo_version "${version_line}")
project(coaster
  VERSION ${cargo_version}
  DESCRIPTION "Memory, transfers and tensors on the CPU, OpenCL and CUDA"
  LANGUAGES C)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Cargo.toml)

option(COASTER_BUILD_COMMAND "Build the coaster command" ${PROJECT_IS_TOP_LEVEL})
option(COASTER_INSTALL "Add Coaster's install rules" ${PROJECT_IS_TOP_LEVEL})
set(COASTER_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "The folder where cargo builds")

find_program(COASTER_CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")
if(NOT COASTER_CARGO)
  message(FATAL_ERROR "Building Coaster from source needs Rust, and cargo was not found. "
                      "Install Rust, or set COASTER_CARGO to the path of cargo.")
endif()

set(library_dir "${PROJECT_BINARY_DIR}/lib")
set(real_name libcoaster.so.${PROJECT_VERSION})
set(soname libcoaster.so.${PROJECT_VERSION_MAJOR})
file(MAKE_DIRECTORY "${library_dir}")
file(CREATE_LINK ${real_name} "${library_dir}/${soname}" SYMBOLIC)
file(CREATE_LINK ${soname} "${library_dir}/libcoaster.so" SYMBOLIC)

# This runs in every build, because only cargo knows what is out of date. MAKEFLAGS names a job server
# that make does not pass on to custom commands.
set(cargo_output "${COASTER_CARGO_TARGET_DIR}/release")
add_custom_target(coaster-cargo ALL
  COMMAND "${CMAKE_COMMAND}" -E env --unset=MAKEFLAGS
          "${COASTER_CARGO}" build --release --locked --lib --target-dir "${COASTER_CARGO_TARGET_DIR}"
  COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${cargo_output}/libcoaster.so" "${library_dir}/${real_name}"
  COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${cargo_output}/libcoaster.a" "${library_dir}"
  BYPRODUCTS "${library_dir}/${real_name}" "${library_dir}/libcoaster.a"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  COMMENT "Building libcoaster with cargo"
  USES_TERMINAL VERBATIM)

include(cmake/coaster-targets.cmake)
_coaster_add_targets("${library_dir}" "${PROJECT_SOURCE_DIR}/include" ${real_name} ${soname} GLOBAL)
add_dependencies(coaster::coaster coaster-cargo)
add_dependencies(coaster::static coaster-cargo)

if(COASTER_BUILD_COMMAND)
  add_executable(coaster-command src/cli/main.c src/cli/devices.c src/cli/rates.c src/cli/progress.c)
  target_link_libraries(coaster-command PRIVATE coaster::coaster)
  target_compile_options(coaster-command PRIVATE -Wall -Wextra -pedantic)
  set_target_properties(coaster-command PROPERTIES OUTPUT_NAME coaster RUNTIME_OUTPUT_DIRECTORY bin C_STANDARD 11)
endif()

if(COASTER_INSTALL)
  include(cmake/install.cmake)
  if(PROJECT_IS_TOP_LEVEL)
    include(cmake/packages.cmake)
  endif()
endif()
