# Tests of coaster.hpp. Each case runs on every device present.
enable_language(CXX)

add_executable(cpp_header header_test.cpp)
target_link_libraries(cpp_header PRIVATE coaster::coaster)
target_compile_options(cpp_header PRIVATE -Wall -Wextra -Wconversion -Wshadow -pedantic -Werror)
set_target_properties(cpp_header PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)

add_test(NAME cpp.header COMMAND cpp_header)
set_tests_properties(cpp.header PROPERTIES TIMEOUT 300)
