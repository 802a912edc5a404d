# Tests of coaster.hpp. Each case runs on every device present.
enable_language(CXX)

add_executable(cpp_header header_test.cpp)
target_link_libraries(cpp_header PRIVATE coaster::coaster)
target_compile_options(cpp_header PRIVATE -Wall -Wextra -Wconversion -Wshadow -pedantic -Werror)
set_target_properties(cpp_header PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)

add_test(NAME cpp.header COMMAND cpp_header)
set_tests_properties(cpp.header PROPERTIES TIMEOUT 300)

# The headers under each compiler that users have. scripts/install-test-tools puts CUDA's beside this build.
set(cuda "${CMAKE_BINARY_DIR}/../cuda/packages/nvidia/cu13")
find_program(GCC gcc)
find_program(CLANG clang)
find_program(NVCC nvcc HINTS "${cuda}/bin")

# Compiles `source` with the program in the variable `compiler`. The test shows as disabled without it.
function(add_compile_test name compiler source)
  add_test(NAME headers.${name} COMMAND_EXPAND_LISTS
           COMMAND "${${compiler}}" ${ARGN} "-I$<JOIN:$<TARGET_PROPERTY:coaster::coaster,INTERFACE_INCLUDE_DIRECTORIES>,;-I>"
                   -c "${CMAKE_CURRENT_SOURCE_DIR}/${source}" -o ${name}.o)
  if(NOT ${compiler})
    set_tests_properties(headers.${name} PROPERTIES DISABLED TRUE)
  endif()
endfunction()

set(strict -Wall -Wextra -Wconversion -Wshadow -pedantic -Werror)
foreach(compiler GCC CLANG)
  string(TOLOWER ${compiler} name)
  add_compile_test(${name}.c99 ${compiler} c_user.c -std=c99 ${strict})
  add_compile_test(${name}.bare ${compiler} c_user.c -std=c99 -DBARE ${strict})
  add_compile_test(${name}.cpp17 ${compiler} header_test.cpp -std=c++17 ${strict})
  add_compile_test(${name}.cpp20 ${compiler} header_test.cpp -std=c++20 ${strict})
endforeach()

# The host's compiler may be newer than any that this nvcc knows.
set(nvcc_options -Werror all-warnings -allow-unsupported-compiler)
add_compile_test(nvcc.c NVCC c_user.c ${nvcc_options})
add_compile_test(nvcc.cpp17 NVCC header_test.cpp -x cu -std=c++17 ${nvcc_options})
add_compile_test(nvcc.kernels NVCC cuda_user.cu -std=c++20 ${nvcc_options})

# The types of CUDA C's parameters, with the real NVRTC and the fake driver.
find_file(NVRTC libnvrtc.so.13 HINTS "${cuda}/lib")
get_filename_component(nvrtc_folder "${NVRTC}" DIRECTORY)
add_test(NAME suite.nvrtc COMMAND coaster_suite --devices cuda0 *misread*)
set_tests_properties(suite.nvrtc PROPERTIES TIMEOUT 300 ENVIRONMENT_MODIFICATION
  "LD_LIBRARY_PATH=path_list_prepend:${nvrtc_folder};LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:fake_cuda>")
if(NOT NVRTC)
  set_tests_properties(suite.nvrtc PROPERTIES DISABLED TRUE)
endif()
