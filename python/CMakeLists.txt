# Builds the contents of the wheel. pip runs it through pyproject.toml.
cmake_minimum_required(VERSION 3.26)
project(coaster-python LANGUAGES C)

option(COASTER_USE_INSTALLED "Bundle the libcoaster that find_package finds, and do not run cargo" OFF)
if(COASTER_USE_INSTALLED)
  find_package(coaster REQUIRED)
else()
  if(DEFINED ENV{CARGO_TARGET_DIR})
    set(COASTER_CARGO_TARGET_DIR "$ENV{CARGO_TARGET_DIR}" CACHE PATH "The folder where cargo builds")
  endif()
  add_subdirectory(.. library)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
python_add_library(_core MODULE USE_SABI 3.11 WITH_SOABI
  src/backend.c src/dlpack.c src/handle.c src/host.c src/interpreter.c src/kernel.c src/memory.c
  src/module.c src/stream.c src/tensor.c src/transfer.c)
target_link_libraries(_core PRIVATE coaster::coaster)
target_compile_options(_core PRIVATE -Wall -Wextra -Wno-unused-parameter)
# RUNPATH, unlike RPATH, lets LD_LIBRARY_PATH choose another build of the library.
target_link_options(_core PRIVATE LINKER:--enable-new-dtags)
set_target_properties(_core PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN")

install(TARGETS _core LIBRARY DESTINATION coaster)
# A wheel holds no links, so the file itself takes the name that the loader asks for.
install(CODE [[
  file(REAL_PATH "$<TARGET_FILE:coaster::coaster>" library)
  file(INSTALL "${library}" DESTINATION "${CMAKE_INSTALL_PREFIX}/coaster"
       RENAME "$<TARGET_SONAME_FILE_NAME:coaster::coaster>")
]])
