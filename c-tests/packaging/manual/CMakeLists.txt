# Builds the code blocks of the README and the manual against an installed Coaster; ctest runs them.
#  - C and C++ with a main function is run, and must exit with 0. Other C and C++ is compiled.
#  - Lua is run.
#  - CMake is a project's body: it must build app from the README's first program, saved as app.c.
cmake_minimum_required(VERSION 3.21)
project(coaster-manual LANGUAGES C CXX)

find_package(coaster REQUIRED)
find_package(OpenCL REQUIRED)
find_program(LUAJIT luajit REQUIRED)
enable_testing()
set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-Wall -Wextra -Werror)
link_libraries(coaster::coaster OpenCL::OpenCL)
get_filename_component(checkout "${PROJECT_SOURCE_DIR}/../../.." ABSOLUTE)
get_target_property(include_dir coaster::coaster INTERFACE_INCLUDE_DIRECTORIES)

# Keeps the file's date when its text is the same, so that nothing is rebuilt.
function(save file text)
  file(WRITE "${file}.new" "${text}")
  file(COPY_FILE "${file}.new" "${file}" ONLY_IF_DIFFERENT)
endfunction()

function(add_block name language code)
  set(base "${PROJECT_BINARY_DIR}/blocks/${name}")
  if(language MATCHES "^(c|cpp)$")
    save("${base}.${language}" "${code}")
    if(code MATCHES "int main\\(")
      add_executable(${name} "${base}.${language}")
      add_test(NAME ${name} COMMAND ${name})
    else()
      add_library(${name} OBJECT "${base}.${language}")
    endif()
  elseif(language STREQUAL "lua")
    save("${base}.lua" "${code}")
    add_test(NAME ${name} COMMAND "${CMAKE_COMMAND}" -E env "LD_LIBRARY_PATH=$<TARGET_FILE_DIR:coaster::coaster>"
                                  "${LUAJIT}" "${base}.lua" WORKING_DIRECTORY "${include_dir}")
  elseif(language STREQUAL "cmake")
    save("${base}/CMakeLists.txt" "cmake_minimum_required(VERSION 3.21)\nproject(app C)\n${code}")
    configure_file("${PROJECT_BINARY_DIR}/blocks/README-1.c" "${base}/app.c" COPYONLY)
    add_test(NAME ${name} COMMAND "${CMAKE_CTEST_COMMAND}" --build-and-test "${base}" "${base}/build"
      --build-generator "${CMAKE_GENERATOR}" --build-noclean
      --build-options "-Dcoaster_DIR=${coaster_DIR}" "-DFETCHCONTENT_SOURCE_DIR_COASTER=${checkout}"
                      "-DCOASTER_CARGO_TARGET_DIR=${COASTER_CARGO_TARGET_DIR}"
      --test-command app)
  endif()
endfunction()

file(GLOB pages CONFIGURE_DEPENDS "${checkout}/docs/*.md")
foreach(page "${checkout}/README.md" ${pages})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${page}")
  get_filename_component(page_name "${page}" NAME_WE)
  file(READ "${page}" rest)
  set(number 0)
  while(rest MATCHES "\n```(c|cpp|lua|cmake)\n(.*)")
    set(language ${CMAKE_MATCH_1})
    set(rest "${CMAKE_MATCH_2}")
    string(FIND "${rest}" "```" length)
    string(SUBSTRING "${rest}" 0 ${length} code)
    math(EXPR number "${number} + 1")
    add_block(${page_name}-${number} ${language} "${code}")
  endwhile()
endforeach()
