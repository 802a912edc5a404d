cmake_minimum_required(VERSION 3.22)
project(coaster_tests LANGUAGES C CXX)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
add_compile_options(-Wall -Wextra -Werror)

find_package(coaster REQUIRED)
find_package(Threads REQUIRED)
enable_testing()

add_subdirectory(fake)
add_subdirectory(support)
add_subdirectory(suite)
add_subdirectory(robustness)
add_subdirectory(host)
add_subdirectory(cpp)
