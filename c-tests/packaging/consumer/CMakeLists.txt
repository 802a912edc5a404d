# A user's C-only project. WAY chooses how it gets Coaster, and FROM says from where.
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES C)

if(WAY STREQUAL "find_package")
  find_package(coaster REQUIRED NO_DEFAULT_PATH PATHS "${FROM}")
  find_package(coaster ${VERSION} REQUIRED NO_DEFAULT_PATH PATHS "${FROM}")
elseif(WAY STREQUAL "add_subdirectory")
  add_subdirectory("${FROM}" coaster EXCLUDE_FROM_ALL)
elseif(WAY STREQUAL "FetchContent")
  include(FetchContent)
  FetchContent_Declare(coaster GIT_REPOSITORY "${FROM}" GIT_TAG main)
  FetchContent_MakeAvailable(coaster)
endif()

add_executable(with_shared main_job.c)
target_link_libraries(with_shared PRIVATE coaster::coaster)
add_executable(with_static main_job.c)
target_link_libraries(with_static PRIVATE coaster::static)
